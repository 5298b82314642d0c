// Kernels that are right unless told to make one mistake. Only the emulated device runs them.
#include "test_kernel.cuh"

namespace treadle::kernels {

// d = a * b^T for two 64 x 64 tiles of b in turn, through one stage; the sum leaves by TMA.
struct FlawedMatmul : TestKernel<2 * kWarpgroupThreads> {
  enum Mistake {
    kNone,
    kNoWaitForLoad,
    kNoWaitForProduct,
    kEarlyRelease,
    kWriteAccumulator,
    kNoProxyFence,
    kNoBarrierBeforeStore,
    kNoWaitForStore,
    kRewriteDuringStore,
    kTooManyArrivals,
    kTooManyBytes,
    kTooFewBytes,
    kBarrierTooLarge,
    kBarrierTooSmall,
    kNoBarrierInit,
    kCopiedMap
  };
  using Tile = SharedTile<BFloat16, 64, 64>;

  struct Params {
    TensorMap a, b, d;
    Mistake mistake;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const auto makes = [&](Mistake mistake) { return p.mistake == mistake; };
    SharedAllocator shared;
    const Tile a = shared.take<Tile>(), b = shared.take<Tile>();
    const auto d = shared.take<SharedTile<float, 64, 64>>();
    auto pipe = shared.take<Pipeline<1, kWarpgroupWarps>>();
    if (ptx::thread_index() == 0 && !makes(kNoBarrierInit)) pipe.initialize(makes(kTooManyArrivals) ? 2 : 1);
    publish_barriers();

    const bool is_leader = is_warpgroup_leader();
    if (warpgroup_index() == 0) {
      const TensorMap copied = p.a;
      for (int k = 0; k < 2 && is_leader; ++k) {
        const Stage stage = pipe.acquire((makes(kTooManyBytes) ? 3 : makes(kTooFewBytes) ? 1 : 2) * Tile::kBytes);
        tma::load(a, makes(kCopiedMap) ? copied : p.a, {64 * k, 0}, stage.full);
        tma::load(b, p.b, {64 * k, 0}, stage.full);
      }
      return;
    }

    Accumulator<64> sums{};
    for (int k = 0; k < 2; ++k) {
      if (!makes(kNoWaitForLoad)) pipe.wait();
      wgmma::accumulate(sums, a, b);
      if (makes(kWriteAccumulator)) sums[3] = 0;
      if (makes(kEarlyRelease)) pipe.release(0);
      if (k == 0 || !makes(kNoWaitForProduct)) wgmma::wait<0>(sums);
      if (!makes(kEarlyRelease)) pipe.release(0);
    }
    store_fragment(d, sums);
    wgmma::wait<0>();
    if (!makes(kNoProxyFence)) ptx::fence_proxy_async();
    if (!makes(kNoBarrierBeforeStore))
      ptx::barrier_sync(1, makes(kBarrierTooLarge) ? 160 : makes(kBarrierTooSmall) ? 32 : 128);
    if (is_leader) {
      tma::store(d, p.d, {0, 0});
      ptx::bulk_commit();
      if (!makes(kNoWaitForStore)) ptx::bulk_wait_read<0>();
    }
    if (!makes(kRewriteDuringStore)) sync_warpgroup(2);
    store_fragment(d, Accumulator<64>{});
  }
};

// The block reverses 64 floats through shared memory.
struct FlawedReversal : TestKernel<64> {
  enum Mistake {
    kNone,
    kNoWaitForCopy,
    kNoBarrier,
    kUnwrittenShared,
    kReadPastGlobal,
    kWriteBeforeGlobal,
    kMisaligned,
    kPastShared,
    kDivergentShuffle,
    kDivisionByZero,
    kNoWaitForPriorGrid
  };

  struct Params {
    const float* from;
    float* to;
    Mistake mistake;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const auto makes = [&](Mistake mistake) { return p.mistake == mistake; };
    const auto values = SharedAllocator().take<SharedArray<float, 64>>();
    const int i = ptx::thread_index();
    if (!makes(kNoWaitForPriorGrid)) ptx::wait_for_prior_grid();
    if (i != 5 || !makes(kUnwrittenShared))
      ptx::copy_async<4>(values.address_of(i + makes(kPastShared)), p.from + i + makes(kReadPastGlobal));
    ptx::copy_async_commit();
    if (!makes(kNoWaitForCopy)) ptx::copy_async_wait<0>();
    if (i == 40 && makes(kDivergentShuffle)) ptx::shuffle(i, 0);
    if (!makes(kNoBarrier)) ptx::sync_block();
    if (makes(kMisaligned)) ptx::load_global(reinterpret_cast<const double*>(p.from + 1));
    ptx::store_global(p.to + i / (makes(kDivisionByZero) ? ptx::block_index() : 1) - makes(kWriteBeforeGlobal),
                      values.load(63 - i));
  }
};

// Block 1 reads the shared memory of block 0, which does not wait for it.
struct EarlyExit : TestKernel<kWarpThreads> {
  struct Params {};

  static TREADLE_DEVICE void run(const Params&) {
    if (ptx::cluster_rank() == 0) return;
    sync_cluster();
    ptx::load_cluster<int>(ptx::map_to_rank(ptx::shared_base(), 0));
  }
};

// 40 + 2 * 240 registers are more than the 3 * 168 that the block has.
struct TooManyRegisters : TestKernel<3 * kWarpgroupThreads> {
  struct Params {};

  static TREADLE_DEVICE void run(const Params&) {
    if (warpgroup_index() == 0)
      ptx::shrink_registers<40>();
    else
      ptx::grow_registers<240>();
  }
};

}  // namespace treadle::kernels
