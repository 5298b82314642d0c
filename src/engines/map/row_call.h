// The source and the launch of a row kernel whose teams are chosen.
#pragma once

#include "engines/map/row_teams.h"

namespace treadle::map {

/// The kept indices, as `count` stacks that are each shared by `slices` blocks or clusters.
struct Stacks {
  int64_t count, height, slices;
};

KernelCall row_call(TeamKernel kernel, RowForm form, Stacks stacks, int block_size, const Target& target);

}  // namespace treadle::map
