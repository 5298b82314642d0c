// The tiles that each block of the forward kernel computes, and the blocks of keys that a tile visits.
#pragma once

#include "attention/hopper/items.cuh"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::hopper {

/// Some packed queries, and the keys that they are to meet.
struct alignas(16) QueryTile {
  static constexpr int kWhole = -1;

  int batch, head, first_query;
  int blocks;          ///< 0 ends the work. A tile that sees nothing still has one block, all of it masked.
  Visibility visible;  ///< Its queries end with the tile's.
  int top_key;         ///< The first key of the highest block, where the walk starts.
  int slot;            ///< Where a part of a split tile goes.

  TREADLE_DEVICE Row row(const Packing& packing, int index) const {
    return {batch, head + packing.head_of(index), first_query + packing.query_of(index)};
  }

  TREADLE_DEVICE void see_nothing() {
    blocks = 1;
    visible.keys = 0;
  }
};

/// A tile with all the blocks of keys that the band leaves to `queries`.
template <int kKeys>
TREADLE_DEVICE QueryTile tile_for(const ForwardLaunch& p, int batch, Visibility visible, Range queries) {
  visible.queries = min(visible.queries, queries.end);
  const Range keys = visible.keys_of(queries);
  const int first = keys.size() > 0 ? keys.begin & -p.key_alignment : 0;
  const int blocks = keys.size() > 0 ? ceil_div(keys.end - first, kKeys) : 1;
  return {batch, 0, queries.begin, blocks, visible, first + (blocks - 1) * kKeys, QueryTile::kWhole};
}

/// Each tile goes to one block.
template <class Config>
class WholeTiles {
 public:
  static constexpr bool kSplits = false;

  TREADLE_DEVICE explicit WholeTiles(const ForwardLaunch&) {}

  TREADLE_DEVICE void claim(const ForwardLaunch& p) { queue_.claim(p.order); }

  TREADLE_DEVICE QueryTile next(const ForwardLaunch& p) {
    const Item item = queue_.find(p.order, p.batches, p.queries, size(p));
    if (item.batch < 0) return {};
    const int head = item.head * p.packing.heads;
    const Visibility visible = visibility_of(p, item.batch);
    const Range queries = queries_at(p, visible, surveyed_rank(p, item, head), item.blocks);
    QueryTile tile = tile_for<Config::kKeys>(p, item.batch, visible, queries);
    tile.head = head;
    return tile;
  }

  static TREADLE_DEVICE int count(const ForwardLaunch& p, int queries) { return ceil_div(queries, size(p)); }

  static TREADLE_DEVICE Range queries_at(const ForwardLaunch& p, const Visibility& visible, int rank, int tiles) {
    const bool later_cost_more = p.band.right <= p.band.left;
    // The tile that is not full goes where it is cheapest.
    const int spare = later_cost_more ? (tiles * size(p) - visible.queries) & -p.query_alignment : 0;
    const int first = (later_cost_more ? tiles - 1 - rank : rank) * size(p) - spare;
    return {max(first, 0), first + size(p)};
  }

 private:
  static TREADLE_DEVICE int size(const ForwardLaunch& p) { return Config::kRows >> p.packing.log2; }

  /// Before the tail, neighbours stay together, as they share keys.
  static TREADLE_DEVICE int surveyed_rank(const ForwardLaunch& p, const Item& item, int head) {
    const int place = item.rank - max(item.blocks - Survey::kSortedTiles, 0);
    if (!p.survey.ranks || !item.is_in_tail || place < 0) return item.rank;
    const int sequence = min(item.batch, p.lists.batches - 1) * p.lists.heads + head / p.block_map.group;
    return ptx::load_global(p.survey.ranks + sequence * Survey::kSortedTiles + place);
  }

  ItemQueue queue_;
};

/// For few queries. The blocks of keys of all tiles are laid end to end and cut into equal shares, so that a long
/// sequence among short ones costs only its bytes. A tile visits the keys that any query of its sequence sees.
template <class Config>
class SplitTiles {
 public:
  static constexpr bool kSplits = true;

  TREADLE_DEVICE explicit SplitTiles(const ForwardLaunch& p) {
    int total = 0;
    for (int batch = ptx::lane_index(); batch < p.batches; batch += kWarpThreads) total += size_of(p, batch);
    share_ = max(ceil_div(ptx::redux_add(total), ptx::block_count() / p.split.lanes), 1);
    position_ = ptx::block_index() / p.split.lanes * share_;
    end_ = position_ + share_;
    record(p, {});
  }

