#include "engines/map/row_teams.h"

#include <algorithm>

namespace treadle::map {
namespace {

constexpr int kLargestCluster = 8;  // The portable limit.
// Half of a thread's registers hold points: 32 of 64 with 1024 threads on an SM, or 64 of 128 with 512.
constexpr int kLightThreads = 1024, kHeavyThreads = 512, kLightPoints = 32, kHeavyRegisters = 64;
constexpr int kRoomyThreads = 768, kRoomyPoints = 24;
constexpr int kFewPoints = 8;
/// What one block holds.
constexpr int kLongestHalfVectorRow = 8192;
/// In shorter rows, too much would be edges.
constexpr int kLeastSkewedRuns = 32;

/// A power of two within a warp, else whole warps.
int64_t team_size(int64_t threads) {
  return threads <= kWarpThreads ? ceil_power_of_two(threads) : round_up(threads, kWarpThreads);
}

class TeamChooser {
 public:
  TeamChooser(TeamKernel& kernel, RegisterNeeds needs, int least_members, const Target& target)
      : kernel_(kernel), needs_(needs), registers_(needs.patient), least_members_(least_members), target_(target) {
    for (const Reduction::Input& input : kernel.inputs) registers_ += state_bytes(input) / 4.0;
    heavy_points_ = kHeavyRegisters;
    // Shifted loads pass through twice the registers.
    const auto is_shifted = [&](const Operand& operand) {
      return kernel.mapping.access(operand).name == kShiftedAccess;
    };
    if (std::ranges::count_if(kernel.body.operands, is_shifted) > 1) heavy_points_ /= 2;
    while (heavy_points_ > std::max(kFewPoints, kernel.mapping.width) && heavy_points_ * registers_ > kHeavyRegisters)
      heavy_points_ /= 2;
  }

