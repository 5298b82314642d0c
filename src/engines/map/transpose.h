// Pointwise work whose inputs and outputs disagree on the fastest axis. See kernels/map/transpose.cuh.
#pragma once

#include <optional>

#include "engines/engine.h"

namespace treadle::map {

/// `expression` has its axes in the order of its outputs. Nothing if no input would gain from being transposed.
std::optional<KernelCall> transposing_call(const Expression& expression, const Target& target);

}  // namespace treadle::map
