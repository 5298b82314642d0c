// The tiles of the mma.sync kernels in kernels/attention/portable.
#include <algorithm>

#include "engines/attention/plan.h"
#include "engines/portable.h"

namespace treadle {
namespace attention {
namespace {

constexpr int kElementBytes = 2;

/// How many of a thread's 255 registers may hold accumulators. Functions and masks need more of the rest.
int accumulator_registers(const Attention& anchor, bool has_other_work = false) {
  const bool is_plain =
      !anchor.score && !anchor.weight && !anchor.drop_probability && !anchor.is_sparse() && anchor.has_softmax;
  return is_plain && !has_other_work ? 192 : 160;
}

int head_class(const TokenTensor& tensor) {
  return static_cast<int>(round_up(tensor.features(), tensor.features() > 64 && tensor.features() <= 96 ? 32 : 64));
}

/// The kernels copy Q, K and V in vectors, with no tensor map.
template <class Params, class Anchor, class Tiling>
void bind_copies(Binder& binder, Params& params, const Anchor& anchor, const Tiling&) {
  binder.fill(params.q, anchor.q, kVectorBytes);
  binder.fill(params.k, anchor.k, anchor.heads(), kVectorBytes);
  binder.fill(params.v, anchor.v, anchor.heads(), kVectorBytes);
}

std::vector<ForwardVariant> forward_variants(const AttentionForward& anchor, const Target&) {
  return {{.rows = (takes_short_tiles(anchor) ? 1 : 2) * kWarpgroupRows}};
}

BlockSize forward_block_size(const ForwardTiling& tile) {
  const int key_columns = tile.features + tile.value_features + (tile.has_bias ? tile.rows : 0);
  return {kWarpgroupThreads, kElementBytes * (tile.rows * tile.features + tile.keys * key_columns)};
}

/// With 128 rows, each fragment of K and V serves two products. The blocks of keys are then as wide as leaves room for
/// a second block on the SM.
ForwardTiling forward_tiling(const AttentionForward& anchor, const ForwardVariant& variant, const Target& target) {
  ForwardTiling tile{.features = head_class(anchor.k), .value_features = head_class(anchor.v), .blocks_per_sm = 2};
  const int fewest_keys = anchor.block_map ? device::kSmallestBlock : 32;
  const int most_keys = anchor.block_map && anchor.block_map->key_block % 128 != 0 ? 64 : 128;
  const auto has_registers = [&] {
    return tile.rows / kWarpgroupRows * (tile.value_features + tile.keys) / 2 <= accumulator_registers(anchor);
  };
  const auto shares_sm = [&] { return forward_block_size(tile).shared_bytes <= shared_bytes_for_each(2, target); };

  tile.rows = variant.rows;
  tile.keys = fewest_keys;
  const bool fills_gpu = anchor.batches() * anchor.heads() * planned_queries(anchor) >= tile.rows * target.sm_count;
  if (!fills_gpu || !has_registers() || !shares_sm()) tile.rows = kWarpgroupRows;
  tile.keys = most_keys;
  while (tile.keys > fewest_keys && !(has_registers() && shares_sm())) tile.keys /= 2;
  if (!shares_sm()) tile.blocks_per_sm = 1;
  tile.has_bias = anchor.score && bias_of(*anchor.score) != nullptr;
  tile.has_bias &= forward_block_size(tile).shared_bytes <= shared_bytes_for_each(tile.blocks_per_sm, target);
  return tile;
}

/// A warp for each 16 keys.
int backward_threads(const BackwardTiling& tile) { return 2 * tile.keys; }

BlockSize backward_block_size(const BackwardTiling& tile, const BackwardPass& pass) {
  const int queries = pass.query_stages * tile.queries;
  const int elements = (tile.keys + queries) * (tile.features + tile.value_features) + tile.keys * tile.queries;
  return {backward_threads(tile), kElementBytes * elements + 2 * queries * int{sizeof(float)}};
}

/// More keys mean fewer additions to dQ, and more queries fewer barriers.
std::optional<BackwardTiling> backward_tiling(const AttentionBackward& anchor, const BackwardVariant&,
                                              const Target& target) {
  const auto largest = static_cast<int>(round_up(std::max(anchor.q.features(), anchor.v.features()), 64));
  const bool is_192_by_128 = largest == 192 && anchor.v.features() <= 128;
  const int features = largest <= 128 || is_192_by_128 ? largest : kLargestHead;
  BackwardTiling tile{.features = features, .value_features = is_192_by_128 ? 128 : features};
  // For sm_100 ptxas needs more registers beside the accumulators, and would spill.
  const int registers = accumulator_registers(anchor, anchor.score_gradient || anchor.d_score || target.arch == 100);
  const int fewest_queries = anchor.block_map ? device::kSmallestBlock : 32;
  const bool has_two_passes = features > 128 && (features + tile.value_features) / 2 + fewest_queries > registers;
  const int held = (features + (has_two_passes ? 0 : tile.value_features)) / 2;
  for (tile.keys = 128; tile.keys >= 64; tile.keys /= 2) {
    for (tile.queries = 128; tile.queries >= (anchor.block_map ? fewest_queries : tile.keys / 4); tile.queries /= 2) {
      if (held + tile.queries > registers && tile.queries > fewest_queries) continue;
      for (const int stages : {2, 1}) {
        tile.passes = {{.for_values = !has_two_passes, .query_stages = stages}};
        if (has_two_passes) tile.passes.push_back({.for_keys = false, .query_stages = stages});
        if (backward_block_size(tile, tile.passes.front()).shared_bytes <= target.shared_bytes_per_block) return tile;
      }
    }
  }
  return std::nullopt;
}

constexpr ForwardFamily kForward{.name = "portable",
                                 .multiplies_fp8 = false,
                                 .is_persistent = false,
                                 .variants = forward_variants,
                                 .choose_tiling = forward_tiling,
                                 .for_splitting = [](ForwardTiling tile) { return tile; },
                                 .block_size = forward_block_size,
                                 .bind_loads = bind_copies};

constexpr BackwardFamily kBackward{
    .name = "portable",
    .is_persistent = false,
    .variants = [](const AttentionBackward&) { return std::vector<BackwardVariant>(1); },
    .choose_tiling = backward_tiling,
    .block_size = backward_block_size,
    .bind_loads = bind_copies,
    .finish_header = "portable/query_sums.cuh",
    .finish_block_size = [](const BackwardTiling& tile) { return BlockSize{backward_threads(tile), 0}; }};

Offer offer_portable_forward(const Step& step, const Target& target) {
  return takes_portable_kernels(target) ? offer_forward(kForward, step, target) : Offer{};
}

Offer offer_portable_backward(const Step& step, const Target& target) {
  return takes_portable_kernels(target) ? offer_backward(kBackward, step, target) : Offer{};
}

}  // namespace
}  // namespace attention

extern const Engine kPortableAttention{"portable_attention", Engine::Family::kTuned, attention::offer_portable_forward};
extern const Engine kPortableAttentionBackward{"portable_attention_backward", Engine::Family::kTuned,
                                               attention::offer_portable_backward};

}  // namespace treadle
