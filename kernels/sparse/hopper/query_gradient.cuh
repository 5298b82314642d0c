// dQ alone, where key_gradients.cuh computes the rest. A block takes a HeadTile, and its scores stay in registers.
//
// Config: as KeyRing takes it, with 64 keys; kWeighting, kBlocksPerSm and QueryStore.
#pragma once

#include "sparse/hopper/backward_parts.cuh"

namespace treadle::kernels::attention::listed {

template <class Config>
struct HopperQueryGradient {
  using Params = WithFunctions<KeyMajorLaunch, Config>;
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  static TREADLE_DEVICE void run(const Params& params) {
    const BackwardLaunch& p = params.fixed;
    Storage shared;
    const HeadTile tile = start_head_tile(p, shared);
    if (!tile.exists(p)) return;
    const int blocks = uniform(ceil_div(tile.list(p, p.lists).slots(), Config::kKeys));
    if (warpgroup_index() == 0) {
      if constexpr (kBlocksPerSm == 2) ptx::shrink_registers<56>();
      load_head_tile<Config>(p, shared, tile, blocks);
    } else {
      if constexpr (kBlocksPerSm == 2) ptx::grow_registers<200>();
      consume(p, shared, tile, blocks, evaluate_scalars(params.scalars).score_scale);
    }
  }

 private:
  using T = typename Config::Element;

  struct Storage {
    using Queries = SharedTile<T, kFragmentRows, Config::kFeatures>;
    using Gradients = Staged<SharedTile<T, kFragmentRows, Config::kValueFeatures>, 1>;

    SharedAllocator allocator;
    Queries q = allocator.take<Queries>();
    Gradients d_o = allocator.take<Gradients>();
    KeyRing<Config, 1> ring{allocator};
  };

  static TREADLE_DEVICE void consume(const BackwardLaunch& p, Storage& shared, const HeadTile& tile, int blocks,
                                     float scale) {
    float stats[2], deltas[2];
    load_row_terms(stats, p.row_terms, tile);
    load_row_terms(deltas, p.deltas, tile);
    Accumulator<Config::kFeatures> sums{};
    for (int block = 0; block < blocks; ++block) {
      const int stage = shared.ring.wait();
      BlockScores scores{}, gradients{};
      wgmma::multiply(scores, shared.q, shared.ring.keys(stage));
      wgmma::multiply(gradients, shared.d_o[0], shared.ring.values(stage));
      wgmma::wait<1>(scores);
      to_probabilities(scores, scale, stats, shared.ring.numbers(stage));
      wgmma::wait<0>(gradients);
#pragma unroll
      for (int i = 0; i < scores.kRegisters; ++i) scores[i] *= (gradients[i] - deltas[scores.row_half(i)]) * scale;
      auto of_products = to_operand<T>(scores);
      wgmma::accumulate(sums, of_products, wgmma::transposed(shared.ring.keys(stage)));
      wgmma::wait<0>(sums, of_products);
      shared.ring.release(stage);
    }
    sync_warpgroup(1);  // dQ passes through Q.
    store_query_gradient<typename Config::QueryStore>(p, tile, sums, 0, {shared.q.address});
  }
};

}  // namespace treadle::kernels::attention::listed
