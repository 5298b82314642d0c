// Chooses how many threads hold a row, and how many of its points each one holds.
#pragma once

#include <optional>

#include "engines/map/teams.h"

namespace treadle::map {

/// The points of a thread that are few enough to load every operand at once.
inline constexpr int kFewPoints = 8;

/// What a kernel is compiled for.
struct RowForm {
  int threads;  ///< Of one SM, which share its registers.
  bool walks;   ///< See WalkingRows.
};

/// The width of the runs along or across the rows.
int choose_row_width(const TeamKernel& kernel, Block block);

/// Sets the kernel's runs, members, columns, teams and splits. A team has `least_members` or a multiple. Nothing if a
/// row is too long to hold.
std::optional<RowForm> choose_row_teams(TeamKernel& kernel, double registers_per_point, int least_members,
                                        const Target& target);

/// How many blocks, or clusters of them, of a kernel that walks the GPU runs at once.
int64_t resident_walkers(const TeamKernel& kernel, const Target& target);

}  // namespace treadle::map
