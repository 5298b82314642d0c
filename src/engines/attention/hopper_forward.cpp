// The tiles of Hopper's forward attention kernel.
#include <algorithm>

#include "engines/attention/decode.h"
#include "engines/attention/plan.h"
#include "engines/portable.h"

namespace treadle {
namespace attention {
namespace {

/// The width of the tensor's tile. TMA writes to multiples of 128 bytes, so if it is to fill a tile one
/// row at a time, its panels must be that wide.
int head_class(const TokenTensor& tensor) {
  const int64_t element_bytes = treadle::bytes_of(tensor.view.dtype);
  const int64_t features = tensor.features();
  if (tensor.page_table && tensor.view.dims[kTokenAxis] % 2 != 0)
    return static_cast<int>(round_up(features, 128 / element_bytes));
  if (features > 64 && features <= 96 && element_bytes == 2) return 96;
  return static_cast<int>(round_up(features, 64));
}

/// A tile with few keys is better off with blocks that fit them. The other widths have 16 keys more than a round
/// number, for a window and the tile's own queries, or patches and a class token.
int best_block_width(int64_t keys, int widest) {
  constexpr int kKeysPerOverhead = 64;
  constexpr int kFewKeys = 512;
  const auto cost = [&](int width) { return ceil_div(keys, width) * (width + kKeysPerOverhead); };
  int best = 128;
  for (const int width : {80, 144, 208}) {
    if (keys <= kFewKeys && width <= widest && cost(width) < cost(best)) best = width;
  }
  return best;
}

bool has_functions(const AttentionForward& anchor) { return anchor.score || anchor.weight || anchor.drop_probability; }

bool is_plain(const AttentionForward& anchor) {
  return !has_functions(anchor) && !anchor.block_mask && !anchor.is_sparse();
}

int fragment_registers(const ForwardTiling& tiling) {
  return tiling.value_features / 2 + tiling.keys * 3 / 4 + tiling.held_features * tiling.query_bytes / 8;
}

/// As Forward and ForwardStorage lay it out.
BlockSize block_size(const ForwardTiling& tiling) {
  const int query_bytes = tiling.query_stages * tiling.rows * tiling.features * tiling.query_bytes;
  const int wide_features =
      (tiling.widens_keys ? tiling.features : 0) + (tiling.widens_values ? tiling.value_features : 0);
  const int wide_bytes = tiling.wide_stages * tiling.keys * wide_features * 2;
  const int bias_bytes = tiling.has_bias ? tiling.rows * tiling.keys * 2 : 0;
  constexpr int kTotalBytes = 2 * sizeof(float);
  const int output_bytes = std::max(tiling.consumers() * kStagingBytes,
                                    tiling.rows * (tiling.value_features * tiling.storer_bytes + kTotalBytes));
  return {(1 + tiling.consumers() + (tiling.widens() ? 1 : 0)) * kWarpgroupThreads,
          query_bytes + tiling.stages * tiling.block_bytes() + wide_bytes + output_bytes + bias_bytes +
              hopper::kSmallSharedBytes};
}

/// Where four warpgroups share an SM, each starts with 128 registers. ptxas fits every single instruction into those,
/// however many the warpgroup gains later, and P V is one instruction.
bool leaves_room_for_four_warpgroups(int value_features) { return value_features <= 192; }

bool fits(const ForwardTiling& tiling, const AttentionForward& anchor, const Target& target) {
  const bool has_fewer_registers = tiling.blocks_per_sm > 1 || (tiling.widens() && tiling.consumers() > 1);
  if (has_fewer_registers && !leaves_room_for_four_warpgroups(tiling.value_features)) return false;
  const int registers = tiling.consumers() > 2 ? 128 : has_functions(anchor) ? 176 : 192;
  return fragment_registers(tiling) <= registers - (has_fewer_registers ? 16 : 0) &&
         block_size(tiling).shared_bytes <= shared_bytes_for_each(tiling.blocks_per_sm, target);
}

/// With small heads or fp8, the exponentials take as long as the products, and a third warpgroup keeps both units
/// busier.
bool can_take_three_consumers(const AttentionForward& anchor) {
  const bool is_paged = anchor.k.page_table || anchor.v.page_table;
  const int64_t largest_head = is_fp8(anchor.q.view.dtype) ? 128 : 64;
  return is_plain(anchor) && !is_paged && std::max(anchor.q.features(), anchor.v.features()) <= largest_head;
}

ForwardVariant likeliest_variant(const AttentionForward& anchor, const Target& target) {
  constexpr int kLong = 2048;  // Taller tiles waste too much on shorter sequences.
  // Where a block map leaves a tile one warpgroup, another block's products can run under its exponentials.
  if (takes_short_tiles(anchor)) return {.rows = kWarpgroupRows, .is_paired = anchor.block_map.has_value()};
  if (anchor.is_deterministic) return {.rows = 2 * kWarpgroupRows};
  const hopper::Packing packing = choose_packing(anchor);
  const auto fills_gpu = [&](int consumers) {
    return tile_count(anchor, packing, consumers * kWarpgroupRows) > target.sm_count;
  };
  // A warpgroup is faster with an SM to itself. Where keys far outnumber queries, splitting them fills the GPU.
  if (!fills_gpu(1) && keys_seen(anchor, 1) <= std::max<int64_t>(kLong, 2 * anchor.queries.capacity))
    return {.rows = kWarpgroupRows};
  const int64_t rows = anchor.queries.capacity << packing.log2;
  const bool takes_three =
      can_take_three_consumers(anchor) && fills_gpu(2) && rows >= kLong && keys_seen(anchor, 1) >= kLong;
  return {.rows = (takes_three ? 3 : 2) * kWarpgroupRows};
}

/// A copy is converted once, and the kernel converts for each tile of queries. A paged cache under packed queries is a
/// server's, where most sequences have one query. A deterministic problem cannot choose by its sizes.
bool widening_is_cheaper(const AttentionForward& anchor) {
  constexpr int kFewRows = 8 * kWarpgroupRows;
  return anchor.is_deterministic || anchor.queries.capacity * anchor.heads_per_group() <= kFewRows ||
         (anchor.k.page_table && anchor.q.offsets);
}

std::vector<ForwardVariant> variants_of(const AttentionForward& anchor, const Target& target) {
  const ForwardVariant likeliest = likeliest_variant(anchor, target);
  if ((can_widen(anchor, anchor.k) || can_widen(anchor, anchor.v)) && widening_is_cheaper(anchor)) {
    const int consumers = leaves_room_for_four_warpgroups(head_class(anchor.v)) ? 2 : 1;
    return {{.rows = std::min(likeliest.rows, consumers * kWarpgroupRows), .widens = true}};
  }
  if (takes_short_tiles(anchor) || anchor.is_deterministic) return {likeliest};
  if (likeliest.rows != 2 * kWarpgroupRows) return {likeliest, {.rows = 2 * kWarpgroupRows}};
  if (can_take_three_consumers(anchor)) return {likeliest, {.rows = 3 * kWarpgroupRows}};
  return {likeliest};
}

/// TMA's box must not hold rows of padding, which would lie in other heads. And pages need a warp each for K and V.
bool can_have_storer(const AttentionForward& anchor) {
  const hopper::Packing packing = choose_packing(anchor);
  return (is_16_bit_float(anchor.o.view.dtype) || is_fp8(anchor.o.view.dtype)) && is_readable(anchor.o) &&
         packing.heads == 1 << packing.log2 && !anchor.k.page_table && !anchor.v.page_table;
}

ForwardTiling choose_tiling(const AttentionForward& anchor, const ForwardVariant& variant, const Target& target) {
  constexpr int kMostStages = 4;
  ForwardTiling tiling{.rows = variant.rows,
                       .keys = 64,
                       .features = head_class(anchor.k),
                       .value_features = head_class(anchor.v),
                       .query_bytes = static_cast<int>(treadle::bytes_of(anchor.q.view.dtype)),
                       .widens_keys = can_widen(anchor, anchor.k),
                       .widens_values = can_widen(anchor, anchor.v)};
  const auto improve = [&](auto ForwardTiling::* member, auto value) {
    ForwardTiling tried = tiling;
    tried.*member = value;
    if (fits(tried, anchor, target)) tiling = tried;
  };
  if (variant.is_paired) improve(&ForwardTiling::blocks_per_sm, 2);
  const bool takes_any_width = !skips_blocks(anchor) && !tiling.widens();
  if (takes_any_width) {
    for (const int keys : {80, 96}) improve(&ForwardTiling::keys, keys);
  }
  if (!anchor.block_map || anchor.block_map->key_block % 128 == 0) improve(&ForwardTiling::keys, 128);
  if (tiling.keys == 128 && tiling.consumers() == 2 && takes_any_width && anchor.k.page_table == nullptr &&
      !anchor.is_deterministic) {
    // Under a diagonal, wider blocks waste more.
    const int widest = tiling.value_features <= 64 && !has_ramp(anchor) ? 208 : 144;
    const int queries = tiling.rows >> choose_packing(anchor).log2;
    improve(&ForwardTiling::keys, best_block_width(keys_seen(anchor, queries), widest));
  }
  improve(&ForwardTiling::has_bias, anchor.score && bias_of(*anchor.score) != nullptr);
  improve(&ForwardTiling::held_features, tiling.features);
  // Narrow blocks of large heads are bound by shared memory, which even a part of Q in registers relieves.
  if (tiling.held_features == 0 && tiling.keys == 64 && tiling.consumers() == 2 && is_plain(anchor))
    improve(&ForwardTiling::held_features, 128 / tiling.query_bytes);
  if (tiling.consumers() > 1) improve(&ForwardTiling::wide_stages, 2);
  if (can_have_storer(anchor) && !tiling.widens())
    improve(&ForwardTiling::storer_bytes, static_cast<int>(treadle::bytes_of(anchor.o.view.dtype)));

  if (tiling.held_features < tiling.features) improve(&ForwardTiling::query_stages, 2);
  for (int stages = 3; stages <= kMostStages; ++stages) improve(&ForwardTiling::stages, stages);
  improve(&ForwardTiling::query_stages, 2);
  return tiling;
}

/// Decode is bound by memory, which does best when each SM asks for little at a time.
ForwardTiling for_splitting(ForwardTiling tiling) {
  constexpr int kLargestBlockBytes = 32 * 1024;
  tiling.storer_bytes = 0;
  if (tiling.consumers() > 1) return tiling;
  if (tiling.block_bytes() > kLargestBlockBytes) tiling.keys = 64;
  tiling.stages = std::min(tiling.stages, 3);
  return tiling;
}

void bind_maps(Binder& binder, hopper::ForwardLaunch& params, const AttentionForward& anchor,
               const ForwardTiling& tiling) {
  const int log2 = params.packing.log2;
  fill_map(binder, params.q_map, params.q, anchor.q, {tiling.features, tiling.rows >> log2, 1 << log2});
  fill_map(binder, params.k_map, params.k, anchor.k, {tiling.features, piece_rows(anchor.k, tiling.keys)});
  fill_map(binder, params.v_map, params.v, anchor.v, {tiling.value_features, piece_rows(anchor.v, tiling.keys)});
  if (tiling.storer_bytes > 0)
    fill_map(binder, params.o_map, params.o, anchor.o, {tiling.value_features, kWarpgroupRows >> log2, 1 << log2});
}

constexpr ForwardFamily kFamily{.name = "hopper",
                                .multiplies_fp8 = true,
                                .is_persistent = true,
                                .variants = variants_of,
                                .choose_tiling = choose_tiling,
                                .for_splitting = for_splitting,
                                .block_size = block_size,
                                .bind_loads = bind_maps};

Offer offer(const Step& step, const Target& target) {
  Offer result = offer_forward(kFamily, step, target);
  if (result.candidates.empty()) return result;
  if (auto decoding = decode_candidate(*step.anchor<AttentionForward>(), target)) {
    decoding->microseconds = result.candidates.front().microseconds / (1 + kHandicapOfRank);
    result.candidates.insert(result.candidates.begin(), std::move(*decoding));
  }
  return result;
}

}  // namespace
}  // namespace attention

extern const Engine kHopperAttention{"hopper_attention", Engine::Family::kHopper, attention::offer};

}  // namespace treadle
