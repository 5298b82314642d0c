// What the forward kernel gains from a look at its lists beforehand: an order for its last tiles, and masks as bits.
#pragma once

#include "attention/hopper/forward_schedule.cuh"
#include "attention/hopper/partial_blocks.cuh"

namespace treadle::kernels::attention::hopper {

/// Config has the kRows and kKeys of the forward kernel, and the Mask and kHasIntervals that it is to be spared.
template <class Config>
struct SurveyLists {
  static constexpr int kThreads = Survey::kThreads;
  static constexpr int kBlocksPerSm = 2;
  using Params = WithFunctions<ForwardLaunch, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int block = ptx::block_index(), sequences = p.lists.batches * p.lists.heads;
    if (p.order.counter && block == 0 && ptx::thread_index() == 0)
      ptx::store_global(p.order.counter, p.survey.first_claim);
    if (block < sequences) {
      sort_last_tiles(p, block);
    } else if constexpr (kHasPartialBlocks<Config>) {
      evaluate_masks(params, (block - sequences) * (kThreads / kWarpgroupThreads) + warpgroup_index());
    }
  }

 private:
  /// A thread for each tile counts those that are longer.
  static TREADLE_DEVICE void sort_last_tiles(const ForwardLaunch& p, int sequence) {
    const auto lengths = SharedAllocator().take<SharedArray<int, kThreads>>();
    const int batch = sequence / p.lists.heads, own = ptx::thread_index();
    const Visibility visible = visibility_of(p, batch);
    const int tiles = WholeTiles<Config>::count(p, visible.queries), sorted = min(tiles, Survey::kSortedTiles);
    const int rank = tiles - sorted + own;
    int length = 0;
    if (own < sorted) {
      const int query = WholeTiles<Config>::queries_at(p, visible, rank, tiles).begin;
      length = ptx::load_global(p.lists.entries + p.lists.start_of(batch, sequence % p.lists.heads, query));
    }
    lengths.store(own, length);
    ptx::sync_block();
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < sorted; ++other) place += lengths.load(other) + (other < own) > length;
    if (own < sorted) ptx::store_global(p.survey.ranks + sequence * Survey::kSortedTiles + place, rank);
  }

  /// A warpgroup takes 64 queries, in its share of their list's steps.
  static TREADLE_DEVICE void evaluate_masks(const Params& params, int worker) {
    using Scores = Accumulator<Config::kKeys>;
    const ForwardLaunch& p = params.fixed;
    const int share = worker % Survey::kShares;
    worker /= Survey::kShares;
    const int bands = ceil_div(p.queries.capacity, kFragmentRows);
    const int query = worker % bands * kFragmentRows;
    const int head = worker / bands % p.lists.heads, batch = worker / bands / p.lists.heads;
    const int* list = p.lists.entries + p.lists.start_of(batch, head, query);
    const int count = ptx::load_global(list);
    const Visibility visible = visibility_of(p, batch);
    for (int first = share; first < count; first += kWarpThreads * Survey::kShares) {
      const int index = first + ptx::lane_index() * Survey::kShares;
      const ListedStep step{index < count ? ptx::load_global(list + 1 + index) : 0};
      for (uint32_t lanes = ptx::ballot(step.has_partial()); lanes != 0; lanes &= lanes - 1) {
        const int block = ptx::shuffle(step.block(), ptx::popc(~lanes & (lanes - 1)));
        const PatchPoints<RowsAre::kQueries> points{
            batch,           {0, 0},      {query + Scores::row(0), query + Scores::row(2)}, block * Config::kKeys,
            visible.queries, visible.keys};
        const auto mask = partial_mask<Config, Config::kKeys, 64>(params, points);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (points.rows[half] < visible.queries)
            ptx::store_global(mask_bits_at<Config::kKeys>(p, points, points.rows[half]), mask.bits(half));
        }
      }
    }
  }
};

}  // namespace treadle::kernels::attention::hopper
