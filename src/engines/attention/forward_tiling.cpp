#include "engines/attention/forward_tiling.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace treadle::attention {

int ForwardTiling::block_bytes() const {
  return keys * (features * (widens_keys ? 1 : query_bytes) + value_features * (widens_values ? 1 : 2));
}

int64_t planned_queries(const AttentionForward& anchor) {
  return anchor.is_deterministic ? device::kMaxLength : anchor.queries.capacity;
}

int64_t keys_seen(const AttentionForward& anchor, int64_t queries) {
  return std::min(anchor.keys.capacity, int64_t{anchor.band.left} + anchor.band.right + queries - 1);
}

bool has_ramp(const AttentionForward& anchor) {
  const auto [narrower, wider] = std::minmax(anchor.band.left, anchor.band.right);
  return narrower < anchor.keys.capacity && wider >= anchor.keys.capacity;
}

int most_queries(const AttentionForward& anchor) {
  return anchor.block_map ? std::gcd(anchor.block_map->query_block, 2 * kWarpgroupRows) : device::kMaxLength;
}

int64_t tile_count(const AttentionForward& anchor, hopper::Packing packing, int rows) {
  return anchor.batches() * (anchor.heads() / packing.heads) * ceil_div(anchor.queries.capacity, rows >> packing.log2);
}

/// The packing that needs the fewest tiles. Block masks and dropout's cells are laid out for one head.
hopper::Packing choose_packing(const AttentionForward& anchor) {
  constexpr int kRows = 2 * kWarpgroupRows;
  const int64_t group =
      anchor.block_mask || anchor.drop_probability ? 1 : std::gcd(anchor.heads_per_group(), anchor.heads_per_map());
  const auto tiles = [&](hopper::Packing packing) {
    return anchor.heads() / packing.heads * ceil_div(planned_queries(anchor), kRows >> packing.log2);
  };
  hopper::Packing best{1, 0};
  for (int heads = 2; heads <= std::min<int64_t>(group, kWarpgroupRows); ++heads) {
    const hopper::Packing tried{heads, static_cast<int>(std::bit_width(static_cast<unsigned>(heads - 1)))};
    if (group % heads == 0 && tiles(tried) <= tiles(best)) best = tried;
  }
  return best;
}

bool takes_short_tiles(const AttentionForward& anchor) {
  const int log2 = choose_packing(anchor).log2;
  return planned_queries(anchor) << log2 <= kWarpgroupRows || 2 * kWarpgroupRows >> log2 > most_queries(anchor);
}

bool can_widen(const AttentionForward& anchor, const TokenTensor& tensor) {
  const bool stays_fp8 = &tensor == &anchor.k && is_fp8(anchor.q.view.dtype);
  return is_fp8(tensor.view.dtype) && !stays_fp8 && is_readable(tensor);
}

int piece_rows(const TokenTensor& tensor, int keys) {
  return tensor.page_table ? 1 << std::countr_zero(static_cast<uint64_t>(tensor.view.dims[kTokenAxis] | keys)) : keys;
}

int table_entries(const AttentionForward& anchor) {
  int64_t fewest = anchor.k.page_table || anchor.v.page_table ? std::numeric_limits<int>::max() : 0;
  for (const auto& table : {anchor.k.page_table, anchor.v.page_table}) {
    if (table) fewest = std::min(fewest, table->offsets ? 0 : span_of(table->view.dims, table->view.strides));
  }
  return static_cast<int>(fewest);
}

}  // namespace treadle::attention