  std::optional<RowForm> along_rows() {
    const bool sums_stacks = !kernel_.inputs.empty();
    const RowForm form{registers_ <= 1 && !sums_stacks ? kLightThreads : kHeavyThreads, sums_stacks};
    // A backward pass of one row has no sums to keep, which makes it a different body. One size is enough for that.
    const bool is_lone = kernel_.kept() == 1 && form.threads == kHeavyThreads;
    if (is_lone && fits_cluster(heavy_points_)) return RowForm{kHeavyThreads, true};

    const std::vector<int> sizes = compiled_sizes();
    const bool is_little = volume(kernel_.body.dims) <= int64_t{form.threads} * kFewPoints * target_.sm_count;
    if (is_little && fits_with_least_latency(sizes, form.threads)) return roomier(form);

    // A block that fills an SM does better by walking, but only with vectors.
    const int most_threads = kernel_.mapping.width == 1 ? form.threads : kHeavyThreads;
    int best_points = 0;
    double best_merit = 0;
    for (const int points : sizes) {
      if (fits_block(points, most_threads) && merit() > best_merit) {
        best_points = points;
        best_merit = merit();
      }
    }
    if (best_points != 0 && fits_block(best_points, most_threads)) return roomier(form);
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
  /// Threads of kRoomyPoints read their scales early, and that would spill.
  RowForm roomier(RowForm form) const {
    if (is_roomy(kernel_.mapping.runs * kernel_.mapping.width)) form.threads = std::min(form.threads, kRoomyThreads);
    return form;
  }
  bool is_roomy(int points) const { return points == kRoomyPoints && kernel_.mapping.width > 1; }

  /// The points that a thread may hold. They are few, so that a graph needs few kernels whatever its sizes.
  std::vector<int> compiled_sizes() const {
    const int width = kernel_.mapping.width;
    std::vector<int> sizes{8, 16, 24, kLightPoints};
    if (width == 1) sizes = {12, heavy_points_ > 16 ? 24 : 16, kLightPoints};
    if (width > 1 && width < natural_width(kernel_.body, kFewPoints)) sizes = {16};
    if (kernel_.mapping.lead) sizes = {16};
    std::erase_if(sizes, [&](int points) { return points > heavy_points_ || points % width != 0; });
    return sizes.empty() ? std::vector{heavy_points_} : sizes;
  }

  /// Ranks the choices for one row, by the share of instructions that do useful work: each exchange, block scale and
  /// running sum costs a thread as much as some eight points. Past two thirds memory is the limit, and then threads
  /// with fewer points do slightly better, unless that makes their block a large one.
  double merit() const {
    const Expression& body = kernel_.body;
    // Points are counted as 16-bit ones: wider ones leave more time for each instruction.
    const int points = kernel_.mapping.runs * kernel_.mapping.width * std::max(major_bits(body) / 16, 1);
    const int overhead = kFewPoints * (body.count(Term::Kind::kRowReduce) + body.count(Term::Kind::kBlockReduce) +
                                       body.count(Term::Kind::kYield));
    const double filled = static_cast<double>(kernel_.reduced()) / (kernel_.members * kernel_.mapping.runs);
    const double useful = std::min(filled * points / (points + overhead), kernel_.mapping.width > 1 ? 0.66 : 1);
    const double sectors_in_request = static_cast<double>(kernel_.members) / kernel_.runs_in_sector();
    return useful * std::min(sectors_in_request / 2, 1.0) + (kernel_.members <= kBlockThreads ? 1e-3 / points : 0);
  }

  /// These leave their choice in the kernel.
  bool fits_block(int points, int most_threads, int splits = 1) {
    kernel_.mapping.runs = points / kernel_.mapping.width;
    const int64_t members = ceil_div(kernel_.reduced(), kernel_.mapping.runs * splits);
    const int64_t threads = team_size(std::max<int64_t>(members, least_members_) * kernel_.columns);
    if (is_roomy(points)) most_threads = std::min(most_threads, kRoomyThreads / 2);
    if (!kernel_.allows_runs(kernel_.mapping.runs) || threads > most_threads) return false;
    kernel_.members = static_cast<int>(threads / kernel_.columns);
    kernel_.splits = splits;
    return true;
  }

  /// Gives each thread the least to do, unless its block would take long to start, and never waits twice for memory.
  bool fits_with_least_latency(const std::vector<int>& sizes, int most_threads) {
    int chosen = 0;
    for (const int points : sizes) {
      if (!fits_block(points, most_threads) || !can_read_eagerly(kernel_.mapping, needs_)) continue;
      chosen = points;
      if (kernel_.members <= kBlockThreads || (points > kFewPoints && kernel_.members <= kHeavyThreads)) break;
    }
    return chosen != 0 && fits_block(chosen, most_threads);
  }

  bool fits_cluster(int points) {
    for (int splits = 1; splits <= (target_.arch >= 90 ? kLargestCluster : 1); ++splits) {
      if (fits_block(points, kHeavyThreads, splits)) return true;
    }
    return false;
  }

  TeamKernel& kernel_;
  RegisterNeeds needs_;
  double registers_;  ///< For each point, with the sums across rows.
  int least_members_;
  const Target& target_;
  int heavy_points_;
};

}  // namespace

bool can_read_eagerly(const Mapping& mapping, RegisterNeeds needs) {
  constexpr int kSpareRegisters = 48;
  const int points = mapping.width * mapping.runs;
  return points <= kFewPoints || (mapping.width > 1 && !mapping.lead && points * needs.eager <= kSpareRegisters);
}

void choose_row_width(TeamKernel& kernel, Block block, bool may_skew) {
  const Expression& body = kernel.body;
  Mapping& mapping = kernel.mapping;
  const int width = mapping.width = natural_width(body, kFewPoints, block);
  if (fits_width(body, width)) return;
  const int64_t row_size = volume(body.dims, kernel.reduced_axes());
  const bool has_halves = width >= kFewPoints && fits_width(body, width / 2);
  const bool is_one_line = kernel.fastest == Fastest::kReduced && row_size == body.dims.back();
  if (is_one_line && (!has_halves || row_size > kLongestHalfVectorRow) &&
      row_size >= int64_t{kLeastSkewedRuns} * width && !block && body.count(Term::Kind::kBlockScatter) == 0 &&
      may_skew) {
    mapping.lead = find_lead(body, width);
  }
  if (!mapping.lead) mapping.width = has_halves ? width / 2 : 1;
}

std::optional<RowForm> choose_row_teams(TeamKernel& kernel, RegisterNeeds needs, int least_members,
                                        const Target& target) {
  if (kernel.mapping.lead) least_members = least_skewed_members(kernel.mapping.width);
  TeamChooser chooser(kernel, needs, least_members, target);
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
