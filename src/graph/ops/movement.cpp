// Ops that only move elements. Where they can, they become strides on the work around them.
#include <algorithm>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

/// A virtual view keeps its input's type whatever the graph's intermediate type is, so that it stays a view.
void inherit_type(Inference& op, std::string_view input) {
  if (op.tensor("Y").is_virtual || op.graph().io_type == DataType::NOT_SET)
    op.default_type("Y", op.tensor(input).data_type);
}

bool is_logical(const NodeReader& op) {
  return op.get_or("reshape_mode", ReshapeMode_t::VIEW_ONLY) == ReshapeMode_t::LOGICAL;
}

void infer_reshape(Inference& op) {
  op.default_dims("Y", op.get_or("dim", Dims{}));
  op.require_dims_given("Y");
  op.default_strides("Y", op.get_or("stride", Dims{}));
  op.default_layout("Y", channels_last_order(op.tensor("Y").rank()));
  inherit_type(op, "X");
  if (volume(op.dims("X")) != volume(op.dims("Y"))) {
    op.fail(kMismatch, "{} has {} elements, but {} has {}", op.describe("Y"), volume(op.dims("Y")), op.describe("X"),
            volume(op.dims("X")));
  }
}

void decompose_reshape(Lowering& op) {
  const Tensor &x = op.tensor("X"), &y = op.tensor("Y");
  if (is_logical(op) || volume(x.dims) == 0) return op.out("Y", reshape(op.raw("X"), y.dims));
  if (is_dense(x.dims, x.strides) && is_dense(y.dims, y.strides)) {
    const AxisList order = layout_order(y.dims, y.strides);
    return op.out("Y", permute(reshape(permute(op.raw("X"), layout_order(x.dims, x.strides)), permuted(y.dims, order)),
                               inverse(order)));
  }
  if (span_of(y.dims, y.strides) > span_of(x.dims, x.strides)) {
    op.fail(kMismatch, "{} with strides {} spans {} elements, but it views the memory of {}, which spans {}",
            op.describe("Y"), y.strides, span_of(y.dims, y.strides), op.describe("X"), span_of(x.dims, x.strides));
  }
  View view = op.builder().stored(op.raw("X"), x.strides);
  view.dims = y.dims;
  view.strides = y.strides;
  op.out("Y", op.builder().load(view));
}

AxisList permutation_of(const NodeReader& op) {
  const Dims permutation = op.get<Dims>("permutation");
  const AxisList axes = row_major_order(op.tensor("X").rank());
  if (!std::ranges::is_permutation(permutation, axes)) {
    op.fail(Status::INVALID_VALUE, "the permutation is {}, but must list each axis of {} once", permutation,
            op.describe("X"));
  }
  return {permutation.begin(), permutation.end()};
}

void infer_transpose(Inference& op) {
  const AxisList order = permutation_of(op);
  const Dims dims = permuted(op.dims("X"), order);
  op.require_dims("Y", dims);
  op.default_strides_like("Y", dims, permuted(op.tensor("X").strides, order));
  inherit_type(op, "X");
}

struct Range {
  int64_t start, count, step;
};

/// By Python's rules: bounds may count from the end, and are clipped.
std::vector<Range> ranges_of(const NodeReader& op) {
  const Dims bounds = op.get_or("slices", Dims{}), steps = op.get_or("steps", Dims{});
  const Dims& dims = op.dims("X");
  if (bounds.size() % 2 != 0 || bounds.size() / 2 > dims.size() || steps.size() > dims.size()) {
    op.fail(Status::INVALID_VALUE,
            "the slices are {} with steps {}, but {} takes at most one (start, stop) pair an axis", bounds, steps,
            op.describe("X"));
  }
  std::vector<Range> ranges;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    const auto bound = [&](size_t index, int64_t fallback) {
      const int64_t value = index < bounds.size() ? bounds[index] : fallback;
      return std::clamp<int64_t>(value < 0 ? value + dims[axis] : value, 0, dims[axis]);
    };
    const int64_t start = bound(2 * axis, 0), stop = bound(2 * axis + 1, dims[axis]),
                  step = axis < steps.size() ? steps[axis] : 1;
    if (step < 1) op.fail(Status::INVALID_VALUE, "the step on axis {} is {}, but must be positive", axis, step);
    ranges.push_back(
        {start, stop > start ? (stop - start - 1) / step + 1 : 0, std::min(step, std::max<int64_t>(dims[axis], 1))});
  }
  return ranges;
}

