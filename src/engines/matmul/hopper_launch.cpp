// The source and the arguments of kernels/matmul/hopper.cuh.
#include <algorithm>

#include "engines/map/repack.h"
#include "engines/matmul/hopper.h"

namespace treadle::products {
namespace {

/// Where the parts of the scratch memory begin. Repacked factors come first.
struct ScratchLayout {
  int64_t split_sums, split_flags, ticket_counter, partials, end;
};

ScratchLayout layout_of(const HopperPlan& plan, const Partials& partials) {
  const int64_t blocks = plan.partition.split_tiles * plan.partition.parts * plan.partition.cluster();
  ScratchLayout layout{.split_sums = plan.factors->scratch_bytes};
  layout.split_flags = layout.split_sums + blocks * bytes_of(Dtype::kFloat32, plan.shape.rows * plan.shape.sum_columns);
  const int64_t flag_bytes = blocks * plan.shape.tile_warps() * bytes_of(Dtype::kInt32, kFlagWords);
  layout.ticket_counter = layout.split_flags + flag_bytes;
  layout.partials = std::max(layout.ticket_counter + (plan.draws_tickets ? bytes_of(Dtype::kInt32, 2 * kFlagWords) : 0),
                             partials.finishing_bytes());
  layout.end = layout.partials + partials.bytes();
  return layout;
}

/// Only if all its chunks stay in the instruction cache.
bool unrolls_epilogue(const HopperProblem& hopper, const HopperPlan& plan) {
  constexpr int kMostInstructions = 72;
  return !hopper.epilogue.is_long() && plan.chunks() * hopper.epilogue.instructions() <= kMostInstructions;
}

KernelSource source_of(const HopperProblem& hopper, const HopperPlan& plan, const Partials& partials) {
  constexpr std::string_view kSummations[] = {"Direct", "Promoted", "Scaled", "Plane"};

  const PackedFactors& factors = *plan.factors;
  const auto major = [](const PackedFactor& factor) {
    return factor.is_k_major ? "ptx::Major::kK" : "ptx::Major::kMN";
  };
  const bool is_ping_pong = plan.shape.schedule == Schedule::kPingPong;
  const std::string config =
      StructWriter("Config")
          .type("Form", hopper.form.type)
          .type("ElementA", factors.a.view.dtype)
          .type("ElementB", factors.b[0].view.dtype)
          .type("Sum", hopper.problem.sum_dtype)
          .expression("kMajorA", major(factors.a))
          .expression("kMajorB", major(factors.b[0]))
          .constant("kGathered", factors.gathers ? factors.gathered : -1)
          .constant("kPlanesA", factors.a.planes)
          .constant("kPlanesB", factors.b[0].planes)
          .constant("kProducts", static_cast<int>(factors.b.size()))
          .constant("kTileRows", plan.partition.tile_rows)
          .constant("kTileColumns", plan.full_columns())
          .constant("kWidths", plan.widths)
          .constant("kStages", plan.stages)
          .constant("kCluster", plan.shape.cluster)
          .expression("kSchedule", is_ping_pong ? "matmul::Schedule::kPingPong" : "matmul::Schedule::kCooperative")
          .expression("kGrouping", products::source_of(hopper.problem.grouping()))
          .type("Summation", format("matmul::{}Summation", kSummations[static_cast<int>(factors.summation)]))
          .constant("kMapsRows", hopper.problem.result_rows || hopper.form.maps_rows)
          .constant("kLoadBuffers", plan.load_buffers)
          .constant("kStoreBuffers", plan.store_buffers)
          .constant("kDefersStores", plan.defers_stores)
          .constant("kUnrollsEpilogue", unrolls_epilogue(hopper, plan))
          .constant("kBlockColumns", hopper.step.block.size)
          .type("Partials", partials.source())
          .str();
  return kernel_source(hopper.form.kernel, hopper.form.header, config + hopper.epilogue.source(),
                       "matmul::HopperMatmul<Config, Body>");
}

void bind_scales(Binder& binder, ScaleParams& params, const Factor& factor) {
  const Factor::Scales& scales = *factor.scales;
  if (factor.selection) binder.bind(params.lines, factor.selection->indices, factor.selection->limit);
  const BatchSteps steps = batch_steps_of(scales.view);
  params.block_lines = Divisor::of(scales.block_rows);
  std::copy(scales.view.strides.end() - 2, scales.view.strides.end(), params.strides);
  std::ranges::copy(steps.axes, params.batch_axes);
  std::ranges::copy(steps.strides, params.batch_strides);
  binder.bind(params.data, scales.view.address(), sizeof(float));
}

void bind_factors(Binder& binder, HopperParams& params, const Problem& problem, const HopperPlan& plan) {
  const PackedFactors& factors = *plan.factors;
  for (int position = 0; position <= std::ssize(factors.b); ++position) {
    if (factors.gathers && position == factors.gathered) {
      bind_gather(binder, params.gather, position == 0 ? problem.a : problem.b[0]);
    } else {
      bind_maps(binder, params, plan, position, problem.grouping());
    }
  }
  if (factors.summation == Summation::kScaled) {
    bind_scales(binder, params.scales[0], problem.a);
    bind_scales(binder, params.scales[1], problem.b[0]);
  }
}

Launch launch_of(const HopperProblem& hopper, const HopperPlan& plan, const Partials& partials, ScratchLayout scratch) {
  const Problem& problem = hopper.problem;
  const Partition& partition = plan.partition;
  const int64_t items = partition.tiles(problem) + partition.split_tiles * (partition.parts - 1);
  const int cluster = partition.cluster();
  Launch launch{.blocks = std::min<int64_t>(items, hopper.target.sm_count / cluster) * cluster,
                .threads = (1 + kConsumers) * 128,
                .cluster = cluster,
                .shared_bytes = plan.shared_bytes(hopper),
                .starts_early = true};

  HopperParams params{};
  Binder binder(launch.arguments, &params);
  if (hopper.form.bind_factors) {
    hopper.form.bind_factors(binder, params, plan);
  } else {
    bind_factors(binder, params, problem, plan);
  }
  binder.bind(params.schedule, problem, partition, hopper.target);
  binder.bind(params.result, problem);
  if (partition.split_tiles > 0) {
    binder.bind(params.split.sums, {kScratch, scratch.split_sums}, 16);
    binder.bind(params.split.flags, {kScratch, scratch.split_flags}, sizeof(uint32_t));
  }
  if (plan.draws_tickets) binder.bind(params.ticket_counter, {kScratch, scratch.ticket_counter}, sizeof(int32_t));
  partials.bind(binder, params, scratch.partials);
  hopper.epilogue.bind(binder, params);

  launch.arguments.append(params);
  if (hopper.form.append_params) hopper.form.append_params(launch.arguments);
  hopper.epilogue.append_operands(launch.arguments);
  launch.arguments.pad_to(alignof(HopperParams));
  return launch;
}

}  // namespace

void bind_maps(Binder& binder, HopperParams& params, const HopperPlan& plan, size_t position, Grouping grouping) {
  const bool is_a = position == 0;
  const PackedFactor& factor = is_a ? plan.factors->a : plan.factors->b[position - 1];
  const int lines = is_a ? plan.partition.tile_rows : plan.partition.tile_columns;
  const int sharers = is_a ? plan.partition.cluster_columns : plan.partition.cluster_rows;
  SideParams& side = params.sides[is_a ? 0 : 1];
  side.lines = lines;
  std::ranges::copy(factor.batch_steps().axes, params.factor_batch_axes[position]);
  binder.bind(params.factor_maps[position][0], tensor_map_of(factor, grouping, lines, sharers));
  if (plan.partition.stacks_pairs) {
    binder.bind(params.factor_maps[position][1],
                tensor_map_of(factor, grouping, lines, plan.partition.cluster() / sharers));
    return;
  }
  const int extent = static_cast<int>(factor.view.dims.end()[-2]);
  if (!factor.is_k_major || extent % lines == 0 || (is_a && grouping != Grouping::kNone)) return;
  constexpr int kSwizzleRows = 8;  // Where each sharer's part may begin.
  side.edge_lines = sharers > 1 ? round_up(extent % lines, sharers * kSwizzleRows) : extent % lines;
  side.first_edge_line = extent - extent % lines;
  binder.bind(params.factor_maps[position][1], tensor_map_of(factor, grouping, side.edge_lines, sharers));
}

int64_t scratch_bytes(const HopperPlan& plan, const Partials& partials) { return layout_of(plan, partials).end; }

std::vector<Action> hopper_actions(const HopperProblem& hopper, const HopperPlan& plan, const Partials& partials) {
  const ScratchLayout scratch = layout_of(plan, partials);
  std::vector<Action> actions = partials.preparing_actions(scratch.partials);
  const auto copy = [&](const Relay& relay) { actions.emplace_back(repack_call(relay.from, relay.to, hopper.target)); };
  std::ranges::for_each(hopper.form.before, copy);
  std::ranges::move(repack_actions(*plan.factors), std::back_inserter(actions));
  actions.emplace_back(KernelCall{source_of(hopper, plan, partials), launch_of(hopper, plan, partials, scratch)});
  std::ranges::for_each(hopper.form.after, copy);
  std::ranges::move(partials.finishing_actions(scratch.partials), std::back_inserter(actions));
  return actions;
}

}  // namespace treadle::products
