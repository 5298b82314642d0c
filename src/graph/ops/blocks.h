// What the ops share that work on blocks along one axis of X.
#pragma once

#include "graph/node_reader.h"
#include "graph/step.h"

namespace treadle {

inline constexpr int64_t kLargestBlock = 1 << 20;

inline Block block_of(const NodeReader& op) {
  return {op.axis("axis", "X"), static_cast<int>(op.get<int64_t>("block_size"))};
}

}  // namespace treadle
