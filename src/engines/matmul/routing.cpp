// The engine of kernels/matmul/routing.cuh.
#include "graph/anchors/routing.h"

#include <algorithm>

#include "engines/matmul/problem.h"

namespace treadle::products {
namespace {

/// Every block reads the counts of all, so there are few.
int64_t blocks_for(const Routing& routing, const Target& target) {
  constexpr int64_t kBlockSlots = 1024;
  return std::clamp<int64_t>(routing.choices.dims[0] / kBlockSlots, 1, target.sm_count);
}

int64_t shared_bytes(const Routing& routing) {
  return bytes_of(Dtype::kInt32, (kRoutingWarps + 1) * (routing.experts + 1));
}

KernelCall call_of(const Routing& routing, int64_t blocks, bool only_counts) {
  Launch launch{.blocks = blocks,
                .threads = 32 * kRoutingWarps,
                .shared_bytes = static_cast<int>(shared_bytes(routing)),
                .starts_early = true};
  const int64_t slots = routing.choices.dims[0];
  RoutingParams params{.choice_stride = routing.choices.strides[0],
                       .weight_stride = routing.weights.strides[0],
                       .slot_count = static_cast<int>(slots),
                       .warp_slots = static_cast<int>(ceil_div(slots, blocks * launch.threads) * 32),
                       .experts = static_cast<int>(routing.experts),
                       .top = Divisor::of(std::max<int64_t>(routing.top, 1)),
                       .only_counts = only_counts};
  Binder binder(launch.arguments, &params);
  const auto bind = [&](auto*& pointer, const View& view) {
    binder.bind(pointer, view.address(), static_cast<int>(bytes_of(view.dtype)));
  };
  bind(params.choices, routing.choices);
  bind(params.weights, routing.weights);
  bind(params.offsets, routing.offsets);
  bind(params.slots, routing.slots);
  bind(params.tokens, routing.tokens);
  bind(params.rows, routing.rows);
  bind(params.row_weights, routing.row_weights);
  if (blocks > 1) bind(params.block_counts, View{.dtype = Dtype::kInt32});
  launch.arguments.append(params);
  const std::string config =
      StructWriter("Config").type("Choice", routing.choices.dtype).type("Weight", routing.weights.dtype).str();
  return {kernel_source("route_tokens", "matmul/routing.cuh", config, "matmul::Routing<Config>"), std::move(launch)};
}

Offer offer(const Step& step, const Target& target) {
  const auto* routing = step.anchor<Routing>();
  if (routing == nullptr) return {};
  if (shared_bytes(*routing) > target.shared_bytes_per_block) {
    return decline("the counters of {} experts do not fit in shared memory", routing->experts);
  }
  const int64_t blocks = blocks_for(*routing, target);
  return {{{.name = "counting_sort",
            .microseconds = blocks > 1 ? 9.0 : 4.0,
            .scratch_bytes = blocks > 1 ? bytes_of(Dtype::kInt32, blocks * (routing->experts + 1)) : 0,
            .shared_bytes = static_cast<int>(shared_bytes(*routing)),
            .emit = [=] {
              std::vector<Action> actions;
              if (blocks > 1) actions.emplace_back(call_of(*routing, blocks, true));
              actions.emplace_back(call_of(*routing, blocks, false));
              return actions;
            }}}};
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kGenericRouting{"generic_routing", Engine::Family::kGeneric, products::offer};

}  // namespace treadle