  TREADLE_DEVICE void claim(const ForwardLaunch&) {}

  TREADLE_DEVICE QueryTile next(const ForwardLaunch& p) {
    if (position_ == end_) return {};
    const auto place = cursor_.seek(position_, p.batches, [&](int batch) { return size_of(p, batch); });
    if (place.batch < 0) return {};
    QueryTile tile = tile_for<Config::kKeys>(p, place.batch, visibility_of(p, place.batch), {0, kMaxLength});
    const int index = place.offset / tile.blocks * p.split.lanes + ptx::block_index() % p.split.lanes;
    tile.head = index % p.order.heads * p.packing.heads;
    tile.first_query = index / p.order.heads * (Config::kRows >> p.packing.log2);
    const int done = place.offset % tile.blocks;
    const int taken = min(tile.blocks - done, end_ - position_);
    if (done > 0) {
      tile.slot = 2 * ptx::block_index();
    } else if (taken < tile.blocks) {
      tile.slot = 2 * ptx::block_index() + 1;
      record(p, {tile.batch, tile.head, tile.first_query, tile.visible.queries,
                 1 + ceil_div(tile.blocks - taken, share_)});
    }
    tile.top_key -= done * Config::kKeys;
    tile.blocks = taken;
    position_ += taken;
    return tile;
  }

 private:
  static TREADLE_DEVICE int size_of(const ForwardLaunch& p, int batch) {
    const QueryTile tile = tile_for<Config::kKeys>(p, batch, visibility_of(p, batch), {0, kMaxLength});
    return ceil_div(tile.visible.queries, Config::kRows >> p.packing.log2) * (p.order.heads / p.split.lanes) *
           tile.blocks;
  }

  static TREADLE_DEVICE void record(const ForwardLaunch& p, SplitTile tile) {
    if (ptx::lane_index() == 0)
      store_vector(p.split.tiles + ptx::block_index(), 0, bit_cast<Vec<int, sizeof(tile) / sizeof(int)>>(tile));
  }

  BatchCursor cursor_;
  int share_, position_, end_;
};

// A walk goes down through a tile's blocks of keys. `prepare` fits a scheduled tile to it, and `next` gives the first
// key of each block in turn. Whole warps call both. `is_partial` is about the latest block.

template <int kKeys>
class BandWalk {
 public:
  static TREADLE_DEVICE void prepare(const ForwardLaunch&, QueryTile&) {}

  TREADLE_DEVICE explicit BandWalk(const QueryTile& tile) : key_(tile.top_key + kKeys) {}

  TREADLE_DEVICE int next(const ForwardLaunch&, const QueryTile&) { return key_ -= kKeys; }

  TREADLE_DEVICE bool is_partial() const { return true; }

 private:
  int key_;
};

/// Passes over the blocks that the block mask drops. Each lane looks at one block.
template <int kKeys>
class BlockMaskWalk {
  static_assert(kMaskBlock % kKeys == 0);

 public:
  static TREADLE_DEVICE void prepare(const ForwardLaunch& p, QueryTile& tile) {
    int kept = 0;
    for (int block = ptx::lane_index(); block < tile.blocks; block += kWarpThreads)
      kept += keeps(p, tile, tile.top_key - block * kKeys);
    tile.blocks = ptx::redux_add(kept);
    if (tile.blocks == 0) tile.see_nothing();
  }

  TREADLE_DEVICE explicit BlockMaskWalk(const QueryTile& tile) : top_(tile.top_key + kWarpThreads * kKeys) {}

  TREADLE_DEVICE int next(const ForwardLaunch& p, const QueryTile& tile) {
    if (tile.visible.keys == 0) return 0;
    while (pending_ == 0) {
      top_ -= kWarpThreads * kKeys;
      pending_ = ptx::ballot(keeps(p, tile, top_ - ptx::lane_index() * kKeys));
    }
    const int lane = ptx::popc(~pending_ & (pending_ - 1));
    pending_ &= pending_ - 1;
    return top_ - lane * kKeys;
  }

  TREADLE_DEVICE bool is_partial() const { return true; }

 private:
  static TREADLE_DEVICE bool keeps(const ForwardLaunch& p, const QueryTile& tile, int key) {
    return key >= 0 && key < tile.visible.keys && keeps_block(p, tile.batch, tile.head, tile.first_query, key);
  }

  int top_;
  uint32_t pending_ = 0;
};

}  // namespace treadle::kernels::attention::hopper
