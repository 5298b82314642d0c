// The shape of a forward attention kernel's tiles, and what a problem asks of it.
#pragma once

#include "engines/attention/hopper.h"

namespace treadle::attention {

/// What tells the candidates apart.
struct ForwardVariant {
  int rows = 0;
  bool is_paired = false;  ///< Two blocks of one warpgroup each share an SM.
  bool widens = false;     ///< The kernel converts an fp8 K or V. Otherwise a copy in the workspace does.
};

struct ForwardTiling {
  int rows = 0, keys = 0, features = 0, value_features = 0;
  int query_bytes = 2;  ///< Of an element of Q and K in their product.
  int stages = 2, query_stages = 1;
  int held_features = 0;  ///< Of Q, in registers.
  bool has_bias = false;
  int blocks_per_sm = 1;
  bool widens_keys = false, widens_values = false;
  int wide_stages = 1;
  int storer_bytes = 0;  ///< Of an element of O, if another warp stores it by TMA.

  int consumers() const { return rows / kWarpgroupRows; }
  bool widens() const { return widens_keys || widens_values; }
  /// Of K and V, as they are loaded.
  int block_bytes() const;
};

/// The length that tiles are chosen for. In a deterministic problem it must not follow the longest sequence.
int64_t planned_queries(const AttentionForward& anchor);
/// The most keys that a run of so many queries sees.
int64_t keys_seen(const AttentionForward& anchor, int64_t queries);
/// Whether the band gives each query more keys than the one before, or fewer.
bool has_ramp(const AttentionForward& anchor);
inline bool skips_blocks(const AttentionForward& anchor) { return anchor.block_mask || anchor.block_map; }
/// The most queries that a tile may have, if it is to lie in one block of the map.
int most_queries(const AttentionForward& anchor);
int64_t tile_count(const AttentionForward& anchor, hopper::Packing packing, int rows);
hopper::Packing choose_packing(const AttentionForward& anchor);
/// Whether the queries are too few, or the block map too fine, for more than kWarpgroupRows rows.
bool takes_short_tiles(const AttentionForward& anchor);

/// Whether the kernel could convert this tensor of the anchor's as it loads it.
bool can_widen(const AttentionForward& anchor, const TokenTensor& tensor);
/// The most rows that divide both a block of so many keys and the tensor's pages.
int piece_rows(const TokenTensor& tensor, int keys);
/// How many entries each of the anchor's page tables is known to have.
int table_entries(const AttentionForward& anchor);

}  // namespace treadle::attention
