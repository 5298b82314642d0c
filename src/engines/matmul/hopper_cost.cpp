// The cost model of the Hopper matmul. Times are microseconds, fitted to an H100 SXM with cold caches.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engines/matmul/hopper.h"

namespace treadle::products {
namespace {

constexpr double kLaunch = 5.1, kClusterLaunch = 0.26, kRepackLaunch = 3.8;
constexpr double kMemoryBytes = 3.13e6, kRepackBytes = 2.7e6;  // In a microsecond.
// Of one stage.
constexpr double kPerSum = 1.64e-5, kPerLandedLine = 6.7e-4, kPerLandedLineInCluster = 1.3e-3,
                 kPerRequestedLine = 2.03e-3;
// Of one chunk of an epilogue, and of getting ready for a tile.
constexpr double kPerChunk = 0.35, kPerInstruction = 0.045, kPerLateChunk = 1.3, kTileSetup = 0.3;
// Of adding up a split tile.
constexpr double kPerTreeLevel = 0.8, kPerExchangedSum = 6.7e-5, kPerRelayedSum = 1.9e-4,
                 kPerExchangedSumOfAll = 5.7e-5;
// Long products run at the card's power limit, so their time follows the energy that they take.
constexpr double kEnergyOfSum = 1.05e-7, kEnergyOfLine = 9e-7, kEnergyOfByte = 1e-7;

/// Limits that are close to each other both show.
double soft_maximum(double a, double b, double c = 0) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt(sixth_power(a) + sixth_power(b) + sixth_power(c)));
}

double real(int64_t count) { return static_cast<double>(count); }

/// A row of a box that crosses a cache line costs more than one that does not.
double request_cost(const PackedFactor& factor) {
  const int64_t row_bytes = bytes_of(factor.view.dtype, factor.view.strides.end()[factor.is_k_major ? -2 : -1]);
  const int64_t alignment = std::gcd<int64_t>(row_bytes, kDepthBytes);
  const double crossing = 0.6 * (1 - real(alignment) / kDepthBytes) + (alignment < 32 ? 0.32 : 0);
  return (1 + crossing) * (factor.is_k_major ? 1 : 1.12);
}

/// Neighbouring SMs that ask for a line at about the same time get it in one reply. `readers` are in the whole GPU.
double unmerged_share(double readers) { return std::max(1 / (1 + 0.065 * (readers - 1)), 0.3); }

