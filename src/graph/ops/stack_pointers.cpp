// One tensor from entries that lie apart, such as the weights of experts that are parameters of their own.
#include "graph/anchors/stacking.h"
#include "graph/inference.h"
#include "graph/lowering.h"
#include "graph/scale_tiles.h"

namespace treadle {
namespace {

bool has_tiles(const Tensor& tensor) { return tensor.reordering == TensorReordering_t::F8_128x4; }

void infer(Inference& op) {
  op.require_dims_given("Y");
  op.require_type("Pointers", {DataType::INT64});
  op.require_dims("Pointers", {op.dims("Y")[0]});
  if (has_tiles(op.tensor("Y"))) op.require_rank("Y", 3, 3);
}

/// Workspace for entries like those of `model`, each of which spans `span` elements.
std::pair<std::shared_ptr<Stacking>, View> stack_for(Lowering& op, const Tensor& model, int64_t span) {
  const int64_t bytes = bytes_of(model.dtype, span), pitch = round_up(bytes, 16);
  auto stacking = std::make_shared<Stacking>();
  stacking->pointers = op.view("Pointers");
  stacking->pieces = op.builder().allocate(Dtype::kUint8, {model.dims[0], pitch}, {pitch, 1}).slice(1, 0, bytes);
  View stacked{.buffer = stacking->pieces.buffer,
               .dtype = model.dtype,
               .dims = model.dims,
               .strides = model.strides,
               .name = model.name};
  stacked.strides[0] = pitch * 8 / bits_of(model.dtype);
  return {stacking, stacked};
}

void decompose(Lowering& op) {
  Builder& builder = op.builder();
  const Tensor& y = op.tensor("Y");
  if (volume(y.dims) == 0) return op.out("Y", builder.constant(0, Dtype::kFloat32));
  const int64_t entries = y.dims[0];
  const int64_t span =
      has_tiles(y) ? ScaleTiles(y).elements() / entries : span_of(reduced(y.dims, axis_bit(0)), y.strides);
  auto [stacking, stacked] = stack_for(op, y, span);
  builder.run(std::move(stacking));
  if (!has_tiles(y)) return op.out("Y", builder.load(stacked));

  const Value offset = ScaleTiles(y).offset(
      {builder.coordinate(y.dims, 0), builder.coordinate(y.dims, 1), builder.coordinate(y.dims, 2)});
  op.out("Y", builder.gather(stacked, offset, builder.constant(1, Dtype::kBool)));
}

void infer_unstack(Inference& op) {
  const Tensor& x = op.tensor("X");
  op.require_type("Pointers", {DataType::INT64});
  op.require_dims("Pointers", {x.dims[0]});
  if (op.tensor("Pointers").is_virtual || op.tensor("Pointers").is_by_value) {
    op.fail(Status::INVALID_VALUE, "{} must have a buffer of its own on the device", op.describe("Pointers"));
  }
  const Dims entry = reduced(x.dims, axis_bit(0));
  if (volume(x.dims) > 0 && (!is_dense(entry, x.strides) || volume(entry) * bits_of(x.dtype) % 8 != 0)) {
    op.fail(kMismatch, "{} has strides {}, but each entry must be whole bytes without gaps", op.describe("X"),
            x.strides);
  }
}

void decompose_unstack(Lowering& op) {
  const Tensor& x = op.tensor("X");
  if (volume(x.dims) == 0) return;
  auto [stacking, stacked] = stack_for(op, x, volume(x.dims) / x.dims[0]);
  op.builder().store(op.raw("X"), stacked);
  stacking->is_outward = true;
  op.builder().run(std::move(stacking));
}

}  // namespace

extern const OpDef kStackPointers{
    .name = "stack_pointers",
    .summary =
        "Y[e] is the tensor at the address Pointers[e], or zeros if that is null. Pointers is int64 [E], and its "
        "addresses are on the graph's device. The program sets the dims and type of Y; its strides after the "
        "first, or its F8_128x4 reordering, say how each entry is laid out.",
    .inputs = {"Pointers"},
    .outputs = {"Y"},
    .spellings = {{"stack_pointers(pointers, name)"}, "Stack_pointers_attributes", {"stack_pointers(Pointers)"}},
    .infer = infer,
    .decompose = decompose,
};

extern const OpDef kUnstackPointers{
    .name = "unstack_pointers",
    .summary =
        "Writes X[e] to the address Pointers[e], unless that is null. X's strides after the first say how each entry "
        "is laid out, and must leave no gaps.",
    .inputs = {"X", "Pointers"},
    .spellings = {{"unstack_pointers(input: X, pointers, name)"},
                  "Unstack_pointers_attributes",
                  {"unstack_pointers(X, Pointers)"}},
    .infer = infer_unstack,
    .decompose = decompose_unstack,
};

}  // namespace treadle
