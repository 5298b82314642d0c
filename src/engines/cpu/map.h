// Pointwise work for other CPU engines to put before their own.
#pragma once

#include "graph/expression.h"

namespace treadle::cpu {

/// Evaluates an expression that has no anchors, reductions or yields.
HostCall pointwise_call(const Expression& expression);

}  // namespace treadle::cpu