/// The time of one launch as a function of how its last wave is split.
class Estimate {
 public:
  Estimate(const HopperProblem& hopper, const HopperPlan& plan)
      : hopper_(hopper), plan_(plan), clusters_(hopper.target.sm_count / plan.shape.cluster) {
    const Problem& problem = hopper.problem;
    const Partition& partition = plan.partition;
    const PackedFactors& factors = *plan.factors;
    const int64_t groups = problem.groups ? problem.groups->count : 1;
    const bool cuts_depth = problem.grouping() == Grouping::kDepth;
    // A group's first block is half full on average.
    blocks_ = ceil_div(cuts_depth ? problem.depth() / groups + factors.block_depth() / 2 : problem.depth(),
                       factors.block_depth());
    tiles_ = partition.tiles(problem);
    double filled = 1;                            // The share of a tile's consumers that have rows.
    if (problem.grouping() == Grouping::kRows) {  // A group's last tile is half full on average.
      const int64_t least = std::min(groups, problem.rows());
      const int64_t row_tiles = std::max(partition.row_tiles(problem) + (least - 1) / 2, least);
      const int64_t grain = plan.shape.rows * plan.shape.tile_warps() == 128 * kConsumerWarps ? 64 : plan.shape.rows;
      tiles_ = ceil_div(row_tiles * ceil_div(problem.columns(), partition.tile_columns), plan.shape.cluster);
      filled = std::min(
          1.0, real(problem.rows() + least * grain / 2) / real(row_tiles * plan.shape.rows * partition.cluster_rows));
    }

    const double products = real(std::ssize(factors.b));
    const double rows = hopper.form.loaded_rows * real(factors.a.is_k_major && !problem.groups
                                                           ? std::min<int64_t>(plan.shape.rows, problem.rows())
                                                           : plan.shape.rows);
    const double columns = products * partition.tile_columns;
    const bool stacks = partition.stacks_pairs && problem.rows() > groups * plan.shape.rows;
    const double own_rows =
        rows / (stacks || (factors.gathers && factors.gathered == 0) ? 1 : partition.cluster_columns);
    const double own_columns = columns / (stacks ? plan.shape.cluster : partition.cluster_rows);
    // The tiles of groups do not keep in step.
    const double wave = problem.groups ? 1 : real(std::min(tiles_, clusters_));
    const double wave_rows = std::min(real(partition.row_tiles(problem)),
                                      std::max(wave / real(partition.column_tiles(problem)), std::sqrt(wave)));
    requests_ = own_rows * request_cost(factors.a) * unmerged_share(wave / wave_rows) +
                own_columns * request_cost(factors.b[0]) * unmerged_share(wave_rows);
    requests_ *= hopper.form.request_weight;
    landing_ = (rows + columns) * std::max(plan.shape.cluster > 1 ? kPerLandedLineInCluster : kPerLandedLine,
                                           hopper.form.line_microseconds);

    // An expert's matrix comes from memory as it is needed, which a short ring does not hide.
    constexpr int kShortRingLines = 768;
    if (problem.groups && (plan.stages - 1) * (plan.shape.rows + plan.shape.sum_columns) <= kShortRingLines)
      requests_ *= 1.25;

    // A ping-pong consumer has no one to keep the tensor cores busy while it promotes.
    const bool promotes = factors.summation == Summation::kPromoted || factors.summation == Summation::kScaled;
    const double sums = plan.shape.rows * partition.tile_columns * products;
    // A narrow wgmma waits for shared memory, and takes about as long as one of this width.
    const double paced_columns = std::max(columns, 104 + columns / 6);
    tensor_ = plan.shape.rows * paced_columns * kPerSum *
              (!promotes                      ? 1
               : is_ping_pong()               ? 1.6
               : plan.shape.sum_columns > 192 ? 1.08
                                              : 1.05);

    constexpr double kNarrowedChunk = 0.63;
    const double chunks =
        real(plan.full_columns() / kChunkColumns) + (partition.tile_columns < plan.full_columns() ? kNarrowedChunk : 0);
    const double warp_chunks = chunks * plan.shape.rows / (kChunkRows * plan.shape.tile_warps());
    epilogue_ = warp_chunks * (kPerChunk + kPerInstruction * hopper.epilogue.instructions());
    if (hopper.epilogue.stages_loads()) epilogue_ += (plan.chunks() - plan.load_buffers) * kPerLateChunk;
    stores_ = warp_chunks * kPerChunk * 0.7;
    // An expert's matrix has few readers, so more of its lines come from the far half of L2.
    const double line_energy = kEnergyOfLine * (problem.grouping() == Grouping::kRows ? 2 : 1);
    const double stages = real(tiles_ * plan.shape.cluster * blocks_ * factors.plane_pairs());
    energy_ = stages * (sums * filled * kEnergyOfSum + (own_rows + own_columns) * line_energy) +
              hopper.memory_bytes * kEnergyOfByte;
  }

  int64_t last_wave() const { return tiles_ % clusters_; }

  int64_t most_parts() const {
    const Grouping grouping = hopper_.problem.grouping();
    const bool may_split = grouping == Grouping::kNone || (grouping == Grouping::kDepth && tiles_ < clusters_);
    return may_split && last_wave() > 0 ? std::min(clusters_ / last_wave(), blocks_) : 1;
  }