void infer_slice(Inference& op) {
  Dims dims, strides;
  for (const Range& range : ranges_of(op)) {
    const int64_t stride = op.tensor("X").strides[dims.size()];
    strides.push_back(range.step > 1 ? stride * range.step : stride);
    dims.push_back(range.count);
  }
  op.require_dims("Y", dims);
  op.default_strides_like("Y", dims, strides);
  inherit_type(op, "X");
}

void decompose_slice(Lowering& op) {
  Value value = op.raw("X");
  int axis = 0;
  for (const Range& range : ranges_of(op)) value = slice(value, axis++, range.start, range.count, range.step);
  op.out("Y", value);
}

void infer_concatenate(Inference& op) {
  const int axis = op.axis("axis", "X");
  const auto count = static_cast<int64_t>(op.list_size("X"));
  Dims dims = op.dims("X");
  for (int64_t position = 1; position < count; ++position) {
    const Dims& piece = op.tensor("X", position).dims;
    if (reduced(piece, axis_bit(axis)) != reduced(dims, axis_bit(axis))) {
      op.fail(kMismatch, "{} must have the dims of {} on every axis but {}", op.describe("X", position),
              op.describe("X"), axis);
    }
    // The sum stops growing once it is past every limit.
    dims[axis] = std::min(dims[axis] + piece[axis], INT64_MAX / 2);
  }
  if (const int64_t index = op.get_or<int64_t>("in_place_index", 0); index < 0 || index >= count) {
    op.fail(Status::INVALID_VALUE, "in_place_index is {}, but there are {} inputs", index, count);
  }
  op.require_dims("Y", dims);
  op.default_layout("Y", layout_order(op.dims("X"), op.tensor("X").strides));
}

/// Pieces that are stored one at a time cost a read of each sector that they share. Where those would be many, and the
/// pieces are in memory already, each element of the result picks its own.
bool is_better_gathered(Lowering& op, int axis) {
  constexpr size_t kMostPieces = 3;
  constexpr int64_t kSectorBytes = 32, kLongRowBytes = 8192;
  const Tensor& y = op.tensor("Y");
  // A choice between narrower values would round their infinities.
  if (op.has("in_place_index") || op.list_size("X") > kMostPieces || y.strides[axis] != 1 || bits_of(y.dtype) < 16 ||
      bytes_of(y.dtype, y.dims[axis]) >= kLongRowBytes || volume(y.dims) <= y.dims[axis]) {
    return false;
  }
  bool shares_sectors = false;
  for (size_t position = 0; position < op.list_size("X"); ++position) {
    const Tensor& piece = op.tensor("X", position);
    if (piece.dtype != y.dtype || piece.strides[axis] != 1 || !op.builder()[op.raw("X", position)].home) return false;
    shares_sectors |= bytes_of(y.dtype, piece.dims[axis]) % kSectorBytes != 0;
  }
  return shares_sectors && op.list_size("X") > 1;
}

Value gathered_pieces(Lowering& op, int axis) {
  Builder& builder = op.builder();
  const Dims& dims = op.dims("Y");
  const Value place = builder.coordinate(dims, axis);
  Value joined, is_reached;
  int64_t start = 0;
  for (size_t position = 0; position < op.list_size("X"); ++position) {
    const View view = builder.stored(op.raw("X", position));
    const int64_t end = start + view.dims[axis];
    const Value is_before_end = place < builder.integer_parameter(end, place.dtype());
    const Value inside = position == 0                       ? is_before_end
                         : position + 1 == op.list_size("X") ? is_reached
                                                             : is_reached && is_before_end;
    const Value piece = builder.gather(view, builder.index(dims, view.strides, -start * view.strides[axis]), inside);
    joined = joined ? select(is_reached, piece, joined) : piece;
    is_reached = !is_before_end;
    start = end;
  }
  return joined;
}

void decompose_concatenate(Lowering& op) {
  const int axis = op.axis("axis", "X");
  if (is_better_gathered(op, axis)) return op.out("Y", gathered_pieces(op, axis));
  std::vector<std::pair<int64_t, Value>> pieces;
  for (int64_t position = 0; position < static_cast<int64_t>(op.list_size("X")); ++position) {
    const Tensor& piece = op.tensor("X", position);
    const bool is_there =
        op.get_or<int64_t>("in_place_index", -1) == position && !piece.is_virtual && !op.tensor("Y").is_virtual;
    pieces.emplace_back(piece.dims[axis], is_there ? Value{} : op.raw("X", position));
  }
  op.out_in_pieces("Y", axis, pieces);
}

