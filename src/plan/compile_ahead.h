// Compiles, in the background, the kernels that other sizes of a graph are likely to choose.
#pragma once

#include "plan/plan.h"

namespace treadle {

/// Returns at once. It changes no choice of a plan, so results do not depend on what has been compiled.
void compile_runners_up(const std::shared_ptr<const Plan>& plan);

}  // namespace treadle
