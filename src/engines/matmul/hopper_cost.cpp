// The cost model of the Hopper matmul. Times are microseconds, fitted to an H100 SXM with cold caches.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "engines/matmul/hopper.h"

namespace treadle::products {
namespace {

constexpr double kLaunch = 4.8, kClusterLaunch = 0.3, kRepackLaunch = 3.8;
constexpr double kMemoryBytes = 3.2e6, kRepackBytes = 2.7e6;  // In a microsecond.
// Of one stage.
constexpr double kPerSum = 1.74e-5, kPerLandedLine = 1.13e-3, kStageLatency = 0.06, kPerRequestedLine = 5e-4;
// Of one chunk of an epilogue, and of getting ready for a tile.
constexpr double kPerChunk = 0.14, kPerInstruction = 0.055, kTileSetup = 0.3;
// Of adding up a split tile.
constexpr double kPerTreeLevel = 1.4, kPerExchangedSum = 7e-5, kPerExchangedSumOfAll = 6e-5;
// Long products run at the card's power limit, so their time follows the energy that they take.
constexpr double kEnergyOfSum = 1.12e-7, kEnergyOfLine = 8e-7, kEnergyOfByte = 1.5e-7;

/// Limits that are close to each other both show.
double soft_maximum(double a, double b, double c = 0) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt(sixth_power(a) + sixth_power(b) + sixth_power(c)));
}

double real(int64_t count) { return static_cast<double>(count); }

/// A row of a box that crosses a cache line costs several that do not.
double request_cost(const PackedFactor& factor) {
  const int64_t stride = factor.view.strides.end()[factor.is_k_major ? -2 : -1];

  const int64_t alignment = std::gcd<int64_t>(bytes_of(factor.view.dtype, stride), kDepthBytes);
  return 1 + 3 * (1 - real(alignment) / kDepthBytes) + (alignment < 32 ? 1.3 : 0);
}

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
    blocks_ = ceil_div(ceil_div(problem.depth(), cuts_depth ? groups : 1), factors.block_depth());
    tiles_ = partition.tiles(problem);
    double filled = 1;                            // The share of a tile's consumers that have rows.
    if (problem.grouping() == Grouping::kRows) {  // A group's last tile is half full on average.
      const int64_t least = std::min(groups, problem.rows());
      const int64_t row_tiles = std::max(partition.row_tiles(problem) + (least - 1) / 2, least);
      const int64_t grain = plan.shape.rows * plan.shape.tile_warps() == 128 * kConsumerWarps ? 64 : plan.shape.rows;
      tiles_ = row_tiles * partition.column_tiles(problem);
      filled = std::min(
          1.0, real(problem.rows() + least * grain / 2) / real(row_tiles * plan.shape.rows * partition.cluster_rows));
    }

    const double products = real(std::ssize(factors.b));
    const double rows = hopper.form.loaded_rows * real(factors.a.is_k_major && !problem.groups
                                                           ? std::min<int64_t>(plan.shape.rows, problem.rows())
                                                           : plan.shape.rows);
    const double columns = products * partition.tile_columns;
    constexpr double kGatheredLine = 1.6;
    const double own_rows = rows / partition.cluster_columns * (factors.gathers ? kGatheredLine : 1);
    const double own_columns = columns / partition.cluster_rows;
    requests_ = own_rows * request_cost(factors.a) + own_columns * request_cost(factors.b[0]);
    requests_ *= hopper.form.request_weight;
    landing_ = (rows * (factors.gathers ? kGatheredLine : 1) + columns) *
               std::max(kPerLandedLine, hopper.form.line_microseconds);

    // A ping-pong consumer has no one to keep the tensor cores busy while it promotes.
    const bool promotes = factors.summation == Summation::kPromoted || factors.summation == Summation::kScaled;
    const double sums = plan.shape.rows * partition.tile_columns * products;
    // A narrow wgmma waits for shared memory, and takes about as long as one of this width.
    const double paced_columns = std::max(columns, 96 + columns / 6);
    tensor_ = plan.shape.rows * paced_columns * kPerSum *
              (!promotes                      ? 1
               : is_ping_pong()               ? 1.6
               : plan.shape.sum_columns > 192 ? 1.08
                                              : 1.05);

    constexpr double kNarrowedChunk = 0.65;
    const double chunks =
        real(plan.full_columns() / kChunkColumns) + (partition.tile_columns < plan.full_columns() ? kNarrowedChunk : 0);
    epilogue_ = chunks * plan.shape.rows / (kChunkRows * plan.shape.tile_warps()) *
                (kPerChunk + kPerInstruction * hopper.epilogue.instructions());
    if (plan.shape.sum_registers() > 128) epilogue_ *= 1.2;  // Its code outgrows the instruction cache.
    // An expert's matrix has few readers, so more of its lines come from the far half of L2.
    const double line_energy = kEnergyOfLine * (problem.grouping() == Grouping::kRows ? 2.5 : 1);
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
    const double block = plan_.factors->plane_pairs() *
                         soft_maximum(tensor_, landing_, kStageLatency + requests_ * busy * kPerRequestedLine);
    const double loop = real(blocks_) * block;
    const double tile = is_ping_pong() ? soft_maximum(loop, (loop + epilogue_ + kTileSetup) / 2) : loop + epilogue_;
    const double path = real(ceil_div(tiles_, clusters_) - 1) * tile + real(ceil_div(blocks_, parts)) * block;

    double time = kLaunch + soft_maximum(path, hopper_.memory_bytes / kMemoryBytes, energy_) + epilogue_;
    if (plan_.shape.cluster > 1) time += kClusterLaunch + 0.03 * std::min(loop, path);
    if (const int64_t bytes = plan_.factors->repacked_bytes; bytes > 0)
      time += kRepackLaunch + real(bytes) / kRepackBytes;
    if (parts == 1) return time;
    const int levels = 1 + (parts > 5 ? 1 : 0) + (parts > 21 ? 1 : 0);
    const double exchanging = real(last_wave() * parts) / real(clusters_);
    return time + levels * kPerTreeLevel +
           plan_.shape.rows * plan_.shape.sum_columns * (kPerExchangedSum + exchanging * kPerExchangedSumOfAll);
  }

 private:
  bool is_ping_pong() const { return plan_.shape.schedule == Schedule::kPingPong; }

  const HopperProblem& hopper_;
  const HopperPlan& plan_;
  int64_t clusters_, tiles_, blocks_;
  double tensor_, landing_, requests_, epilogue_, energy_;
};

/// The numbers of parts that are worth trying: the few smallest, those that fill a tree, and the most.
int64_t next_parts(int64_t parts, int64_t most) {
  const int64_t next = parts < 5 ? parts + 1 : parts < 10 ? 10 : parts < 21 ? 21 : 2 * parts;
  return parts < most ? std::min(next, most) : most + 1;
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
    if (partition.cluster_columns > 1 && hopper.form.loaded_rows < 1) continue;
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
