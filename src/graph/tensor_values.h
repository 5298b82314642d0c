// The value or the memory that each of a graph's tensors has while the graph is lowered.
#pragma once

#include "graph/builder.h"
#include "graph/slots.h"

namespace treadle {

class TensorValues {
 public:
  TensorValues(const Graph& graph, const std::vector<Slot>& slots, Builder& builder);

  Value get(TensorId id);
  void set(TensorId id, Value value);
  void set_per_block(TensorId id, Value value, Block block);
  /// The caller's buffer, or for a virtual tensor a new one in the workspace.
  const View& memory(TensorId id);

 private:
  const Graph& graph_;
  Builder& builder_;
  std::vector<Value> values_;
  std::vector<std::optional<View>> views_;
};

}  // namespace treadle
