#include "graph/slots.h"

#include <algorithm>

#include "graph/ports.h"
#include "graph/scale_tiles.h"

namespace treadle {

std::vector<Slot> slots_of(const Graph& graph) {
  std::vector<bool> is_used(graph.tensors.size());
  for (const Node& node : graph.nodes) {
    for_each_port(node, [&](std::string_view, TensorId id) {
      is_used[id] = true;
      if (const auto& offsets = graph.tensors[id].ragged_offset) is_used[*offsets] = true;
    });
  }
  std::vector<Slot> slots;
  for (TensorId id = 0; id < std::ssize(graph.tensors); ++id) {
    const Tensor& tensor = graph.tensors[id];
    if (!is_used[id] || tensor.is_virtual || tensor.embedded) continue;
    const int64_t elements = tensor.ragged_offset ? 0
                             : is_tiled(tensor)   ? ScaleTiles(tensor).elements()
                                                  : span_of(tensor.dims, tensor.strides);
    slots.push_back({id, bytes_of(tensor.dtype, elements)});
  }
  std::ranges::sort(slots, {}, [&](const Slot& slot) { return graph.tensors[slot.tensor].uid; });
  return slots;
}

}  // namespace treadle
