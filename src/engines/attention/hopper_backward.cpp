// The tiles of Hopper's backward attention kernel.
#include <algorithm>

#include "engines/attention/plan.h"

namespace treadle {
namespace attention {
namespace {

using hopper::kBackwardConsumers;

bool has_small_heads(const AttentionBackward& anchor) {
  return std::max(anchor.q.features(), anchor.v.features()) <= 64;
}

/// Large heads take two passes, as the registers do not hold dK and dV together.
BackwardTiling tiling_of(const AttentionBackward& anchor, const BackwardVariant& variant) {
  const int64_t features = anchor.q.features();
  const int64_t largest = std::max(features, anchor.v.features());
  const BackwardPass values{.for_keys = false, .stages_query_sums = false};
  if (variant.has_short_steps)
    return {64, 64, 64, {{.key_stages = 2, .value_stages = 2, .query_stages = 4, .gradient_stages = 4}}};
  if (largest <= 64) return {128, 64, 64, {{.key_stages = 2, .value_stages = 2}}};
  if (largest <= 128) return {64, 128, 128, {{.key_stages = 2}}};
  if (features <= 192 && anchor.v.features() <= 128) {
    const bool is_plain = !anchor.score && !anchor.score_gradient && !anchor.weight && !anchor.drop_probability &&
                          !anchor.d_score && anchor.has_softmax && !anchor.rounding;
    if (is_plain) return {64, 192, 128, {{.gradient_stages = 1}}};
    return {64, 192, 128, {{.for_values = false, .gradient_stages = 1}, values}};
  }
  return {64,
          256,
          256,
          {{.for_values = false, .query_stages = 1, .gradient_stages = 1, .stages_query_sums = false}, values}};
}

std::vector<BackwardVariant> variants_of(const AttentionBackward& anchor) {
  const bool needs_registers = anchor.score || anchor.score_gradient || anchor.weight || anchor.is_sparse() ||
                               !anchor.has_softmax || anchor.rounding;
  std::vector<BackwardVariant> variants{{.is_lean = true}};
  if (!needs_registers) variants.insert(variants.begin(), BackwardVariant{});
  if (has_small_heads(anchor)) {
    if (!anchor.has_softmax) variants.clear();  // A long step has no registers for SiLU's slopes.
    variants.insert(needs_registers ? variants.begin() : variants.end(), {.is_lean = true, .has_short_steps = true});
  }
  if (anchor.block_map || !tiling_of(anchor, {}).passes.front().stages_query_sums) return variants;
  for (BackwardVariant variant : std::vector(variants)) {
    variant.finishes_queries = true;
    if (variant.is_lean) variants.push_back(variant);
  }
  return variants;
}

/// As Backward and BackwardStorage lay it out.
BlockSize block_size(const BackwardTiling& tiling, const BackwardPass& pass) {
  const int rows = pass.key_stages * tiling.keys + pass.query_stages * tiling.queries;
  const int value_rows = (pass.for_keys ? pass.value_stages * tiling.keys : 0) + pass.gradient_stages * tiling.queries;
  const int elements = rows * tiling.features + value_rows * tiling.value_features + 2 * tiling.keys * tiling.queries;
  const int floats = (2 * pass.query_stages + (pass.stages_query_sums ? tiling.features : 0)) * tiling.queries;
  return {(1 + kBackwardConsumers) * kWarpgroupThreads, 2 * elements + 4 * floats + hopper::kSmallSharedBytes};
}

BlockSize finish_block_size(const BackwardTiling&) {
  return {hopper::kPassThreads, kBackwardConsumers * kStagingBytes};
}

void bind_maps(Binder& binder, hopper::BackwardLaunch& params, const AttentionBackward& anchor,
               const BackwardTiling& tiling) {
  const int key_columns = tiling.queries > kWarpgroupRows ? tiling.features : tiling.features / kBackwardConsumers;
  fill_map(binder, params.q_map, params.q, anchor.q, {tiling.features, tiling.queries});
  fill_map(binder, params.d_o_map, params.d_o, anchor.d_o, {tiling.value_features, tiling.queries});
  fill_map(binder, params.k_map, params.k, anchor.k, {key_columns, tiling.keys});
  fill_map(binder, params.v_map, params.v, anchor.v, {tiling.value_features, tiling.keys});
}

std::optional<BackwardTiling> choose_tiling(const AttentionBackward& anchor, const BackwardVariant& variant,
                                            const Target&) {
  return tiling_of(anchor, variant);
}

constexpr BackwardFamily kFamily{.name = "hopper",
                                 .is_persistent = true,
                                 .cost_of_order = 1.06,
                                 .variants = variants_of,
                                 .choose_tiling = choose_tiling,
                                 .block_size = block_size,
                                 .bind_loads = bind_maps,
                                 .finish_header = "hopper/backward_passes.cuh",
                                 .finish_block_size = finish_block_size};

Offer offer(const Step& step, const Target& target) { return offer_backward(kFamily, step, target); }

}  // namespace
}  // namespace attention

extern const Engine kHopperAttentionBackward{"hopper_attention_backward", Engine::Family::kHopper, attention::offer};

}  // namespace treadle
