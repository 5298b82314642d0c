#include "graph/lower.h"

#include "graph/lowering.h"
#include "graph/tensor_values.h"

namespace treadle {

Program lower(const Graph& graph, const std::vector<Slot>& slots, std::vector<bool>& is_specialized) {
  Builder builder;
  TensorValues values(graph, slots, builder);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    builder.begin_node(index);
    Lowering op(graph, node, builder, values);
    try {
      is_specialized[index] = is_specialized[index] && node.op->specialize != nullptr && node.op->specialize(op);
      if (!is_specialized[index]) node.op->decompose(op);
    } catch (const Error& error) {
      // The primitives do not know which node they are building.
      if (std::string_view(error.what()).starts_with(format("{} '", node.op->name))) throw;
      op.fail(error.status(), "{}", error.what());
    }
    op.check_ragged_tensors_were_handled();
  }
  return std::move(builder).release();
}

}  // namespace treadle
