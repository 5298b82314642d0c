// Small and thin products in one launch. Their time goes to latency and to memory, so the code is short, a block has
// one tile, and the tile has whatever shape fills the GPU. Warps, and the blocks of a cluster, may share out the depth.
#pragma once

#include "matmul/small/boxes.cuh"
#include "matmul/small/copies.cuh"
#include "matmul/small/narrow_sums.cuh"
#include "matmul/small/results.cuh"
#include "matmul/small/sums.cuh"

namespace treadle::kernels::matmul::small {

/// Config: ElementA and ElementB; kProducts, which share `a`; kWarpRows and kWarpColumns, the most that a warp has of
/// each; kStepDepth; kHasBoxes and kHasCopies, its feeds; kHasRuns; kBlocksPerSm.
template <class Config, class Body>
class Matmul {
 public:
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  struct Params {
    TileParams tiles;
    Factors<Config::kProducts> factors;
    Operands<Body> operands;
    RareParams rare;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    if constexpr (Config::kHasBoxes) {
      if (!Config::kHasCopies || params.tiles.uses_tma) return run_with<BoxFeed<Config>>(params);
    }
    if constexpr (Config::kHasCopies) run_with<CopyFeed<Config>>(params);
  }

 private:
  template <class Feed>
  static TREADLE_DEVICE void run_with(const Params& params) {
    const TileParams& p = params.tiles;
    const Tile tile(p, params.factors.a, params.factors.b[0]);
    Feed feed(p, params.factors, params.rare, tile);
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    const int depth = min(p.part_depth, p.depth - tile.depth);
    const uint32_t last_stage = fill_ring(p, feed, depth);

    const Results<Body> results(p, params.operands, params.rare, tile);
    results.prefetch();
    const Share share(p, params.factors.a, params.factors.b[0], tile);
    using Sums = Conditional<kBits<typename Config::ElementB> == 16, PlainSums<Config, Feed>, NarrowSums<Config, Feed>>;
    Sums sums(p, params.rare, tile, share, feed);
    accumulate(p, feed, last_stage, share, depth, sums);
    ptx::sync_block();  // The sums take the place of the stages.
    const Totals totals(p, tile);
    sums.publish(p, totals.address_for(share));
    totals.add_up();
    if (Config::kHasRuns && p.has_runs)
      results.template write<Config::kHasRuns ? kRunPoints : 1>(totals);
    else
      results.template write<1>(totals);
    totals.wait_for_readers();
  }

  /// All but its last stage, which it returns.
  template <class Feed>
  static TREADLE_DEVICE uint32_t fill_ring(const TileParams& p, Feed& feed, int depth) {
    uint32_t stage = ptx::shared_base();
#pragma unroll 1
    for (int block = 0; block < p.blocks_ahead; ++block, stage += p.stage_bytes)
      feed.fetch(stage, min(p.block_depth, depth - block * p.block_depth), block == 0);
    return stage;
  }

  template <class Feed, class Sums>
  static TREADLE_DEVICE void accumulate(const TileParams& p, Feed& feed, uint32_t last_stage, const Share& share,
                                        int depth, Sums& sums) {
    const int lead = p.blocks_ahead * p.block_depth;
    const uint32_t first_stage = pinned(ptx::shared_base());
    uint32_t free_stage = last_stage;
#pragma unroll 1
    for (int left = depth; left > 0; left -= p.block_depth) {
      const uint32_t stage = free_stage == last_stage ? first_stage : free_stage + p.stage_bytes;
      const int landed = min(p.block_depth, left);
      feed.await(stage, landed);
      ptx::sync_block();
      feed.fetch(free_stage, min(p.block_depth, left - lead), false);
      free_stage = stage;
      if (share.rows <= 0) continue;
#pragma unroll 1
      for (int at = share.slice * Config::kStepDepth; at < landed; at += p.depth_warps * Config::kStepDepth)
        sums.add_step(stage, at);
    }
  }
};

}  // namespace treadle::kernels::matmul::small
