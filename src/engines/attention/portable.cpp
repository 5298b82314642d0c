#include "engines/attention/portable.h"

#include <algorithm>

namespace treadle {

extern const Engine kHopperAttention, kHopperAttentionBackward;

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

Offer offer_forward(const Step& step, const Target& target) {
  return takes_portable_kernels(target) ? kHopperAttention.offer(step, target) : Offer{};
}

Offer offer_backward(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<AttentionBackward>();
  if (anchor == nullptr || !takes_portable_kernels(target)) return {};
  if (!portable_backward_tile(*anchor, target)) return decline("shared memory holds no whole block of the block map");
  return kHopperAttentionBackward.offer(step, target);
}

}  // namespace

int PortableTile::forward_bytes() const {
  return kElementBytes * (queries * features + keys * (features + value_features + (has_bias ? queries : 0)));
}

int PortableTile::backward_bytes() const {
  const int elements = (keys + query_stages * queries) * (features + value_features) + keys * queries;
  return kElementBytes * elements + query_stages * 2 * queries * int{sizeof(float)};
}

/// With 128 rows, each fragment of K and V serves two products. The blocks of keys are then as wide as leaves room for
/// a second block on the SM.
PortableTile portable_forward_tile(const AttentionForward& anchor, int rows, const Target& target) {
  PortableTile tile{.features = head_class(anchor.k), .value_features = head_class(anchor.v), .blocks_per_sm = 2};
  const int fewest_keys = anchor.block_map ? device::kSmallestBlock : 32;
  const int most_keys = anchor.block_map && anchor.block_map->key_block % 128 != 0 ? 64 : 128;
  const auto has_registers = [&] {
    return tile.queries / kWarpgroupRows * (tile.value_features + tile.keys) / 2 <= accumulator_registers(anchor);
  };
  const auto shares_sm = [&] { return tile.forward_bytes() <= shared_bytes_for_each(2, target); };

  tile.queries = std::min(rows, 2 * kWarpgroupRows);
  tile.keys = fewest_keys;
  const bool fills_gpu = anchor.batches() * anchor.heads() * anchor.queries.capacity >= tile.queries * target.sm_count;
  if (!fills_gpu || !has_registers() || !shares_sm()) tile.queries = kWarpgroupRows;
  tile.keys = most_keys;
  while (tile.keys > fewest_keys && !(has_registers() && shares_sm())) tile.keys /= 2;
  if (!shares_sm()) tile.blocks_per_sm = 1;
  tile.has_bias = anchor.score && bias_of(*anchor.score) != nullptr;
  tile.has_bias &= tile.forward_bytes() <= shared_bytes_for_each(tile.blocks_per_sm, target);
  return tile;
}

/// More keys mean fewer additions to dQ, and more queries fewer barriers.
std::optional<PortableTile> portable_backward_tile(const AttentionBackward& anchor, const Target& target) {
  const auto largest = static_cast<int>(round_up(std::max(anchor.q.features(), anchor.v.features()), 64));
  const bool is_192_by_128 = largest == 192 && anchor.v.features() <= 128;
  const int features = largest <= 128 || is_192_by_128 ? largest : kLargestHead;
  PortableTile tile{.features = features, .value_features = is_192_by_128 ? 128 : features};
  const int registers = accumulator_registers(anchor, anchor.score_gradient || anchor.d_score);
  const int fewest_queries = anchor.block_map ? device::kSmallestBlock : 32;
  tile.has_two_passes = features > 128 && (features + tile.value_features) / 2 + fewest_queries > registers;
  const int held = (features + (tile.has_two_passes ? 0 : tile.value_features)) / 2;
  for (tile.keys = 128; tile.keys >= 64; tile.keys /= 2) {
    for (tile.queries = 128; tile.queries >= (anchor.block_map ? fewest_queries : tile.keys / 4); tile.queries /= 2) {
      if (held + tile.queries > registers && tile.queries > fewest_queries) continue;
      for (tile.query_stages = 2; tile.query_stages > 0; --tile.query_stages) {
        if (tile.backward_bytes() <= target.shared_bytes_per_block) return tile;
      }
    }
  }
  return std::nullopt;
}

void bind_for_copies(Binder& binder, device::Problem& params, const Attention& anchor) {
  binder.fill(params.q, anchor.q, kVectorBytes);
  binder.fill(params.k, anchor.k, anchor.heads(), kVectorBytes);
  binder.fill(params.v, anchor.v, anchor.heads(), kVectorBytes);
}

}  // namespace attention

extern const Engine kPortableAttention{"portable_attention", Engine::Family::kTuned, attention::offer_forward};
extern const Engine kPortableAttentionBackward{"portable_attention_backward", Engine::Family::kTuned,
                                               attention::offer_backward};

}  // namespace treadle
