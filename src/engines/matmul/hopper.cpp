// The engine of kernels/matmul/hopper.cuh: one candidate for each tile shape that the step can use.
#include "engines/matmul/hopper.h"

#include <algorithm>

namespace treadle::products {
namespace {

using enum Schedule;

/// Every size is served by one of these, which bounds the number of kernels of a structure.
constexpr TileShape kShapes[] = {
    {128, 256, kCooperative, 2}, {128, 256, kCooperative, 1}, {128, 192, kCooperative, 2},
    {128, 192, kPingPong, 2},    {128, 128, kPingPong, 2},    {128, 128, kCooperative, 1},
    {64, 128, kPingPong, 1},     {128, 64, kCooperative, 1},  {64, 64, kPingPong, 1},
};

bool suits(const TileShape& shape, const HopperProblem& hopper, const PackedFactors& factors) {
  constexpr int kMostSumsWithTemporaries = 128;
  const bool needs_temporaries = factors.summation != Summation::kDirect || hopper.epilogue.is_long();
  return shape.sum_columns % (kChunkColumns * factors.b.size()) == 0 && shape.cluster <= hopper.target.sm_count &&
         (!needs_temporaries || shape.sum_registers() <= kMostSumsWithTemporaries);
}

/// Gives the ring what the epilogue leaves of the shared memory. Returns whether that is enough.
bool fit_stages(const HopperProblem& hopper, HopperPlan& plan) {
  constexpr int kMostStages = 12;
  constexpr int kGoodStages = 4;
  constexpr int kFewestStages = 3;
  const auto stages_with = [&](int store_buffers) {
    HopperPlan trial = plan;
    trial.shape.store_buffers = store_buffers;
    trial.stages = kMostStages;
    while (trial.shared_bytes(hopper.epilogue) > hopper.target.shared_bytes_per_block) --trial.stages;
    return trial.stages;
  };
  const int preferred = stages_with(plan.shape.store_buffers);
  if (plan.shape.store_buffers == 2 && preferred < kGoodStages && stages_with(1) > preferred)
    plan.shape.store_buffers = 1;
  plan.stages = stages_with(plan.shape.store_buffers);
  return plan.stages >= kFewestStages;
}

std::string name_of(const HopperPlan& plan) {
  const Partition& partition = plan.partition;
  std::string name = format("{}x{}_{}", partition.tile_rows, partition.tile_columns,
                            plan.shape.schedule == kPingPong ? "pingpong" : "cooperative");
  if (partition.cluster() > 1) name += format("_cluster{}x{}", partition.cluster_rows, partition.cluster_columns);
  if (plan.factors->gathered != Gathered::kNeither) name += "_gather";
  if (partition.parts > 1) name += format("_split{}", partition.parts);
  return plan.factors->a.view.dtype == Dtype::kFloat32 ? name + "_tf32" : name;
}

Candidate candidate_of(const std::shared_ptr<const HopperProblem>& hopper, const HopperPlan& plan, double time) {
  Partials partials(hopper->step, hopper->problem, plan.partition.tile_columns, hopper->target);
  return {.name = name_of(plan),
          .microseconds = time + partials.microseconds(),
          .numerical_notes = plan.factors->numerical_notes | notes_of(NumericalNote_t::TENSOR_CORE),
          .scratch_bytes = scratch_bytes(plan, partials),
          .shared_bytes = plan.shared_bytes(hopper->epilogue),
          .emit = [=] { return hopper_actions(*hopper, plan, partials); }};
}

Offer offer(const Step& step, const Target& target) {
  if (step.anchor<Matmul>() == nullptr) return {};
  std::optional<Problem> found = problem_of(step);
  if (!found || found->b.size() > 2 || found->b[0].view.dtype != found->b.back().view.dtype ||
      (found->b.size() > 1 && found->a.scales)) {
    return decline("it takes one product, or two unscaled ones of one type that have a factor in common");
  }
  if (!found->is_addressable()) return decline("a side of the product, or its number of tiles, is 2^31 or more");
  if (found->depth() == 0) return decline("the product has no terms");
  if (std::string obstacle = reduction_obstacle(step, *found); !obstacle.empty())
    return {.reason = std::move(obstacle)};
  const auto hopper = std::make_shared<const HopperProblem>(step, std::move(*found), target);
  const Problem& problem = hopper->problem;
  if (hopper->packings.empty()) {
    return decline("tensor cores cannot multiply '{}' ({}) by '{}' ({}) with sums in {}", problem.a.view.name,
                   treadle::name_of(problem.a.view.dtype), problem.b[0].view.name,
                   treadle::name_of(problem.b[0].view.dtype), treadle::name_of(problem.sum_dtype));
  }
  if (sizeof(HopperParams) + problem.body.operands.size() * (problem.body.dims.size() + 1) * sizeof(int64_t) >
      Arguments::kMaxBytes) {
    return decline("the epilogue's {} operands do not fit in the launch arguments", problem.body.operands.size());
  }

  Offer result;
  for (const PackedFactors& factors : hopper->packings) {
    for (const TileShape& shape : kShapes) {
      HopperPlan plan{&factors, shape, 0, {shape.rows, shape.sum_columns / static_cast<int>(factors.b.size())}};
      if (!suits(shape, *hopper, factors) || !fit_stages(*hopper, plan)) continue;
      const double time = choose_partition(*hopper, plan);
      result.candidates.push_back(candidate_of(hopper, plan, time));
    }
  }
  return result;
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kHopperMatmul{"hopper_matmul", Engine::Family::kHopper, products::offer};

}  // namespace treadle
