// Checks a graph and infers what it leaves unset.
#pragma once

#include "graph/graph.h"

namespace treadle {

inline constexpr int kMaxTensorRank = 8;
/// No tensor has more elements, or spans more, so sizes in bits never overflow.
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 48;

/// Afterwards the nodes are in an order in which they can run, every tensor has a uid, and those that nodes use have
/// dims, strides and a type. Takes time linear in the size of the graph.
void validate(Graph& graph);

/// The checks that need no tensor.
void check_attributes(const Graph& graph, const Node& node);
void check_extents(const Tensor& tensor);

}  // namespace treadle
