// What every rung shares. A block adds up its share of the values, and the same kernel then adds up the blocks' sums,
// until one is left. The order is fixed, so the result is repeatable.
#pragma once

#include "fusion/memory.cuh"
#include "ladder/params.h"
#include "primitives/shared.cuh"
#include "primitives/threads.cuh"

namespace treadle::kernels::ladder {

/// A sum for each thread of the block, in shared memory.
struct Partials : SharedArray<float, kSumThreads> {
  TREADLE_DEVICE void add(int to, int from) const { store(to, load(to) + load(from)); }
};

struct BlockSum {
  using Params = SumParams;
  static constexpr int kThreads = kSumThreads;
  static constexpr int kBlocksPerSm = 6;

  /// This thread's value number `which`, where each thread has `count`. Those beyond the end are zeros.
  static TREADLE_DEVICE float own_value(const Params& p, int which = 0, int count = 1) {
    const int64_t index = (int64_t{ptx::block_index()} * count + which) * p.threads + ptx::thread_index();
    return index < p.count ? ptx::load_global(p.values + index) : 0;
  }

  /// Every thread calls this with its sum.
  static TREADLE_DEVICE Partials share(float sum) {
    const Partials partials{ptx::shared_base()};
    partials.store(ptx::thread_index(), sum);
    ptx::sync_block();
    return partials;
  }

  static TREADLE_DEVICE void finish(const Params& p, Partials partials) {
    if (ptx::thread_index() == 0) ptx::store_global(p.sums + ptx::block_index(), partials.load(0));
  }
};

}  // namespace treadle::kernels::ladder
