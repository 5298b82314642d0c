// Rung 3: fold the upper half of the sums onto the lower half. Neighbouring lanes touch neighbouring words, which lie
// in different banks.
#pragma once

#include "ladder/reduce/block_sum.cuh"

namespace treadle::kernels::ladder {

/// Until `left` sums are left.
TREADLE_DEVICE void fold(Partials partials, int count, int left) {
  const int thread = ptx::thread_index();
  for (int half = count / 2; half >= left; half /= 2) {
    if (thread < half) partials.add(thread, thread + half);
    ptx::sync_block();
  }
}

struct NoBankConflicts : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    const Partials partials = share(own_value(p));
    fold(partials, p.threads, 1);
    finish(p, partials);
  }
};

}  // namespace treadle::kernels::ladder
