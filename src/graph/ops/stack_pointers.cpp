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

void decompose(Lowering& op) {
  Builder& builder = op.builder();
  const Tensor& y = op.tensor("Y");
  if (volume(y.dims) == 0) return op.out("Y", builder.constant(0, Dtype::kFloat32));
  const int64_t entries = y.dims[0];
  const int64_t span =
      has_tiles(y) ? ScaleTiles(y).elements() / entries : span_of(reduced(y.dims, axis_bit(0)), y.strides);
  const int64_t bytes = bytes_of(y.dtype, span), pitch = round_up(bytes, 16);

  auto stacking = std::make_shared<Stacking>();
  stacking->pointers = op.view("Pointers");
  stacking->pieces = builder.allocate(Dtype::kUint8, {entries, pitch}, {pitch, 1}).slice(1, 0, bytes);
  View stacked{
      .buffer = stacking->pieces.buffer, .dtype = y.dtype, .dims = y.dims, .strides = y.strides, .name = y.name};
  stacked.strides[0] = pitch * 8 / bits_of(y.dtype);
  builder.run(std::move(stacking));
  if (!has_tiles(y)) return op.out("Y", builder.load(stacked));

  const Value offset = ScaleTiles(y).offset(
      {builder.coordinate(y.dims, 0), builder.coordinate(y.dims, 1), builder.coordinate(y.dims, 2)});
  op.out("Y", builder.gather(stacked, offset, builder.constant(1, Dtype::kBool)));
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

}  // namespace treadle
