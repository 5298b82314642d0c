// Chooses how many threads hold a row, and how many of its points each one holds.
#pragma once

#include <optional>

#include "engines/map/teams.h"

namespace treadle::map {

/// For each point of a thread, if scales and biases are read only when they are needed, or else first of all.
struct RegisterNeeds {
  double patient, eager;
};

/// What a kernel is compiled for.
struct RowForm {
  int threads;  ///< Of one SM, which share its registers.
  bool walks;   ///< See WalkingRows.
};

/// Whether a thread that does not walk has room to read everything first.
bool can_read_eagerly(const Mapping& mapping, RegisterNeeds needs);

/// Sets the width of the runs along or across the rows, and skews them if they need that.
void choose_row_width(TeamKernel& kernel, Block block, bool may_skew);

/// Sets the kernel's runs, members, columns, teams and splits. A team has `least_members` or a multiple. Nothing if a
/// row is too long to hold.
std::optional<RowForm> choose_row_teams(TeamKernel& kernel, RegisterNeeds needs, int least_members,
                                        const Target& target);

/// How many blocks, or clusters of them, of a kernel that walks the GPU runs at once.
int64_t resident_walkers(const TeamKernel& kernel, const Target& target);

}  // namespace treadle::map
