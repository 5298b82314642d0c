// From a validated graph to a program of primitives.
#pragma once

#include "graph/program.h"
#include "graph/slots.h"

namespace treadle {

/// A node whose flag in `is_specialized` is set may take its op's specialised form; the flag is cleared if it does
/// not. The program refers to the graph's names.
Program lower(const Graph& graph, const std::vector<Slot>& slots, std::vector<bool>& is_specialized);

}  // namespace treadle
