// Quantisation with one scale for each block of elements.
#include "graph/ops/block_scale.h"

#include <algorithm>
#include <cmath>

#include "graph/inference.h"
#include "graph/lowering.h"
#include "graph/ops/blocks.h"

namespace treadle {
namespace {

struct Range {
  double least, largest;  ///< Of the positive values.
  int mantissa_bits;
};

/// fp32 and bf16 stop at their least normal value, whose reciprocal is finite.
Range range_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kE2M1: return {0.5, 6, 1};
    case Dtype::kE4M3: return {0x1p-9, 448, 3};
    case Dtype::kE5M2: return {0x1p-16, 57344, 2};
    case Dtype::kE8M0: return {0x1p-127, 0x1p127, 0};
    case Dtype::kFloat16: return {0x1p-24, 65504, 10};
    case Dtype::kBFloat16: return {0x1p-126, 0x1.fep127, 7};
    case Dtype::kInt4: return {1, 7};
    case Dtype::kInt8: return {1, 127};
    case Dtype::kUint8: return {1, 255};
    default: return {0x1p-126, 0x1.fffffep127, 23};
  }
}

void check_block(const NodeReader& op, int64_t size) {
  if (size < 1 || size > kLargestBlock)
    op.fail(Status::INVALID_VALUE, "the block size is {}, but must be from 1 to {}", size, kLargestBlock);
}

/// Scales may be padded, as the F8_128x4 layout needs.
void require_covers(const Inference& op, std::string_view port, const Dims& blocks) {
  const Dims& dims = op.dims(port);
  if (dims.size() != blocks.size() || !std::ranges::equal(dims, blocks, std::greater_equal{})) {
    op.fail(kMismatch, "{} must have dims {} or larger: one scale for each block of {}", op.describe(port), blocks,
            op.describe("X"));
  }
}

// ---- Quantisation ----

Dims block_counts(Dims dims, Block block) {
  dims[block.axis] = ceil_div(dims[block.axis], block.size);
  return dims;
}

void infer_quantize(Inference& op) {
  check_block(op, op.get<int64_t>("block_size"));
  const Tensor& x = op.tensor("X");
  const Block block = block_of(op);
  op.require_dims("Y", x.dims);
  op.default_dims("scale", block_counts(x.dims, block));
  require_covers(op, "scale", block_counts(x.dims, block));
  AxisList order = layout_order(x.dims, x.strides);
  if (op.flag("transpose")) {
    std::rotate(order.begin(), std::ranges::find(order, block.axis) + 1, order.end());
    op.default_layout("Y", order);
  }
  op.shape_like("Y", "X");
  op.default_layout("scale", order);
}

/// Rounded up, so that the block's largest value stays in range; and never zero or infinite.
Value scale_for(Lowering& op, Value amax) {
  const Dtype dtype = op.tensor("scale").dtype;
  if (!is_floating(dtype))
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} has type {}, but must be floating-point", op.describe("scale"),
            name_of(dtype));
  const Range range = range_of(dtype);
  const Value exact = minimum(maximum(amax / range_of(op.tensor("Y").dtype).largest, range.least), range.largest),
              nearest = cast(exact, dtype);
  if (dtype == Dtype::kE8M0 || dtype == widened(dtype)) return nearest;
  // Between 0.64 and 1.28 units of the last place, which rounds to exactly one.
  const Value next = maximum(nearest * (1 + std::ldexp(0.64, -range.mantissa_bits)), nearest + range.least);
  return cast(select(nearest < exact, next, nearest), dtype);
}

Value quantize_input(Lowering& op) {
  return cast(op.in("X"), is_floating(op.compute_dtype()) ? op.compute_dtype() : Dtype::kFloat32);
}

bool specialize_quantize(Lowering& op) {
  const Block block = block_of(op);
  if (block.size == 1 || op.dims("X")[block.axis] % block.size != 0) return false;
  const Value x = quantize_input(op), scale = scale_for(op, block_reduce(Reducer::kMax, abs(x), block));
  // The reciprocal of a power of two is exact, and a product costs less than a quotient.
  op.out("Y", op.tensor("scale").dtype == Dtype::kE8M0 ? x * (1 / scale) : x / scale);
  op.out_per_block("scale", scale, block);
  return true;
}

/// `source` with each axis stretched by its factor, over `dims`.
Value repeated(Value source, const Dims& dims, const Dims& factors) {
  std::vector<Value> indices = source.builder->coordinates(dims);
  std::ranges::transform(indices, factors, indices.begin(), divide_index);
  return gather(source, indices);
}

void decompose_quantize(Lowering& op) {
  const Block block = block_of(op);
  const Value x = quantize_input(op);
  const Dims dims = x.dims(), counts = block_counts(dims, block);
  Dims padded_dims = dims, split = counts, factors(dims.size(), 1);
  padded_dims[block.axis] = counts[block.axis] * block.size;
  split.insert(split.begin() + block.axis + 1, block.size);
  const Value padded = padded_dims == dims ? x : cast(repeated(op.raw("X"), padded_dims, factors), x.dtype());
  const Value scale =
      reshape(scale_for(op, reduce(Reducer::kMax, abs(reshape(padded, split)), axis_bit(block.axis + 1))), counts);
  counts == op.dims("scale") ? op.out("scale", scale) : op.out_per_block("scale", scale, {});
  factors[block.axis] = block.size;
  op.out("Y", x / repeated(scale, dims, factors));
}

// ---- Dequantisation ----

