// The pass from a block map to the steps of each tile.
#pragma once

#include "attention/hopper/params.h"
#include "attention/sparsity.cuh"

namespace treadle::kernels::attention::hopper {

/// Config has the kQueries and kKeys of a step, and kIsForKeys: whether a list belongs to a tile of keys, and names
/// blocks of queries. A warp makes one list.
template <class Config>
struct ListBlocks {
  static constexpr int kThreads = ListProblem::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = ListProblem;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const BlockLists& lists = p.lists;
    const int warp = ptx::block_index() * (kThreads / kWarpThreads) + warp_index();
    if (warp < lists.count()) {
      list(p, warp);
    } else if (lists.turns && warp - lists.count() < lists.batches * lists.heads * query_tiles(p)) {
      number_turns(p, warp - lists.count());
    }
  }

 private:
  static TREADLE_DEVICE int query_tiles(const Params& p) { return ceil_div(p.queries.capacity, Config::kQueries); }

  /// `head` is one of the map's.
  static TREADLE_DEVICE ListedStep step_at(const Params& p, const Visibility& visible, int batch, int head,
                                           int query_tile, int key_tile) {
    ListedStep step = ListedStep::of_block(Config::kIsForKeys ? query_tile : key_tile);
#pragma unroll
    for (int query_half = 0; query_half < Config::kQueries / kSmallestBlock; ++query_half) {
      const int query = query_tile * Config::kQueries + query_half * kSmallestBlock;
      const Range seen = visible.keys_of({query, query + kSmallestBlock});
#pragma unroll
      for (int key_half = 0; key_half < Config::kKeys / kSmallestBlock; ++key_half) {
        const int key = key_tile * Config::kKeys + key_half * kSmallestBlock;
        if (query < visible.queries && key < seen.end && key + kSmallestBlock > seen.begin)
          step.set(query_half, key_half, kind_of_block(p.block_map, batch, head * p.block_map.group, query, key));
      }
    }
    return step;
  }

  /// How many of the lanes before this one have their bit set.
  static TREADLE_DEVICE int rank_in(uint32_t lanes) { return ptx::popc(lanes & ((1U << ptx::lane_index()) - 1)); }

  /// From the top down, as the bands are walked.
  static TREADLE_DEVICE void list(const Params& p, int index) {
    const BlockLists& lists = p.lists;
    const int tile = index % lists.tiles;
    const int head = index / lists.tiles % lists.heads;
    const int batch = index / lists.tiles / lists.heads;
    const Visibility visible = visibility_of(p, batch);
    int* const start = lists.entries + index * lists.pitch;
    int count = 0;
    const int others =
        Config::kIsForKeys ? ceil_div(visible.queries, Config::kQueries) : ceil_div(visible.keys, Config::kKeys);
    for (int top = others - 1; top >= 0; top -= kWarpThreads) {
      const int other = top - ptx::lane_index();
      ListedStep step{};
      if (other >= 0)
        step = step_at(p, visible, batch, head, Config::kIsForKeys ? other : tile, Config::kIsForKeys ? tile : other);
      const uint32_t kept = ptx::ballot(!step.is_empty());
      if (!step.is_empty()) ptx::store_global(start + 1 + count + rank_in(kept), step.bits);
      count += ptx::popc(kept);
    }
    if (ptx::lane_index() == 0) ptx::store_global(start, count);
    if (ptx::lane_index() < BlockLists::kOverrun) ptx::store_global(start + 1 + count + ptx::lane_index(), 0);
  }

  /// For one block of queries.
  static TREADLE_DEVICE void number_turns(const Params& p, int index) {
    const BlockLists& lists = p.lists;
    const int query_tile = index % query_tiles(p);
    const int sequence = index / query_tiles(p);
    const int batch = sequence / lists.heads;
    const Visibility visible = visibility_of(p, batch);
    const auto store_turn = [&](int key_tile, Turn turn) {
      ptx::store_global(lists.turns + (sequence * lists.tiles + key_tile) * lists.pitch + query_tile, turn.packed());
    };
    int count = 0, lowest = 0, last = -1;
    for (int first = 0; first * Config::kKeys < visible.keys; first += kWarpThreads) {
      const int key_tile = first + ptx::lane_index();
      const bool is_kept = !step_at(p, visible, batch, sequence % lists.heads, query_tile, key_tile).is_empty();
      const uint32_t kept = ptx::ballot(is_kept);
      if (is_kept) store_turn(key_tile, {count + rank_in(kept), false});
      if (count == 0) lowest = first + ptx::popc(~kept & (kept - 1));
      count += ptx::popc(kept);
      if (kept != 0) last = first + 31 - ptx::clz(kept);
    }
    if (ptx::lane_index() == last % kWarpThreads) store_turn(last, {count - 1, true});
    const Meeting meeting{count, count > 0 && last - lowest >= count};
    if (ptx::lane_index() == 0)
      ptx::store_global(lists.meetings_of(batch, sequence % lists.heads, query_tile), meeting.packed());
  }
};

}  // namespace treadle::kernels::attention::hopper
