#include "graph/tensor_values.h"

#include "graph/scale_tiles.h"

namespace treadle {

TensorValues::TensorValues(const Graph& graph, const std::vector<Slot>& slots, Builder& builder)
    : graph_(graph), builder_(builder), values_(graph.tensors.size()), views_(graph.tensors.size()) {
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    const Tensor& tensor = graph.tensors[slots[slot].tensor];
    const int64_t bytes = tensor.ragged_offset ? bytes_of(tensor.dtype, volume(tensor.dims)) : slots[slot].bytes;
    views_[slots[slot].tensor] = View{.buffer = builder.bind(slot, tensor.name, bytes),
                                      .dtype = tensor.dtype,
                                      .dims = tensor.dims,
                                      .strides = tensor.strides,
                                      .buffer_alignment = static_cast<int>(std::min<int64_t>(tensor.alignment, 16)),
                                      .name = tensor.name};
  }
}

Value TensorValues::get(TensorId id) {
  Value& value = values_[id];
  if (value) return value;
  const Tensor& tensor = graph_.tensors[id];
  if (tensor.embedded) {
    const auto* real = std::get_if<double>(&*tensor.embedded);
    value = real != nullptr ? builder_.parameter(*real, tensor.dtype)
                            : builder_.integer_parameter(std::get<int64_t>(*tensor.embedded), tensor.dtype);
    value = broadcast(value, tensor.dims);  // A parameter has no axes, and ops rely on the tensor's rank.
  } else if (tensor.is_by_value) {
    value = builder_.load_host_value(memory(id));
  } else if (is_tiled(tensor)) {
    const Value offset = ScaleTiles(tensor).offset(builder_.coordinates(tensor.dims));
    value = broadcast(builder_.gather(memory(id), offset, builder_.constant(1, Dtype::kBool)), tensor.dims);
  } else {
    value = builder_.load(memory(id));
  }
  return value;
}

void TensorValues::set(TensorId id, Value value) {
  const Tensor& tensor = graph_.tensors[id];
  values_[id] = value = broadcast(cast(value, tensor.dtype), tensor.dims);
  if (tensor.is_virtual) {
    builder_.prefer_layout(value, layout_order(tensor.dims, tensor.strides));
  } else if (is_tiled(tensor)) {
    set_per_block(id, value, {});
  } else {
    values_[id] = builder_.deliver(value, memory(id));
  }
}

void TensorValues::set_per_block(TensorId id, Value value, Block block) {
  const Tensor& tensor = graph_.tensors[id];
  const View& view = memory(id);
  std::vector<Value> at = builder_.coordinates(value.dims());
  if (block) at[block.axis] = divide_index(at[block.axis], block.size);

  View whole = view;
  Value offset;
  if (is_tiled(tensor)) {
    const ScaleTiles tiles(tensor);
    offset = tiles.offset(at);
    whole.dims = {tiles.elements()};
    whole.strides = {1};
  } else {
    const Dtype dtype = span_of(view.dims, view.strides) > INT32_MAX ? Dtype::kInt64 : Dtype::kInt32;
    offset = builder_.constant(0, dtype);
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (view.dims[axis] > 1) offset = offset + at[axis] * builder_.integer_parameter(view.strides[axis], dtype);
    }
  }
  // Kernels that read whole tiles will see the padding.
  if (volume(whole.dims) != volume(value.dims()) / std::max(block.size, 1))
    builder_.store(builder_.constant(0, Dtype::kFloat32), whole);
  builder_.scatter(value, view, offset, builder_.constant(1, Dtype::kBool), block);
}

const View& TensorValues::memory(TensorId id) {
  std::optional<View>& view = views_[id];
  if (!view) {
    const Tensor& tensor = graph_.tensors[id];
    view = builder_.allocate(tensor.dtype, tensor.dims,
                             packed_strides(tensor.dims, layout_order(tensor.dims, tensor.strides)));
    view->name = tensor.name;
  }
  return *view;
}

}  // namespace treadle