/// One size for each axis of X.
Dims block_sizes(const NodeReader& op) {
  const Dims given = op.get<Dims>("block_size");
  const Dims &dims = op.dims("X"), &scales = op.dims("scale");
  if (given.empty() || given.size() > dims.size()) {
    op.fail(given.empty() ? Status::ATTRIBUTE_NOT_SET : kMismatch, "block_size is {}, but must have 1 to {} entries",
            given, dims.size());
  }
  Dims sizes = padded_to_rank(given, rank_of(dims));
  // Programs give one size for both operands of a matmul, and mean the axis that the scales are shorter on.
  if (given.size() == 1 && dims.size() > 1 && scales.size() == dims.size() && scales.back() >= dims.back() &&
      scales.end()[-2] < dims.end()[-2]) {
    std::swap(sizes.back(), sizes.end()[-2]);
  }
  return sizes;
}

void infer_dequantize(Inference& op) {
  Dims counts = op.dims("X");
  const Dims sizes = block_sizes(op);
  for (int axis = 0; axis < rank_of(counts); ++axis) {
    check_block(op, sizes[axis]);
    counts[axis] = ceil_div(counts[axis], sizes[axis]);
  }
  require_covers(op, "scale", counts);
  op.shape_like("Y", "X");
}

bool is_dequantized(Lowering& op, std::string_view port) {
  const std::optional<Lowering> source = op.producer(port);
  if (!source || source->node().op->name != "block_scale_dequantize") return false;
  const Dims sizes = block_sizes(*source);
  const auto is_float = [](Dtype dtype) { return widened(dtype) == Dtype::kFloat32; };
  const Dtype data = source->tensor("X").dtype, result = op.tensor(port).dtype;
  return source->compute_dtype() == Dtype::kFloat32 && (is_float(data) || is_small_integer(data)) &&
         is_float(source->tensor("scale").dtype) && is_float(result) && bits_of(result) >= 16 &&
         volume(sizes, all_axes(sizes.size() - 2)) == 1;
}

}  // namespace

bool has_dequantized_factor(Lowering& op, std::string_view a, std::string_view b) {
  return (is_dequantized(op, a) || is_dequantized(op, b)) &&
         sum_dtype_of(op.compute_dtype(), op.raw(a), op.raw(b)) == Dtype::kFloat32;
}

Factor scaled_factor(Lowering& op, std::string_view port) {
  if (!is_dequantized(op, port)) return factor_of(op.raw(port), Dtype::kFloat32);
  Lowering source = *op.producer(port);
  const Dims sizes = block_sizes(source), dims = source.dims("X");
  Value scales = source.raw("scale");
  for (int axis = 0; axis < rank_of(dims); ++axis) scales = slice(scales, axis, 0, ceil_div(dims[axis], sizes[axis]));
  Factor factor{source.view("X")};
  const Dtype declared = op.tensor(port).dtype;
  const bool narrows = declared == Dtype::kFloat32 && product_fits_bfloat16(factor.view.dtype, scales.dtype());
  factor.scales = {op.builder().stored(scales), sizes.end()[-2], sizes.back(), narrows ? Dtype::kBFloat16 : declared};
  return factor;
}

extern const OpDef kBlockScaleQuantize{
    .name = "block_scale_quantize",
    .summary =
        "For each block along `axis` (by default the last), scale = its largest magnitude / the largest value of Y's "
        "type, rounded up into the "
        "scale's type and never zero; Y = X / scale. `transpose` only makes that axis the fastest of the inferred "
        "strides.",
    .inputs = {"X"},
    .attributes = {required<int64_t>("block_size"), attribute<int64_t>("axis"), attribute<bool>("transpose")},
    .outputs = {"Y", "scale"},
    .spellings = {{"block_scale_quantize(input: X, block_size, axis=None, transpose=False, ...)"},
                  "Block_scale_quantize_attributes",
                  {"block_scale_quantize(X)"},
                  {"set_block_size(block_size)", "set_axis(axis)", "set_transpose(transpose)"}},
    .infer = infer_quantize,
    .decompose = decompose_quantize,
    .specialize = specialize_quantize,
};

extern const OpDef kBlockScaleDequantize{
    .name = "block_scale_dequantize",
    .summary = "Y = X times the scale of its block. block_size covers the trailing axes.",
    .inputs = {"X", "scale"},
    .attributes = {required<Dims>("block_size"), attribute<bool>("is_negative_scale")},
    .outputs = {"Y"},
    .spellings = {{"block_scale_dequantize(input: X, descale: scale, block_size, is_negative_scale=False, ...)"},
                  "Block_scale_dequantize_attributes",
                  {"block_scale_dequantize(X, scale)"},
                  {R"(set_block_size(const int32_t* sizes, int32_t count) {
                        node_.integers("block_size").assign(sizes, sizes + count); })",
                   R"(set_block_size(const std::vector<int32_t>& sizes) {
                        set_block_size(sizes.data(), static_cast<int32_t>(sizes.size())); })",
                   R"(set_block_size(std::initializer_list<int64_t> sizes) { node_.integers("block_size") = sizes; })",
                   R"(set_block_size(int32_t size, int32_t index = 0) {
                        auto& sizes = node_.integers("block_size");
                        const auto at = static_cast<size_t>(index);
                        if (sizes.size() <= at) sizes.resize(at + 1, 1);
                        sizes.at(at) = size; })",
                   "set_is_negative_scale(is_negative_scale)"}},
    .infer = infer_dequantize,
    .decompose =
        [](Lowering& op) {
          op.out("Y", op.in("X") * cast(repeated(op.raw("scale"), op.dims("X"), block_sizes(op)), op.compute_dtype()));
        },
};

}  // namespace treadle
