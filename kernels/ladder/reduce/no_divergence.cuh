// Rung 2: the same tree, worked by the first threads of the block. A warp is now either busy or idle as a whole, but
// its lanes reach ever further apart into shared memory, and so meet in the same banks.
#pragma once

#include "ladder/reduce/block_sum.cuh"

namespace treadle::kernels::ladder {

struct NoDivergence : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    const Partials partials = share(own_value(p));
    for (int distance = 1; distance < p.threads; distance *= 2) {
      const int index = 2 * distance * ptx::thread_index();
      if (index < p.threads) partials.add(index, index + distance);
      ptx::sync_block();
    }
    finish(p, partials);
  }
};

}  // namespace treadle::kernels::ladder
