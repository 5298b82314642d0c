// What the parts of the Hopper matmul engine share: the choices that make one launch of kernels/matmul/hopper.cuh.
#pragma once

#include "engines/matmul/epilogue.h"
#include "engines/matmul/factors.h"

namespace treadle::products {

enum class Schedule : uint8_t { kCooperative, kPingPong };

/// What a kernel is compiled for.
struct TileShape {
  int rows;
  int sum_columns;  ///< Of all the products together.
  Schedule schedule;
  int cluster;
  int store_buffers = 2;

  int stage_bytes() const { return (rows + sum_columns) * kDepthBytes; }
  int tile_warps() const { return schedule == Schedule::kPingPong ? kConsumerWarps / kConsumers : kConsumerWarps; }
  int sum_registers() const { return rows * sum_columns / (32 * tile_warps()); }
};

/// A step, as far as it is the same for every tile shape.
struct HopperProblem {
  HopperProblem(const Step& step, Problem problem, Target target)
      : step(step),
        problem(std::move(problem)),
        target(std::move(target)),
        epilogue(this->problem),
        packings(pack_factors(this->problem)) {}
  HopperProblem(const HopperProblem&) = delete;

  const Step& step;
  Problem problem;
  Target target;
  EpiloguePlan epilogue;
  std::vector<PackedFactors> packings;
};

struct HopperPlan {
  const PackedFactors* factors;
  TileShape shape;
  int stages;
  Partition partition;

  int shared_bytes(const EpiloguePlan& epilogue) const {
    return stages * (shape.stage_bytes() + 2 * int{sizeof(uint64_t)}) + epilogue.shared_bytes(shape.store_buffers);
  }
};

/// Chooses how the blocks of a cluster lie and how the last wave is split. Returns the time that the launch takes.
double choose_partition(const HopperProblem& hopper, HopperPlan& plan);

int64_t scratch_bytes(const HopperPlan& plan, const Partials& partials);
std::vector<Action> hopper_actions(const HopperProblem& hopper, const HopperPlan& plan, const Partials& partials);

}  // namespace treadle::products
