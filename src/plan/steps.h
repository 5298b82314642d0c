// Writes the groups of a partition out as steps.
#pragma once

#include "plan/partition.h"

namespace treadle {

/// Adds a workspace buffer to the program for each value that crosses from one step to another and has no home.
std::vector<Step> make_steps(Program& program, const Partition& partition);

/// The body and each tail.
std::vector<const Expression*> expressions_of(const Step& step);
std::vector<BufferId> buffers_of(const Step& step);

}  // namespace treadle
