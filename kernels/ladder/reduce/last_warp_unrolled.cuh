// Rung 5: the last six steps involve one warp. They need no loop and no barrier of the whole block, so the other warps
// can leave.
#pragma once

#include "ladder/reduce/no_bank_conflicts.cuh"

namespace treadle::kernels::ladder {

/// From 64 sums to one. A warp's lanes need not run in step, so they still wait for each other.
TREADLE_DEVICE void fold_in_first_warp(Partials partials) {
  const int thread = ptx::thread_index();
  if (thread >= kWarpThreads) return;
#pragma unroll
  for (int half = kWarpThreads; half >= 1; half /= 2) {
    if (thread < half) partials.add(thread, thread + half);
    ptx::sync_warp();
  }
}

struct LastWarpUnrolled : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    const Partials partials = share(own_value(p, 0, 2) + own_value(p, 1, 2));
    fold(partials, p.threads, 2 * kWarpThreads);
    fold_in_first_warp(partials);
    finish(p, partials);
  }
};

}  // namespace treadle::kernels::ladder
