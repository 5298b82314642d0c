// Rung 1: a tree, in which every second thread adds its neighbour's value, then every fourth, and so on. The threads
// that work are spread over all the warps, so every warp runs every step with most of its lanes idle.
#pragma once

#include "ladder/reduce/block_sum.cuh"

namespace treadle::kernels::ladder {

struct Interleaved : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    const int thread = ptx::thread_index();
    const Partials partials = share(own_value(p));
    for (int distance = 1; distance < p.threads; distance *= 2) {
      if (thread % (2 * distance) == 0) partials.add(thread, thread + distance);
      ptx::sync_block();
    }
    finish(p, partials);
  }
};

}  // namespace treadle::kernels::ladder