void infer_gather(Inference& op) {
  if (op.list_size("Indices") != op.dims("X").size()) {
    op.fail(kMismatch, "there are {} index tensors, but {} needs one for each axis", op.list_size("Indices"),
            op.describe("X"));
  }
  Dims dims = op.dims("Indices");
  for (size_t axis = 0; axis < op.list_size("Indices"); ++axis) {
    const Tensor& index = op.tensor("Indices", axis);
    if (!is_integer(index.dtype)) {
      op.fail(Status::INVALID_VALUE, "{} has type {}, but must be of integers", op.describe("Indices", axis),
              name_of(index.dtype));
    }
    const std::optional<Dims> common = broadcast_dims(dims, index.dims);
    if (!common)
      op.fail(kMismatch, "{} does not broadcast with {}, the dims of the indices before it",
              op.describe("Indices", axis), dims);
    dims = *common;
  }
  op.require_dims("Y", dims);
  inherit_type(op, "X");
}

void decompose_gather(Lowering& op) {
  std::vector<Value> indices(op.list_size("Indices"));
  Builder& builder = op.builder();
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Value index = op.raw("Indices", axis);
    // With its small indices in memory the gather is cheap, and so runs inside whichever kernel uses it.
    const bool is_stored = !builder[index].is_cheap() && index.dims() != op.dims("Y");
    indices[axis] = is_stored ? builder.load(builder.stored(index)) : index;
  }
  op.out("Y", gather(op.raw("X"), indices));
}

}  // namespace

extern const OpDef kReshape{
    .name = "reshape",
    .summary =
        "The program sets Y's dims. VIEW_ONLY reads X's memory under Y's dims and strides, so it can transpose; "
        "LOGICAL keeps the row-major order of the elements.",
    .inputs = {"X"},
    .attributes = {attribute<Dims>("dim"), attribute<Dims>("stride"), attribute<ReshapeMode_t>("reshape_mode")},
    .outputs = {"Y"},
    .spellings = {{"reshape(input: X, name, reshape_mode=VIEW_ONLY)"},
                  "Reshape_attributes",
                  {"reshape(X)"},
                  {"set_dim(dim)", "set_stride(stride)", "set_reshape_mode(reshape_mode)"}},
    .infer = infer_reshape,
    .decompose = decompose_reshape,
};

extern const OpDef kTransposeOp{
    .name = "transpose",
    .summary =
        "Axis i of Y is axis permutation[i] of X. By default the strides are permuted too; set Y's to change the "
        "layout.",
    .inputs = {"X"},
    .attributes = {required<Dims>("permutation")},
    .outputs = {"Y"},
    .spellings = {{"transpose(input: X, permutation, ...)"},
                  "Transpose_attributes",
                  {"transpose(X)"},
                  {"set_permutation(permutation)"}},
    .infer = infer_transpose,
    .decompose = [](Lowering& op) { op.out("Y", permute(op.raw("X"), permutation_of(op))); },
};

extern const OpDef kSlice{
    .name = "slice",
    .summary = "A half-open range with a positive step on each of the leading axes.",
    .inputs = {"X"},
    .attributes = {attribute<Dims>("slices"), attribute<Dims>("steps")},
    .outputs = {"Y"},
    .spellings = {{"slice(input: X, slices: slices as bounds & steps as steps=[], ...)"},
                  "Slice_attributes",
                  {"slice(X)"},
                  {"set_slices(slices as bounds)", "set_strides(steps)"}},
    .infer = infer_slice,
    .decompose = decompose_slice,
};

extern const OpDef kConcatenate{
    .name = "concatenate",
    .summary =
        "Joins tensors along an axis. A real input at in_place_index is taken to lie in Y's buffer already, and is not "
        "copied.",
    .inputs = {input("X").list()},
    .attributes = {required<int64_t>("axis"), attribute<int64_t>("in_place_index")},
    .outputs = {"Y"},
    .spellings = {{"concatenate(inputs: X, axis, in_place_index=None, name)"},
                  "Concatenate_attributes",
                  {"concatenate(X)"},
                  {"set_axis(axis)", "set_in_place_index(in_place_index)"}},
    .infer = infer_concatenate,
    .decompose = decompose_concatenate,
};

extern const OpDef kGather{
    .name = "gather",
    .summary =
        "Y = X[Indices[0], Indices[1], ...], with one integer tensor for each axis of X. These broadcast to Y's dims. "
        "Where an index is negative or past the end, Y is zero.",
    .inputs = {"X", input("Indices").list()},
    .outputs = {"Y"},
    .spellings = {{"gather(input: X, indices, name)"}, "Gather_attributes", {"gather(X, Indices)"}},
    .infer = infer_gather,
    .decompose = decompose_gather,
};

}  // namespace treadle
