// Rung 7: only enough blocks to fill the GPU, whose threads each add up many values in a register. The tree is paid for
// once, and what remains is to keep enough bytes in flight.
#pragma once

#include "ladder/reduce/fully_unrolled.cuh"

namespace treadle::kernels::ladder {

/// The grid strides over the values, so that a warp always reads neighbours.
TREADLE_DEVICE float thread_sum(const SumParams& p) {
  const int64_t threads = int64_t{ptx::block_count()} * kSumThreads;
  const int64_t thread = int64_t{ptx::block_index()} * kSumThreads + ptx::thread_index();
  constexpr int kInFlight = 4;  // Loads that start before the first is waited for.
  float sum = 0;
  for (int64_t first = thread; first < p.quads; first += kInFlight * threads) {
    Vec<float, 4> quads[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t quad = first + i * threads;
      if (quad < p.quads) quads[i] = load_vector<float, 4, Reuse::kReadOnce>(p.values, 4 * quad);
    }
#pragma unroll
    for (const auto& quad : quads) sum += (quad[0] + quad[1]) + (quad[2] + quad[3]);
  }
  for (int64_t rest = 4 * p.quads + thread; rest < p.count; rest += threads) sum += ptx::load_global(p.values + rest);
  return sum;
}

struct ManyPerThread : FullyUnrolled {
  static TREADLE_DEVICE void run(const Params& p) { add_up(p, thread_sum(p)); }
};

}  // namespace treadle::kernels::ladder
