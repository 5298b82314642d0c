// Reductions over any axes, in a fixed order. See kernels/map/reduction.cuh.
#pragma once

#include "engines/map/mapping.h"

namespace treadle::map {

/// Adds the one or two launches that reduce what `body` yields and run the tail.
void add_reduction(const Expression& body, const Reduction& reduction, const Target& target, Launches& launches);

/// Combines the states that TeamKernel::store_states laid out, and runs a tail over the dims after their first axis.
/// Of those it reduces `unfinished` too.
KernelCall finishing_call(const std::vector<View>& states, const std::vector<Reduction::Input>& inputs,
                          const Expression& tail, AxisSet unfinished = 0);

}  // namespace treadle::map
