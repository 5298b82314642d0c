// The tiles of Hopper's backward attention kernel.
#include <algorithm>

#include "engines/attention/plan.h"

namespace treadle {
namespace attention {
namespace {

using hopper::kBackwardConsumers;

constexpr int kWarpRows = 16;

bool has_small_heads(const AttentionBackward& anchor) {
  return std::max(anchor.q.features(), anchor.v.features()) <= 64;
}

/// Large heads take two passes, as the registers do not hold dK and dV together.
BackwardTiling tiles_of(const AttentionBackward& anchor, const BackwardVariant& variant) {
  const int64_t features = anchor.q.features();
  const BackwardPass values{.for_keys = false};
  BackwardPass pass{.key_stages = 2, .has_senders = true};
  if (has_small_heads(anchor)) {
    pass.value_stages = 2;
    pass.query_stages = pass.gradient_stages = variant.has_short_steps ? 4 : 2;
    if (variant.has_short_steps) return {64, 64, 64, {pass}};
    return {128, 64, 64, {pass}};
  }
  if (std::max(features, anchor.v.features()) <= 128) return {64, 128, 128, {pass}};
  if (features <= 192 && anchor.v.features() <= 128) {
    const bool is_plain = !anchor.score && !anchor.score_gradient && !anchor.weight && !anchor.drop_probability &&
                          !anchor.d_score && anchor.has_softmax && !anchor.rounding;
    pass = {.for_values = is_plain, .gradient_stages = 1, .has_senders = true};
    return {64, 192, 128, is_plain ? std::vector{pass} : std::vector{pass, values}};
  }
  const int largest = std::max(features, anchor.v.features()) <= 192 ? 192 : 256;
  pass = {.for_values = false, .query_stages = 1, .gradient_stages = 1, .has_senders = largest == 192};
  return {64, largest, largest, {pass, values}};
}

std::optional<BackwardTiling> choose_tiling(const AttentionBackward& anchor, const BackwardVariant& variant,
                                            const Target&) {
  BackwardTiling tiling = tiles_of(anchor, variant);
  tiling.copies_keys = tiling.queries == tiling.features + tiling.value_features;
  tiling.fetches_bias = tiling.queries == kWarpgroupRows;
  return tiling;
}

std::vector<BackwardVariant> variants_of(const AttentionBackward& anchor) {
  const BackwardVariant usual, short_steps{.has_short_steps = true};
  if (!has_small_heads(anchor)) return {usual};
  if (!anchor.has_softmax) return {short_steps};  // Long steps have no room for both SiLU and its slope.
  const bool needs_registers =
      anchor.score || anchor.score_gradient || anchor.weight || anchor.mask || anchor.key_intervals || anchor.rounding;
  const bool has_short_blocks = anchor.block_map && anchor.block_map->query_block % (2 * kWarpgroupRows) != 0;
  return needs_registers || has_short_blocks ? std::vector{short_steps, usual} : std::vector{usual, short_steps};
}

/// As Backward and BackwardStorage lay it out.
BlockSize block_size(const BackwardTiling& tiling, const BackwardPass& pass) {
  const int rows = pass.key_stages * tiling.keys + pass.query_stages * tiling.queries;
  const int value_rows = (pass.for_keys ? pass.value_stages * tiling.keys : 0) + pass.gradient_stages * tiling.queries;
  const int elements = rows * tiling.features + value_rows * tiling.value_features + 2 * tiling.keys * tiling.queries;
  const int floats = (2 * pass.query_stages + (pass.has_senders ? tiling.features : 0)) * tiling.queries;
  return {(1 + kBackwardConsumers) * kWarpgroupThreads, 2 * elements + 4 * floats + hopper::kBackwardSmallBytes};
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
  if (tiling.finishes_queries) fill_map(binder, params.d_q_map, params.d_q, anchor.d_q, {key_columns, kWarpRows});
  if (tiling.copies_keys) {
    fill_map(binder, params.d_k_map, params.d_k, anchor.d_k, {tiling.features, kWarpRows});
    fill_map(binder, params.d_v_map, params.d_v, anchor.d_v, {tiling.value_features, kWarpRows});
  }
  fill_map(binder, params.v_map, params.v, anchor.v, {tiling.value_features, tiling.keys});
}

constexpr BackwardFamily kFamily{.name = "hopper",
                                 .is_persistent = true,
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
