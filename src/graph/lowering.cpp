#include "graph/lowering.h"

#include <algorithm>

#include "graph/ports.h"
#include "graph/scale_tiles.h"
#include "graph/tensor_values.h"

namespace treadle {

Value Lowering::raw(std::string_view port, size_t position) { return values_.get(id(port, position)); }

Value Lowering::in(std::string_view port, size_t position) {
  const Value value = raw(port, position);
  const Dtype dtype = compute_dtype();
  // A real compute type names a precision; it does not ask for the imaginary part to be dropped.
  if (is_complex(value.dtype()) && !is_complex(dtype))
    return cast(value, dtype == Dtype::kFloat64 ? Dtype::kComplex128 : value.dtype());
  return cast(value, dtype);
}

std::optional<Lowering> Lowering::producer(std::string_view port) const {
  const TensorId wanted = id(port);
  if (!graph().tensors[wanted].is_virtual) return std::nullopt;
  for (const Node* earlier = &node(); earlier-- != graph().nodes.data();) {
    if (std::ranges::count(earlier->outputs, wanted) != 0) return Lowering(graph(), *earlier, builder_, values_);
  }
  return std::nullopt;
}

std::optional<View> Lowering::ragged_offsets(std::string_view port) {
  if (!has(port)) return std::nullopt;
  const auto& offsets = tensor(port).ragged_offset;
  if (!offsets) return std::nullopt;
  if (tensor(port).is_virtual)
    fail(Status::GRAPH_NOT_SUPPORTED, "{} is ragged, so it cannot be virtual", describe(port));
  handled_ragged_.push_back(id(port));
  return builder_.stored(values_.get(*offsets));
}

void Lowering::out(std::string_view port, Value value) {
  if (has(port)) values_.set(id(port), value);
}

void Lowering::out_in_pieces(std::string_view port, int axis,
                             const std::vector<std::pair<int64_t, Value>>& extents_and_values) {
  if (extents_and_values.size() == 1 && extents_and_values[0].second) return out(port, extents_and_values[0].second);
  const View whole = destination(port);
  int64_t start = 0;
  for (const auto& [extent, value] : extents_and_values) {
    if (value) builder_.store(value, whole.slice(axis, start, extent));
    start += extent;
  }
}

View Lowering::reordered(std::string_view port) { return values_.memory(id(port)); }

View Lowering::destination(std::string_view port) {
  if (is_tiled(tensor(port)))
    fail(Status::GRAPH_NOT_SUPPORTED, "{} is reordered as F8_128x4, which this output cannot be", describe(port));
  return values_.memory(id(port));
}

void Lowering::out_per_block(std::string_view port, Value value, Block block) {
  if (has(port)) values_.set_per_block(id(port), value, block);
}

void Lowering::check_ragged_tensors_were_handled() const {
  for_each_port(node(), [&](std::string_view port, TensorId id) {
    if (!graph().tensors[id].ragged_offset || std::ranges::find(handled_ragged_, id) != handled_ragged_.end()) return;
    fail(Status::GRAPH_NOT_SUPPORTED, "{} has a ragged offset, but this port takes only dense tensors", describe(port));
  });
}

}  // namespace treadle
