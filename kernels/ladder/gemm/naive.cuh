// Rung 1: a thread for each element of the result. Every multiply-add waits for two loads from global memory.
#pragma once

#include "ladder/gemm/problem.cuh"

namespace treadle::kernels::ladder {

template <class Body>
struct Naive {
  using Params = Gemm<float, Body>;
  static constexpr int kRows = 8, kColumns = kWarpThreads;
  static constexpr int kThreads = kRows * kColumns;
  static constexpr int kBlocksPerSm = 4;

  static TREADLE_DEVICE void run(const Params& p) {
    // A warp lies along a row, so that its lanes read one element of `a` and neighbouring elements of `b`.
    const Position tile = p.template tile<kRows, kColumns>();
    const int row = tile.row + ptx::thread_index() / kColumns;
    const int column = tile.column + ptx::thread_index() % kColumns;
    if (row >= p.a.rows || column >= p.b.columns) return;

    float sum = 0;
    for (int k = 0; k < p.depth(); ++k)
      sum += ptx::load_global(p.a.address_of(row, k)) * ptx::load_global(p.b.address_of(k, column));
    p.finish(row, column, sum);
  }
};

}  // namespace treadle::kernels::ladder
