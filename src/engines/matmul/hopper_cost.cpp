// The cost model of the Hopper matmul.
#include <algorithm>
#include <cmath>

#include "engines/matmul/hopper.h"

namespace treadle::products {
namespace {

double microseconds(const HopperProblem& hopper, const HopperPlan& plan) {
  const Problem& problem = hopper.problem;
  const Partition& partition = plan.partition;
  const TileShape& shape = plan.shape;
  const int64_t clusters = hopper.target.sm_count / partition.cluster();
  const double blocks = ceil_div(problem.depth(), plan.factors->block_depth());
  const double loaded =
      (1.0 * shape.rows / partition.cluster_columns + 1.0 * shape.sum_columns / partition.cluster_rows) * 128;
  const double stage = std::max(shape.rows * shape.sum_columns / 32.0, loaded / 40) * plan.factors->plane_pairs();
  const double epilogue = shape.rows * shape.sum_columns / 128.0 * (hopper.epilogue.instructions() + 3);
  const double waves = ceil_div(partition.tiles(problem) - partition.split_tiles, clusters);
  double clocks = epilogue + waves * (shape.schedule == Schedule::kPingPong ? std::max(blocks * stage, epilogue)
                                                                            : blocks * stage + epilogue);
  if (partition.split_tiles > 0) {
    clocks += std::ceil(blocks / partition.parts) * stage +
              (2500 + shape.rows * shape.sum_columns * 4 / 30.0 * std::min(partition.parts, 5)) *
                  (partition.parts > 5 ? 2 : 1);
  }
  return 3 + clocks / 1700 + plan.factors->repacked_bytes / 2.7e6;
}

}  // namespace

double choose_partition(const HopperProblem& hopper, HopperPlan& plan) {
  HopperPlan trial = plan;
  double best = INFINITY;
  const int64_t clusters = hopper.target.sm_count / plan.shape.cluster;
  for (int cluster_rows = plan.shape.cluster; cluster_rows > 0; cluster_rows /= 2) {
    Partition& partition = trial.partition;
    partition.cluster_rows = cluster_rows;
    partition.cluster_columns = plan.shape.cluster / cluster_rows;
    const Gathered shared = cluster_rows > 1 ? Gathered::kB : Gathered::kA;
    if (plan.shape.cluster > 1 && plan.factors->gathered == shared) continue;  // Only TMA can multicast.
    const int64_t last_wave = partition.tiles(hopper.problem) % clusters;
    const int64_t most_parts =
        last_wave == 0 || hopper.problem.grouping() == Grouping::kRows ? 1 : clusters / last_wave;
    for (int64_t parts = 1; parts <= most_parts; parts += 1 + parts / 4) {
      partition.parts = static_cast<int>(parts);
      partition.split_tiles = parts > 1 ? last_wave : 0;
      if (const double time = microseconds(hopper, trial); time < best) {
        best = time;
        plan = trial;
      }
    }
  }
  return best;
}

}  // namespace treadle::products
