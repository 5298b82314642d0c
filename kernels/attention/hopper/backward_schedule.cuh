// The work of the backward kernel: a block of keys meets every block of queries that sees it, in some heads.
#pragma once

#include "attention/hopper/items.cuh"

namespace treadle::kernels::attention::hopper {

struct KeyTile {
  int batch;  ///< -1 ends the work.
  int head, first_key;
  int queries, keys;  ///< The lengths of the sequence.
  int top_block;      ///< The last block of queries, where the walk starts.
  int steps;
  int first_block;  ///< Of the sequence, in the workspace.
};

template <int kQueries>
TREADLE_DEVICE int first_block_of(const BackwardLaunch& p, int batch) {
  return p.first_blocks ? ptx::load_global(p.first_blocks + batch) : batch * ceil_div(p.queries.capacity, kQueries);
}

/// Blocks of keys go out in rising order, which is the order in which they add to dQ when that is fixed. So a block
/// only ever waits for one that is already running.
template <int kQueries, int kKeys = kBackwardKeys>
TREADLE_DEVICE KeyTile next_key_tile(const BackwardLaunch& p, ItemQueue& queue, const ItemOrder& order) {
  const Item item = queue.find(order, p.batches, p.keys, kKeys);
  if (item.batch < 0) return {-1};
  const Visibility visible = visibility_of(p, item.batch);
  const int key = item.rank * kKeys;
  const Range seeing = visible.transposed().keys_of({key, key + kKeys});
  const int top = (seeing.end - 1) / kQueries;
  const int blocks = seeing.size() > 0 ? top + 1 - seeing.begin / kQueries : 0;
  return {item.batch,
          item.head * p.heads_per_item,
          key,
          visible.queries,
          visible.keys,
          top,
          blocks * p.heads_per_item,
          first_block_of<kQueries>(p, item.batch)};
}

/// Queries are walked downwards: under a causal mask every block of keys then starts at the same place, and follows
/// its predecessor through Q, dO and dQ while those are in L2.
class QueryWalk {
 public:
  using Tile = KeyTile;

  /// Fits a scheduled tile to the walk.
  static TREADLE_DEVICE Tile prepare(const BackwardLaunch&, const KeyTile& tile) { return tile; }

  TREADLE_DEVICE explicit QueryWalk(const KeyTile& tile) : block(tile.top_block), head(tile.head), left_(tile.steps) {}

  TREADLE_DEVICE bool is_done() const { return left_ == 0; }
  TREADLE_DEVICE bool is_last() const { return left_ == 1; }
  TREADLE_DEVICE ListedStep step() const { return ListedStep::all_partial(); }
  TREADLE_DEVICE int64_t entry(const BackwardLaunch& p, const KeyTile& tile) const {
    return int64_t(tile.first_block + block) * p.heads + head;
  }

  template <int kQueries, int kKeys = kBackwardKeys>
  TREADLE_DEVICE Turn turn(const BackwardLaunch& p, const KeyTile& tile) const {
    const Range keys = p.band.over(tile.queries, tile.keys).keys_of({block * kQueries, (block + 1) * kQueries});
    return {tile.first_key / kKeys - keys.begin / kKeys, keys.end <= tile.first_key + kKeys};
  }

  TREADLE_DEVICE void advance(const BackwardLaunch& p, const KeyTile& tile) {
    --left_;
    if (++head < tile.head + p.heads_per_item) return;
    head = tile.head;
    --block;
  }

  int block, head;

 protected:
  int left_;
};

/// For sliding windows. A block of keys reaches a block of queries after its predecessor, by as many steps as it takes
/// over that many tokens. So the heads walk all the queries in groups: few enough for Q, dO and dQ to be still in L2,
/// and enough for the turn to have come.
template <int kHeads>
class SweepingQueryWalk : public QueryWalk {
 public:
  using QueryWalk::QueryWalk;

  TREADLE_DEVICE void advance(const BackwardLaunch& p, const KeyTile& tile) {
    --left_;
    const int heads = ++head - tile.head;
    if (heads % kHeads != 0) return;
    const bool ends_sweep = left_ == (tile.top_block - block + 1) * (p.heads_per_item - heads);
    block = ends_sweep ? tile.top_block : block - 1;
    head -= ends_sweep ? 0 : kHeads;
  }
};

}  // namespace treadle::kernels::attention::hopper
