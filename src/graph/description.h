// A graph's description as JSON, and its hash. docs/serialization.md gives the format.
#pragma once

#include "graph/graph.h"

namespace treadle {

std::string to_json(const Graph& graph);
/// The result has yet to be validated.
Graph graph_from_json(std::string_view text);

/// Of everything but names.
uint64_t key_of(const Graph& graph);

}  // namespace treadle
