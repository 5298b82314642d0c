#include "engines/map/row_teams.h"

#include <algorithm>

namespace treadle::map {
namespace {

constexpr int kLargestCluster = 8;  // The portable limit.
// Half of a thread's registers hold points: 32 of 64 with 1024 threads on an SM, or 64 of 128 with 512.
constexpr int kLightThreads = 1024, kHeavyThreads = 512, kLightPoints = 32, kHeavyRegisters = 64;
/// Longer rows do as well on single elements, which saves compiling kernels for them.
constexpr int kLongestHalfVectorRow = 4096;

/// A power of two within a warp, else whole warps.
int64_t team_size(int64_t threads) {
  return threads <= kWarpThreads ? ceil_power_of_two(threads) : round_up(threads, kWarpThreads);
}

class TeamChooser {
 public:
  TeamChooser(TeamKernel& kernel, double registers_per_point, int least_members, const Target& target)
      : kernel_(kernel), registers_(registers_per_point), least_members_(least_members), target_(target) {
    for (const Reduction::Input& input : kernel.inputs) registers_ += state_bytes(input) / 4.0;
    heavy_points_ = kHeavyRegisters;
    while (heavy_points_ > least_points() && heavy_points_ * registers_ > kHeavyRegisters) heavy_points_ /= 2;
  }

  std::optional<RowForm> along_rows() {
    const bool sums_stacks = !kernel_.inputs.empty();
    const RowForm form{registers_ <= 1 && !sums_stacks ? kLightThreads : kHeavyThreads, sums_stacks};
    // So little work is bound by latency: spread it over all the threads there are.
    const bool is_little = volume(kernel_.body.dims) <= int64_t{form.threads} * kFewPoints * target_.sm_count;
    if (is_little && fits_block(least_points(), form.threads)) return form;

    int best_points = 0;
    double best_merit = 0;
    for (int points = std::min(heavy_points_, kLightPoints); points >= least_points(); points -= least_points()) {
      if (is_compiled(points) && fits_block(points, kHeavyThreads) && merit() > best_merit) {
        best_points = points;
        best_merit = merit();
      }
    }
    if (best_points != 0 && fits_block(best_points, kHeavyThreads)) return form;
    if (!fits_cluster(heavy_points_)) return std::nullopt;
    return RowForm{kHeavyThreads, true};
  }

  std::optional<RowForm> across_rows() {
    const int width = kernel_.mapping.width;
    const int runs = std::clamp(heavy_points_ / width, 1, kernel_.reduced() <= 16 ? 4 : 32);
    // Two sectors side by side if they fit, else one. A warp can have no more results than lanes.
    const int widest = std::min(2 * kernel_.runs_in_sector(), kWarpThreads / width);
    for (const int64_t columns : {widest, std::max(widest / 2, 1)}) {
      kernel_.columns = static_cast<int>(std::min(columns, ceil_power_of_two(kernel_.kept())));
      if (fits_cluster(runs * width)) return RowForm{kHeavyThreads, kernel_.splits * kernel_.threads() > kBlockThreads};
    }
    return std::nullopt;
  }

 private:
  int least_points() const { return std::max(kFewPoints, kernel_.mapping.width); }

  /// Only full vectors get every size, so that a graph needs few kernels.
  bool is_compiled(int points) const {
    const int width = kernel_.mapping.width;
    if (width == 1) return points != 3 * kFewPoints;
    return width >= natural_width(kernel_.body, kFewPoints) || points <= 2 * kFewPoints;
  }

  /// Ranks the choices for one row, by the share of instructions that do useful work: each exchange, and the scale of
  /// each block, costs a thread as much as some eight points. Past two thirds memory is the limit, and then threads
  /// with fewer points do slightly better, unless that makes their block a large one.
  double merit() const {
    const Expression& body = kernel_.body;
    const int points = kernel_.mapping.runs * kernel_.mapping.width;
    const int overhead = kFewPoints * (body.count(Term::Kind::kRowReduce) + body.count(Term::Kind::kBlockReduce));
    const double filled = static_cast<double>(kernel_.reduced()) / (kernel_.members * kernel_.mapping.runs);
    const double useful = std::min(filled * points / (points + overhead), kernel_.mapping.width > 1 ? 0.66 : 1);
    const double sectors_in_request = static_cast<double>(kernel_.members) / kernel_.runs_in_sector();
    return useful * std::min(sectors_in_request / 2, 1.0) + (kernel_.members <= kBlockThreads ? 1e-3 / points : 0);
  }

  /// These two leave their choice in the kernel.
  bool fits_block(int points, int most_threads, int splits = 1) {
    kernel_.mapping.runs = points / kernel_.mapping.width;
    const int64_t members = ceil_div(kernel_.reduced(), kernel_.mapping.runs * splits);
    const int64_t threads = team_size(std::max<int64_t>(members, least_members_) * kernel_.columns);
    if (!kernel_.allows_runs(kernel_.mapping.runs) || threads > most_threads) return false;
    kernel_.members = static_cast<int>(threads / kernel_.columns);
    kernel_.splits = splits;
    return true;
  }

  /// Takes the cluster that keeps the most rows on the GPU at once, and no cluster if a block will do.
  bool fits_cluster(int points) {
    if (fits_block(points, kHeavyThreads)) return true;
    int best_splits = 0;
    int64_t most_resident = 0;
    for (int splits = 2; splits <= kLargestCluster && target_.arch >= 90; ++splits) {
      if (fits_block(points, kHeavyThreads, splits) && resident_walkers(kernel_, target_) > most_resident) {
        best_splits = splits;
        most_resident = resident_walkers(kernel_, target_);
      }
    }
    return best_splits != 0 && fits_block(points, kHeavyThreads, best_splits);
  }

  TeamKernel& kernel_;
  double registers_;
  int least_members_;
  const Target& target_;
  int heavy_points_;
};

}  // namespace

int choose_row_width(const TeamKernel& kernel, Block block) {
  const int width = natural_width(kernel.body, kFewPoints, block);
  if (fits_width(kernel.body, width)) return width;
  const bool is_short = volume(kernel.body.dims, kernel.reduced_axes()) <= kLongestHalfVectorRow;
  return width >= kFewPoints && is_short && fits_width(kernel.body, width / 2) ? width / 2 : 1;
}

std::optional<RowForm> choose_row_teams(TeamKernel& kernel, double registers_per_point, int least_members,
                                        const Target& target) {
  TeamChooser chooser(kernel, registers_per_point, least_members, target);
  const auto form = kernel.fastest == Fastest::kReduced ? chooser.along_rows() : chooser.across_rows();
  if (kernel.splits == 1) kernel.teams = std::max(kBlockThreads / 2 / (kernel.members * kernel.columns), 1);
  return form;
}

int64_t resident_walkers(const TeamKernel& kernel, const Target& target) {
  const int per_sm = kHeavyThreads / kernel.threads();
  if (kernel.splits <= 2) return std::max<int64_t>(target.sm_count * per_sm / kernel.splits, 1);
  // A cluster stays within one group of about 16 SMs, and some groups are smaller.
  constexpr int kGroup = 16;
  return std::max(target.sm_count * 7 / 8 / kGroup, 1) * (kGroup * per_sm / kernel.splits);
}

}  // namespace treadle::map
