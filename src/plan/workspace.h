// Places the intermediate buffers and each step's scratch in the workspace.
#pragma once

#include "plan/schedule.h"

namespace treadle {

struct WorkspaceLayout {
  std::vector<Location> locations;       ///< For each buffer.
  std::vector<int64_t> scratch_offsets;  ///< For each step.
  int64_t bytes = 0;
};

/// Buffers whose lives do not overlap share memory.
WorkspaceLayout lay_out_workspace(const Schedule& schedule, const std::vector<const Choice*>& choices);

}  // namespace treadle
