// The buffers that a call must supply.
#pragma once

#include "graph/graph.h"

namespace treadle {

struct Slot {
  TensorId tensor;
  int64_t bytes;  ///< From its first element to its last; 0 for a ragged tensor, whose extent is device data.
};

/// Of a validated graph, in ascending order of uid.
std::vector<Slot> slots_of(const Graph& graph);

}  // namespace treadle