  double microseconds(int64_t parts) const {
    const double busy = std::min(real(tiles_ + last_wave() * (parts - 1)) / real(clusters_), 1.0);
    // With an odd number of parts, the blocks that read a line are on both halves of L2.
    const double scatter = parts % 2 == 1 && parts > 1 && tiles_ < clusters_ ? 1.18 : 1;
    const double block =
        plan_.factors->plane_pairs() *
        soft_maximum(tensor_, landing_, requests_ * scatter * std::sqrt(busy * std::sqrt(busy)) * kPerRequestedLine);
    const double loop = real(blocks_) * block;
    const bool defers =
        plan_.defers_stores && blocks_ >= kMaxChunks && plan_.partition.tile_columns == plan_.full_columns();
    const double tile = is_ping_pong() ? soft_maximum(loop, (loop + epilogue_ + kTileSetup) / 2)
                                       : loop + epilogue_ - (defers ? stores_ : 0);
    const double path = real(ceil_div(tiles_, clusters_) - 1) * tile + real(ceil_div(blocks_, parts)) * block;

    const double memory = hopper_.memory_bytes / kMemoryBytes * (1 + 0.2 * (1 - busy));
    double time = kLaunch + soft_maximum(path, memory, energy_) + epilogue_;
    if (plan_.shape.cluster > 1) time += kClusterLaunch;
    if (const int64_t bytes = plan_.factors->repacked_bytes; bytes > 0)
      time += kRepackLaunch + real(bytes) / kRepackBytes;
    if (parts == 1) return time;
    const int levels = 1 + (parts > 5 ? 1 : 0) + (parts > 21 ? 1 : 0);
    const double exchanging = real(last_wave() * parts) / real(clusters_);
    return time + levels * kPerTreeLevel +
           plan_.shape.rows * plan_.shape.sum_columns *
               (kPerExchangedSum + (levels - 1) * kPerRelayedSum + exchanging * kPerExchangedSumOfAll);
  }

 private:
  bool is_ping_pong() const { return plan_.shape.schedule == Schedule::kPingPong; }

  const HopperProblem& hopper_;
  const HopperPlan& plan_;
  int64_t clusters_, tiles_, blocks_;
  double tensor_, landing_, requests_, epilogue_, stores_, energy_;
};

/// The numbers of parts that are worth trying: the few smallest, even ones that fill a tree, and the most.
int64_t next_parts(int64_t parts, int64_t most) {
  const int64_t next = parts < 5 ? parts + 1 : parts < 10 ? 10 : parts < 20 ? 20 : 2 * parts;
  return std::min(next, parts < most / 2 * 2 ? most / 2 * 2 : std::max(most, parts + 1));
}

/// Whether the factor that the blocks of a cluster have in common can be loaded once for both.
bool may_multicast(const HopperProblem& hopper, const HopperPlan& plan) {
  const Partition& partition = plan.partition;
  const PackedFactors& factors = *plan.factors;
  if (hopper.problem.grouping() == Grouping::kRows) return partition.cluster_rows == 1;  // Their pairs are stacked.
  if (partition.cluster_columns > 1) return hopper.form.loaded_rows == 1 && !(factors.gathers && factors.gathered == 0);
  return partition.cluster_rows == 1 || !(factors.gathers && factors.gathered == 1);
}

}  // namespace

double memory_bytes_of(const Problem& problem) {
  const auto distinct_bytes = [&](const Factor& factor) {
    const Dims& dims = factor.view.dims;
    int64_t elements = 1;
    for (size_t axis = 0; axis < dims.size(); ++axis) elements *= factor.view.strides[axis] != 0 ? dims[axis] : 1;
    return real(bytes_of(factor.view.dtype, elements));
  };
  return distinct_bytes(problem.a) + real(std::ssize(problem.b)) * distinct_bytes(problem.b[0]) +
         kLeavesL2 * real(problem.body.bytes_moved());
}

double choose_partition(const HopperProblem& hopper, HopperPlan& plan) {
  HopperPlan trial = plan;
  Partition& partition = trial.partition;
  double best = INFINITY;

  for (int cluster_rows = plan.shape.cluster; cluster_rows > 0; cluster_rows /= 2) {
    partition.cluster_rows = cluster_rows;
    partition.cluster_columns = plan.shape.cluster / cluster_rows;
    partition.stacks_pairs = partition.cluster_columns > 1 && hopper.problem.grouping() == Grouping::kRows;
    if (!may_multicast(hopper, trial)) continue;
    for (int narrowing = 0; narrowing < trial.widths; ++narrowing) {
      partition.tile_columns = trial.full_columns() - narrowing * kWidthStep;
      if (hopper.step.block && partition.tile_columns % hopper.step.block.size != 0) continue;
      const Estimate estimate(hopper, trial);
      for (int64_t parts = 1; parts <= estimate.most_parts(); parts = next_parts(parts, estimate.most_parts())) {
        const double time = estimate.microseconds(parts);
        if (time >= best) continue;
        best = time;
        plan = trial;
        plan.partition.parts = static_cast<int>(parts);
        plan.partition.split_tiles = parts > 1 ? estimate.last_wave() : 0;
      }
    }
  }
  return best;
}

}  // namespace treadle::products
