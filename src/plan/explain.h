// Plans and graphs, for people.
#pragma once

#include "plan/plan.h"

namespace treadle {

/// Which engine runs each step, what else could have, and why the others declined. For a built plan, also what the
/// compiler said of each kernel.
std::string explain(const Plan& plan);

/// Graphviz source. With a plan, the nodes of each step are boxed together.
std::string to_dot(const Graph& graph, const Plan* plan);

}  // namespace treadle
