// Rung 8: the lanes of a warp read each other's registers. Shared memory carries one sum for each warp, and there is
// one barrier.
#pragma once

#include "ladder/reduce/many_per_thread.cuh"

namespace treadle::kernels::ladder {

/// Lane 0 gets the total.
TREADLE_DEVICE float warp_sum(float sum) {
#pragma unroll
  for (int half = kWarpThreads / 2; half >= 1; half /= 2) sum += ptx::shuffle_down(sum, half);
  return sum;
}

struct WarpShuffles : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    constexpr int kWarps = kThreads / kWarpThreads;
    const auto warp_sums = SharedAllocator().take<SharedArray<float, kWarps>>();
    const float own = warp_sum(thread_sum(p));
    const int warp = warp_index(), lane = ptx::lane_index();
    if (lane == 0) warp_sums.store(warp, own);
    ptx::sync_block();
    if (warp > 0) return;
    const float total = warp_sum(lane < kWarps ? warp_sums.load(lane) : 0);
    if (lane == 0) ptx::store_global(p.sums + ptx::block_index(), total);
  }
};

}  // namespace treadle::kernels::ladder
