// The walks that follow the lists of list_blocks.cuh. Each asks for an entry one step before it needs it.
#pragma once

#include "attention/hopper/backward_schedule.cuh"
#include "attention/hopper/forward_schedule.cuh"

namespace treadle::kernels::attention::hopper {

/// The forward kernel's walk. The tile's `top_key` is where its first step lies in the lists, and `slot` is that step.
template <int kKeys>
class ListedKeyWalk {
 public:
  static TREADLE_DEVICE void prepare(const ForwardLaunch& p, QueryTile& tile) {
    const int start = p.lists.start_of(tile.batch, tile.head / p.block_map.group, tile.first_query);
    tile.blocks = ptx::load_global(p.lists.entries + start);
    tile.slot = ptx::load_global(p.lists.entries + start + 1);
    tile.top_key = start + 1;
    if (tile.blocks == 0) tile.see_nothing();
  }

  TREADLE_DEVICE explicit ListedKeyWalk(const QueryTile& tile) : position_(tile.top_key), next_(tile.slot) {}

  TREADLE_DEVICE int next(const ForwardLaunch& p, const QueryTile&) {
    step_ = {uniform(next_)};
    next_ = ptx::load_global(p.lists.entries + ++position_);
    return step_.block() * kKeys;
  }

  TREADLE_DEVICE bool is_partial() const { return step_.has_partial(); }

 private:
  int position_, next_;
  ListedStep step_{};
};

struct ListedKeyTile : KeyTile {
  int list;  ///< Where it starts.
  ListedStep first_steps[2];
  int draws_tickets;
};

/// The backward kernel's walk.
class ListedQueryWalk : public QueryWalk {
 public:
  using Tile = ListedKeyTile;

  static TREADLE_DEVICE Tile prepare(const BackwardLaunch& p, const KeyTile& scheduled) {
    Tile tile{scheduled};
    if (tile.batch < 0) return tile;
    tile.list = p.lists.start_of(tile.batch, tile.head / p.block_map.group, tile.first_key);
    const auto entry = [&](int index) { return ptx::load_global(p.lists.entries + tile.list + index); };
    tile.steps = entry(0) * p.heads_per_item;
    tile.first_steps[0] = {entry(1)};
    tile.first_steps[1] = {entry(2)};
    tile.top_block = tile.first_steps[0].block();
    return tile;
  }

  TREADLE_DEVICE explicit ListedQueryWalk(const Tile& tile)
      : QueryWalk(tile), position_(tile.list + 2), step_(tile.first_steps[0]), next_(tile.first_steps[1].bits) {}

  TREADLE_DEVICE ListedStep step() const { return step_; }

  template <int kQueries, int kKeys = kBackwardKeys>
  TREADLE_DEVICE Turn turn(const BackwardLaunch& p, const Tile& tile) const {
    return Turn::unpacked(uniform(ptx::load_global(p.lists.turns + tile.list + block)));
  }

  TREADLE_DEVICE void advance(const BackwardLaunch& p, const Tile& tile) {
    QueryWalk::advance(p, tile);
    if (head != tile.head) return;
    step_ = {uniform(next_)};
    next_ = ptx::load_global(p.lists.entries + ++position_);
    block = step_.block();
  }

 private:
  int position_;
  ListedStep step_;
  int next_;
};

}  // namespace treadle::kernels::attention::hopper
