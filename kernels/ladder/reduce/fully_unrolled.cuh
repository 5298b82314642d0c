// Rung 6: the size of the block is a constant. The compiler unrolls the rest of the tree, and its addresses become
// immediates.
#pragma once

#include "ladder/reduce/last_warp_unrolled.cuh"

namespace treadle::kernels::ladder {

struct FullyUnrolled : BlockSum {
  static TREADLE_DEVICE void add_up(const Params& p, float sum) {
    const Partials partials = share(sum);
    fold(partials, kThreads, 2 * kWarpThreads);
    fold_in_first_warp(partials);
    finish(p, partials);
  }

  static TREADLE_DEVICE void run(const Params& p) { add_up(p, own_value(p, 0, 2) + own_value(p, 1, 2)); }
};

}  // namespace treadle::kernels::ladder
