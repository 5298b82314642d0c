// The engine of kernels/matmul/hopper.cuh: one candidate for each tile shape that the step can use.
#include "engines/matmul/hopper.h"

#include <algorithm>

namespace treadle::products {
namespace {

using enum Schedule;

/// Every size is served by one of these, which bounds the number of kernels of a structure.
constexpr TileShape kShapes[] = {
    {128, 256, kCooperative, 2}, {128, 192, kCooperative, 2}, {128, 192, kPingPong, 2},   {128, 128, kPingPong, 2},
    {128, 128, kPingPong, 1},    {128, 128, kCooperative, 2}, {128, 64, kCooperative, 2}, {128, 64, kCooperative, 1},
    {64, 128, kPingPong, 1},     {64, 64, kPingPong, 1},
};

/// The largest tiles leave no registers for a second set of sums, or for a demanding epilogue.
bool has_registers(const TileShape& shape, const HopperProblem& hopper, const PackedFactors& factors) {
  const bool has_light_epilogue =
      !hopper.epilogue.is_long() && !hopper.epilogue.stages_loads() && hopper.step.reductions.empty();
  const bool is_light = factors.summation == Summation::kDirect && has_light_epilogue && !hopper.problem.groups;
  return shape.sum_registers() <= (is_light ? 192 : 128);
}

/// Shapes that would gain little are left out, since each that is ever chosen costs a compile.
bool is_worth_a_kernel(const TileShape& shape, const HopperProblem& hopper) {
  const Problem& problem = hopper.problem;
  // A vector has no layout, so it may look like another structure and bring a whole further set of kernels.
  if ((problem.depth() == 1 || problem.columns() == 1) && problem.b.size() == 1) {
    return shape.rows == kChunkColumns && shape.sum_columns == kChunkColumns;
  }
  const bool could_multicast = shape.schedule == kPingPong && shape.rows > kChunkColumns && shape.cluster == 1;
  return !could_multicast || hopper.epilogue.stages_loads();
}

bool suits(const TileShape& shape, const HopperProblem& hopper, const PackedFactors& factors) {
  return shape.sum_columns % (kChunkColumns * factors.b.size()) == 0 && shape.cluster <= hopper.target.sm_count &&
         has_registers(shape, hopper, factors) && (!hopper.form.shapes.empty() || is_worth_a_kernel(shape, hopper));
}

/// Shares the shared memory between the epilogue and the ring. Returns whether there is enough. A load that the
/// epilogue starts waits behind all of the ring's, so it is best to start them all before the main loop.
bool fit_buffers(const HopperProblem& hopper, HopperPlan& plan) {
  const int chunks = plan.chunks();
  const int two = std::min(chunks, 2);
  for (const int fewest_stages : {4, 3}) {
    for (const auto& [loads, stores] : {std::pair{chunks, 2}, {chunks, 1}, {two, 2}, {two, 1}, {1, 1}}) {
      plan.load_buffers = loads;
      plan.store_buffers = stores;
      for (plan.stages = kMaxStages; plan.stages >= fewest_stages; --plan.stages) {
        if (plan.shared_bytes(hopper) <= hopper.target.shared_bytes_per_block) return true;
      }
    }
  }
  return false;
}

/// Gated tiles, scales and the panels of an MN-major `b` lie at fixed places, and the widest promoted tiles have no
/// registers left.
int widths_of(const PackedFactors& factors, const TileShape& shape) {
  const bool has_one_loop = factors.summation == Summation::kDirect ||
                            (factors.summation == Summation::kPromoted && shape.sum_registers() < 128);
  return has_one_loop && factors.b.size() == 1 && factors.b[0].is_k_major ? kChunkColumns / kWidthStep : 1;
}

/// It pays where the epilogue is mostly stores, and takes registers for the chunks that have no buffer. A body
/// with an erf in it would then spill.
bool defers_stores(const HopperProblem& hopper, const HopperPlan& plan) {
  constexpr int kSpareRegisters = 32, kMostInstructions = 24;
  const EpiloguePlan& epilogue = hopper.epilogue;
  const int kept_chunks = plan.full_columns() / kChunkColumns - plan.store_buffers;
  return plan.shape.schedule == kCooperative && plan.shape.sum_columns == kMaxChunks * kChunkColumns &&
         plan.factors->summation == Summation::kDirect && hopper.form.shapes.empty() &&
         epilogue.instructions() <= kMostInstructions && !epilogue.stages_loads() && hopper.step.reductions.empty() &&
         kept_chunks * epilogue.chunk_registers() <= kSpareRegisters;
}

/// The parts of a split tile wait for each other, so must not share a cluster.
bool draws_tickets(const HopperProblem& hopper, const HopperPlan& plan) {
  constexpr int kFewestWaves = 4;
  const Problem& problem = hopper.problem;
  const bool has_full_tiles = problem.groups && problem.rows() >= problem.groups->count * plan.shape.rows;
  return (has_full_tiles || problem.grouping() == Grouping::kDepth) && plan.partition.parts == 1 &&
         plan.partition.tiles(problem) * plan.shape.cluster >= kFewestWaves * hopper.target.sm_count;
}

std::string name_of(const HopperPlan& plan) {
  const Partition& partition = plan.partition;
  std::string name = format("{}x{}_{}", partition.tile_rows, partition.tile_columns,
                            plan.shape.schedule == kPingPong ? "pingpong" : "cooperative");
  if (partition.cluster() > 1) name += format("_cluster{}x{}", partition.cluster_rows, partition.cluster_columns);
  if (plan.factors->gathers) name += "_gather";
  if (partition.parts > 1) name += format("_split{}", partition.parts);
  return plan.factors->a.view.dtype == Dtype::kFloat32 ? name + "_tf32" : name;
}

Candidate candidate_of(const std::shared_ptr<const HopperProblem>& hopper, const HopperPlan& plan, double time) {
  Partials partials(hopper->step, hopper->problem, plan.partition.tile_columns, hopper->target);
  return {.name = name_of(plan) + std::string(hopper->form.suffix),
          .microseconds = time + partials.microseconds(),
          .numerical_notes = plan.factors->numerical_notes | notes_of(NumericalNote_t::TENSOR_CORE),
          .scratch_bytes = scratch_bytes(plan, partials),
          .shared_bytes = plan.shared_bytes(*hopper),
          .emit = [=] { return hopper_actions(*hopper, plan, partials); }};
}

/// What results that TMA cannot store add, whatever the tile. A longer main loop hides more of it.
double unaligned_microseconds(const Problem& problem) {
  constexpr double kFirstChunk = 1.5, kPerByte = 4e-7, kHidingDepth = 128;
  const double exposed = std::min(kHidingDepth / static_cast<double>(problem.depth()), 1.0);
  double time = 0;
  for (const Operand& operand : problem.body.operands) {
    const View& view = operand.view;
    if (operand.role != Operand::Role::kStore ||
        (has_aligned_rows({view}) && bytes_of(view.dtype, view.dims.back()) % 16 == 0))
      continue;
    time += kFirstChunk + exposed * kPerByte * static_cast<double>(bytes_of(view.dtype, volume(view.dims)));
  }
  return time;
}

Offer offer(const Step& step, const Target& target) {
  return offer_on_tensor_cores(step, target, sizeof(HopperParams), [](const auto& hopper) {
    Offer result = hopper_candidates(hopper);
    for (Candidate& candidate : result.candidates) candidate.microseconds += unaligned_microseconds(hopper->problem);
    return result;
  });
}

}  // namespace

Offer hopper_candidates(const std::shared_ptr<const HopperProblem>& hopper) {
  Offer result;
  for (const PackedFactors& factors : hopper->packings) {
    for (const TileShape& shape : hopper->form.shapes.empty() ? std::span(kShapes) : hopper->form.shapes) {
      HopperPlan plan{&factors, shape, 0, {shape.rows, shape.sum_columns / static_cast<int>(factors.b.size())}};
      if (!suits(shape, *hopper, factors) || !fit_buffers(*hopper, plan)) continue;
      plan.widths = widths_of(factors, shape);
      plan.defers_stores = defers_stores(*hopper, plan);
      const double time = choose_partition(*hopper, plan);
      plan.draws_tickets = draws_tickets(*hopper, plan);
      result.candidates.push_back(candidate_of(hopper, plan, time));
    }
  }
  return result;
}

Offer offer_on_tensor_cores(const Step& step, const Target& target, size_t params_bytes, TileOffer offer_tiles) {
  if (step.anchor<Matmul>() == nullptr) return {};
  std::optional<Problem> found = problem_of(step);
  if (!found || found->b.size() > 2 || found->b[0].dtype() != found->b.back().dtype()) {
    return decline("it takes one product, or two of one type that have a factor in common");
  }
  if (!found->is_addressable())
    return decline("a side of the product, or its number of tiles or groups, is 2^31 or more");
  if (found->depth() == 0) return decline("the product has no terms");
  if (std::string obstacle = reduction_obstacle(step, *found); !obstacle.empty())
    return {.reason = std::move(obstacle)};
  const auto hopper = std::make_shared<const HopperProblem>(step, std::move(*found), target);
  const Problem& problem = hopper->problem;
  if (hopper->packings.empty() && problem.a.scales) return decline("it applies block scales to one product at a time");
  if (hopper->packings.empty()) {
    return decline("tensor cores cannot multiply '{}' ({}) by '{}' ({}) with sums in {}", problem.a.view.name,
                   treadle::name_of(problem.a.view.dtype), problem.b[0].view.name,
                   treadle::name_of(problem.b[0].view.dtype), treadle::name_of(problem.sum_dtype));
  }
  if (!fits_arguments(problem, params_bytes)) {
    return decline("the epilogue's {} operands do not fit in the launch arguments", problem.body.operands.size());
  }
  return offer_tiles(hopper);
}

}  // namespace treadle::products

namespace treadle {

extern const Engine kHopperMatmul{"hopper_matmul", Engine::Family::kHopper, products::offer};

}  // namespace treadle
