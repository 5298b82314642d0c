#include "engines/map/row_teams.h"

#include <algorithm>

namespace treadle::map {
namespace {

constexpr int kLargestCluster = 8;  // The portable limit.
constexpr int kLargestLoneTeam = 512;

/// A power of two within a warp, else whole warps.
int64_t team_size(int64_t threads) {
  return threads <= kWarpThreads ? ceil_power_of_two(threads) : round_up(threads, kWarpThreads);
}

/// Spreads a row over a cluster where one block would leave no room on its SM for another, whose loads could overlap
/// its arithmetic.
bool choose_members(TeamKernel& kernel, RowBudget budget, int least_members, const Target& target) {
  const int64_t members = std::max<int64_t>(ceil_div(kernel.reduced(), kernel.mapping.runs), least_members);
  const auto threads = [&] {
    return team_size(std::max(ceil_div(members, kernel.splits), kernel.splits) * kernel.columns);
  };
  kernel.splits = 1;
  if (target.arch >= 90 && threads() > kLargestLoneTeam) {
    while (kernel.splits < kLargestCluster && threads() > kBlockThreads) kernel.splits *= 2;
  }
  if (threads() > budget.threads) return false;
  kernel.members = static_cast<int>(threads() / kernel.columns);
  return true;
}

/// The share of the memory's bandwidth to expect, roughly.
double merit(const TeamKernel& kernel) {
  const int points = kernel.mapping.runs * kernel.mapping.width;
  const double filled = static_cast<double>(kernel.reduced()) / (kernel.members * kernel.mapping.runs);
  const double sectors_in_request = static_cast<double>(kernel.members) / kernel.runs_in_sector();
  return filled * std::min(sectors_in_request / 2, 1.0) * points / (points + 2);
}

bool choose_along_rows(TeamKernel& kernel, RowBudget budget, int least_members, const Target& target) {
  const int width = kernel.mapping.width;
  const int64_t row_size = kernel.reduced() * width;
  const auto take = [&](int points) {
    kernel.mapping.runs = points / width;
    return kernel.allows_runs(kernel.mapping.runs) && choose_members(kernel, budget, least_members, target);
  };
  // So little work is bound by latency: spread it over all the threads there are.
  const int64_t block_points = int64_t{budget.threads} * kFewPoints;
  if (row_size <= block_points && volume(kernel.body.dims) <= block_points * target.sm_count) {
    kernel.mapping.runs = kFewPoints / width;
    kernel.members = static_cast<int>(team_size(std::max<int64_t>(ceil_div(row_size, kFewPoints), least_members)));
    return true;
  }

  int best_points = budget.points;
  double best_merit = 0;
  for (int points = budget.points; points >= kFewPoints; points -= kFewPoints) {
    const bool is_compiled = points == budget.points || width > 1 || points != 3 * kFewPoints;
    if (is_compiled && take(points) && kernel.splits == 1 && merit(kernel) > best_merit) {
      best_points = points;
      best_merit = merit(kernel);
    }
  }
  return take(best_points);
}

bool choose_across_rows(TeamKernel& kernel, RowBudget budget, const Target& target) {
  const int most_runs = std::clamp(budget.points / kernel.mapping.width, 1, 32);
  kernel.mapping.runs = kernel.reduced() <= 16 ? std::min(most_runs, 4) : most_runs;
  const int64_t members = ceil_power_of_two(ceil_div(kernel.reduced(), kernel.mapping.runs));
  const int in_sector = std::min(kernel.runs_in_sector(), kWarpThreads / 2);
  const int64_t wanted = std::clamp<int64_t>(kBlockThreads / members, 2 * in_sector, kWarpThreads);
  for (const int64_t columns : {wanted, int64_t{in_sector}}) {
    kernel.columns = static_cast<int>(std::min(columns, ceil_power_of_two(kernel.kept())));
    if (choose_members(kernel, budget, 1, target)) return true;
  }
  return false;
}

}  // namespace

RowBudget row_budget(const TeamKernel& kernel, double registers_per_point) {
  for (const Reduction::Input& input : kernel.inputs) registers_per_point += state_bytes(input) / 4.0;
  const bool is_along = kernel.fastest == Fastest::kReduced;
  // Half of a thread's registers hold points: 32 of 64, or 64 of 128.
  if (is_along && registers_per_point <= 1 && kernel.inputs.empty()) return {1024, 32};
  int points = is_along ? 32 : 64;
  while (points > kFewPoints && points * registers_per_point > 64) points /= 2;
  return {512, points};
}

bool choose_row_teams(TeamKernel& kernel, RowBudget budget, int least_members, const Target& target) {
  const bool fits = kernel.fastest == Fastest::kReduced ? choose_along_rows(kernel, budget, least_members, target)
                                                        : choose_across_rows(kernel, budget, target);
  // Each block of a kernel that sums across rows leaves a row of partial sums, so there fewer blocks are better.
  const int block_threads = kernel.inputs.empty() ? kBlockThreads / 2 : kBlockThreads;
  if (kernel.splits == 1) kernel.teams = std::max(block_threads / (kernel.members * kernel.columns), 1);
  return fits;
}

}  // namespace treadle::map
