// Pointwise launches for other engines to put before or after their own.
#pragma once

#include "engines/engine.h"

namespace treadle {

/// Evaluates an expression that has no anchors, reductions or yields.
KernelCall pointwise_call(const Expression& expression, const Target& target);

/// Copies between views of the same dims, and casts if their types differ.
KernelCall repack_call(const View& from, const View& to, const Target& target);

}  // namespace treadle
