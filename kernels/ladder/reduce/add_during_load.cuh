// Rung 4: so far, half of the threads load one value and never add. Here each loads two, which halves the blocks and
// doubles the bytes that each has in flight.
#pragma once

#include "ladder/reduce/no_bank_conflicts.cuh"

namespace treadle::kernels::ladder {

struct AddDuringLoad : BlockSum {
  static TREADLE_DEVICE void run(const Params& p) {
    const Partials partials = share(own_value(p, 0, 2) + own_value(p, 1, 2));
    fold(partials, p.threads, 1);
    finish(p, partials);
  }
};

}  // namespace treadle::kernels::ladder
