#include "graph/anchors/matmul.h"

#include "graph/builder.h"
#include "support/format.h"

namespace treadle {
namespace {

/// The bits that a value of a narrow type adds to the significand of a product; more than bf16 has for other types.
int significant_bits(Dtype dtype) {
  switch (dtype) {
    case Dtype::kE8M0: return 0;
    case Dtype::kE2M1: return 2;
    case Dtype::kE5M2:
    case Dtype::kInt4: return 3;
    case Dtype::kE4M3: return 4;
    case Dtype::kInt8:
    case Dtype::kUint8:
    case Dtype::kBFloat16: return 8;
    default: return 64;
  }
}

bool holds_exactly(Dtype to, Dtype from) {
  if (to == from || to == widened(from)) return true;
  const bool is_wide_float = is_floating(to) && bits_of(to) >= 16;
  return is_wide_float && bits_of(from) <= 8 && widened(from) != Dtype::kBool && from != Dtype::kE8M0;
}

Value argument_of(Value value, int position) {
  return {value.builder, (*value.builder)[value].term.arguments[position]};
}

/// Looks through the casts that change no value.
Value unwidened(Value value) {
  if ((*value.builder)[value].term.kind != Term::Kind::kCast) return value;
  const Value source = unwidened(argument_of(value, 0));
  return source.dims() == value.dims() && holds_exactly(value.dtype(), source.dtype()) ? source : value;
}

bool is_fp32_product(Value value) {
  const Term& term = (*value.builder)[value].term;
  return term.kind == Term::Kind::kApply && term.function == Function::kMul && term.dtype == Dtype::kFloat32;
}

bool fits_bfloat16(Value value) {
  return is_fp32_product(value) &&
         product_fits_bfloat16(unwidened(argument_of(value, 0)).dtype(), unwidened(argument_of(value, 1)).dtype());
}

/// If `factor` is narrow data times a scale that is the same all along the depth, leaves it the data and returns the
/// scale, which can as well be applied to the sums. `depth_from_end` is 1 or 2.
Value take_out_scale(Value& factor, int depth_from_end) {
  if (!is_fp32_product(factor)) return {};
  for (const int position : {0, 1}) {
    const Value data = unwidened(argument_of(factor, position));
    const Value scale = argument_of(factor, 1 - position);
    const Dims scale_dims = padded_to_rank(scale.dims(), rank_of(factor.dims()));
    if (bits_of(data.dtype()) <= 16 && data.dims() == factor.dims() && scale_dims.end()[-depth_from_end] == 1) {
      factor = data;
      return scale;
    }
  }
  return {};
}

Dims batch_dims_of(const Dims& dims) { return {dims.begin(), dims.end() - 2}; }

Dims matrix_dims(Dims batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

View transposed(View view) {
  std::swap(view.dims.end()[-2], view.dims.back());
  std::swap(view.strides.end()[-2], view.strides.back());
  return view;
}

}  // namespace

Factor Factor::transposed() const {
  Factor result{treadle::transposed(view), selection};
  if (selection) result.selection->axis = 1 - selection->axis;
  if (scales)
    result.scales = {treadle::transposed(scales->view), scales->block_columns, scales->block_rows, scales->result};
  return result;
}

Factor Factor::broadcast_to(const Dims& batch) const {
  Factor result = *this;
  const auto stretch = [&](View& matrices) {
    matrices = matrices.broadcast_to(matrix_dims(batch, matrices.dims.end()[-2], matrices.dims.back()));
  };
  stretch(result.view);
  // Indices step along their axis even where there is only one of them.
  if (selection) result.view.strides.end()[selection->axis - 2] = stride(selection->axis);
  if (scales) stretch(result.scales->view);
  return result;
}

std::string Matmul::describe() const {
  return format("{}matmul {} {} x {} {}", groups ? "grouped " : "", name_of(a.view.dtype), a.view.dims,
                name_of(b.view.dtype), b.view.dims);
}

std::vector<BufferId> Matmul::reads() const {
  std::vector<BufferId> buffers;
  for (const Factor* factor : {&a, &b}) {
    buffers.push_back(factor->view.buffer);
    if (factor->selection) buffers.push_back(factor->selection->indices.buffer);
    if (factor->scales) buffers.push_back(factor->scales->view.buffer);
  }
  if (groups) buffers.push_back(groups->offsets.buffer);
  if (result_rows) buffers.push_back(result_rows->buffer);
  return buffers;
}

bool Matmul::shares_work_with(const Anchor& other) const {
  const auto* product = dynamic_cast<const Matmul*>(&other);
  return product != nullptr && sum_dtype == product->sum_dtype && groups == product->groups &&
         result_rows == product->result_rows && (a == product->a || b == product->b);
}

bool product_fits_bfloat16(Dtype a, Dtype b) {
  return significant_bits(a) + significant_bits(b) <= significant_bits(Dtype::kBFloat16);
}

Dtype sum_dtype_of(Dtype compute, Value a, Value b) {
  if (compute == Dtype::kBool) return Dtype::kInt32;
  if (is_complex(compute) || !(is_complex(a.dtype()) || is_complex(b.dtype()))) return compute;
  return compute == Dtype::kFloat64 ? Dtype::kComplex128 : Dtype::kComplex64;
}

Factor factor_of(Value value, Dtype accumulate) {
  const auto is_taken = [&](Dtype dtype) {
    return widened(dtype) == accumulate || (accumulate == Dtype::kFloat32 && is_small_integer(dtype));
  };
  if (const Value source = unwidened(value); is_taken(source.dtype())) value = source;
  if (accumulate == Dtype::kFloat32 && fits_bfloat16(value)) value = cast(value, Dtype::kBFloat16);
  return {value.builder->stored(is_taken(value.dtype()) ? value : cast(value, accumulate))};
}

Value matmul(Value a, Value b, Dtype accumulate) {
  accumulate = sum_dtype_of(accumulate, a, b);
  const bool moves_scales = accumulate == Dtype::kFloat32 && a.dims().back() > 1;
  const Value scales[] = {moves_scales ? take_out_scale(a, 1) : Value{}, moves_scales ? take_out_scale(b, 2) : Value{}};
  const Factor left = factor_of(a, accumulate);
  Value result = matmul(*a.builder, left, factor_of(b, accumulate), accumulate);
  for (const Value scale : scales) {
    if (scale) result = result * scale;
  }
  return result;
}

Value matmul(Builder& builder, const Factor& a, const Factor& b, Dtype accumulate) {
  const Dims batch = *broadcast_dims(batch_dims_of(a.view.dims), batch_dims_of(b.view.dims));
  auto product = std::make_shared<Matmul>();
  product->a = a.broadcast_to(batch);
  product->b = b.broadcast_to(batch);
  product->sum_dtype = accumulate;
  return builder.anchor(std::move(product), matrix_dims(batch, a.extent(0), b.extent(1)), accumulate);
}

Value grouped_matmul(Builder& builder, Matmul product, std::optional<int64_t> result_rows) {
  const int64_t batches = product.has_groups(Groups::Axis::kDepth) ? product.groups->count : 1;
  product.a = product.a.broadcast_to({batches});
  product.b = product.b.broadcast_to({std::max(batches, product.b.view.dims[0])});
  const Dims dims{batches, result_rows.value_or(product.rows()), product.columns()};
  const Dtype dtype = product.sum_dtype;
  if (product.rows() == 0) return broadcast(builder.constant(0, dtype), dims);
  return builder.anchor(std::make_shared<Matmul>(std::move(product)), dims, dtype);
}

Value read_back(Value result, const Dims& dims) {
  Builder& builder = *result.builder;
  const View memory = builder.allocate(result.dtype(), result.dims(), row_major_strides(result.dims()));
  builder.store(result, memory);
  builder.seal(memory.buffer);
  return builder.load(*memory.reshape(dims));
}

Factor select_rows(Factor factor, const View& indices) {
  factor.selection = {indices, 0, factor.extent(0)};
  factor.view.dims.end()[-2] = indices.dims[0];
  return factor;
}

}  // namespace treadle
