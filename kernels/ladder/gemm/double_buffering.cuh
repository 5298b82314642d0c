// Rung 4: the next slab travels from global memory while this one is multiplied, so nobody waits for it. With two slabs
// in shared memory, one barrier a step is enough as well.
#pragma once

#include "ladder/gemm/register_blocks.cuh"

namespace treadle::kernels::ladder {

template <class Body, class Sums = ThreadSums>
struct DoubleBuffering {
  using Params = Gemm<float, Body>;
  static constexpr int kThreads = Slab::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static TREADLE_DEVICE void run(const Params& p) {
    const auto slabs = SharedAllocator().take<Staged<Slab, 2>>();
    const Position tile = p.template tile<Slab::kSide, Slab::kSide>();
    Sums sums;
    slabs[0].store(Slab::fetch(p, tile, 0));
    for (int first = 0, current = 0; first < p.depth(); first += Slab::kDepth, current ^= 1) {
      // A load only starts here: the thread stalls at the first use of its result, which is the store below.
      const Slab::Share next = Slab::fetch(p, tile, first + Slab::kDepth);
      ptx::sync_block();  // The current slab is complete, and everyone is done with the other.
      sums.add(slabs[current]);
      slabs[current ^ 1].store(next);
    }
    sums.finish(p, tile);
  }
};

}  // namespace treadle::kernels::ladder
