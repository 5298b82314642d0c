// The primitives at work together: a persistent, warp-specialised c = a * b^T whose clusters share b by multicast.
#include "primitives/pipeline.cuh"
#include "primitives/tma.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels {

template <int kClusterSize>
struct PipelinedMatmul {
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kStages = 3;
  using TileA = SharedTile<BFloat16, 128, 64>;
  using TileB = SharedTile<BFloat16, 256, 64>;
  using TileC = SharedTile<BFloat16, 64, 256>;

  struct Params {
    TensorMap a, b, c;
    int tiles_m, tiles_n, steps;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto a = shared.take<Staged<TileA, kStages>>();
    const auto b = shared.take<Staged<TileB, kStages>>();
    const auto c = shared.take<Staged<TileC, 2>>();
    auto pipe = shared.take<Pipeline<kStages, 2 * kWarpgroupWarps, kClusterSize>>();
    if (ptx::thread_index() == 0) pipe.initialize();
    publish_barriers<kClusterSize>();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::shrink_registers<40>();
      if (!is_warpgroup_leader()) return;
      constexpr int kShare = TileB::kRows / kClusterSize;
      const int first_row = ptx::cluster_rank() * kShare;
      for (int tile = ptx::block_index(); tile < p.tiles_m * p.tiles_n; tile += ptx::block_count()) {
        for (int k = 0; k < p.steps; ++k) {
          const Stage stage = pipe.acquire(TileA::kBytes + TileB::kBytes);
          const int at[] = {64 * k, tile / p.tiles_m * 256 + first_row};
          tma::load(a[stage], p.a, {64 * k, tile % p.tiles_m * 128}, stage.full);
          if constexpr (kClusterSize == 1)
            tma::load(b[stage], p.b, at, stage.full);
          else
            tma::load_multicast(b[stage].template rows<kShare>(first_row), p.b, at, stage.full,
                                (1 << kClusterSize) - 1);
        }
      }
      pipe.drain();
    } else {
      ptx::grow_registers<232>();
      const int consumer = warpgroup - 1;
      const bool is_leader = is_warpgroup_leader();
      for (int tile = ptx::block_index(); tile < p.tiles_m * p.tiles_n; tile += ptx::block_count()) {
        Accumulator<256> sums{};
        for (int k = 0; k < p.steps; ++k) {
          const Stage stage = pipe.wait();
          wgmma::accumulate(sums, a[stage].template rows<64>(64 * consumer), b[stage]);
          wgmma::wait<1>();
          if (k > 0) pipe.release_oldest();
        }
        wgmma::wait<0>(sums);
        pipe.release_oldest();

        if (is_leader) ptx::bulk_wait_read<0>();
        sync_warpgroup(warpgroup);
        store_fragment(c[consumer], sums);
        ptx::fence_proxy_async();
        sync_warpgroup(warpgroup);
        if (is_leader) {
          tma::store(c[consumer], p.c, {tile / p.tiles_m * 256, tile % p.tiles_m * 128 + 64 * consumer});
          ptx::bulk_commit();
        }
      }
      if (is_leader) ptx::bulk_wait_read<0>();
    }
  }
};

}  // namespace treadle::kernels
