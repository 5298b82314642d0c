// Chooses how many threads hold a row, and how many of its points each one holds.
#pragma once

#include "engines/map/teams.h"

namespace treadle::map {

/// The points of a thread that are few enough to load every operand at once.
inline constexpr int kFewPoints = 8;

/// What a kernel is compiled for.
struct RowBudget {
  int threads;  ///< Of one SM, which share its registers.
  int points;   ///< The most that a thread holds.
};

RowBudget row_budget(const TeamKernel& kernel, double registers_per_point);

/// Sets the kernel's runs, members, columns, teams and splits. A team has `least_members` or a multiple. Returns false
/// if a row is too long to hold.
bool choose_row_teams(TeamKernel& kernel, RowBudget budget, int least_members, const Target& target);

}  // namespace treadle::map
