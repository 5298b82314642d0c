// Rung 2: the block copies a square of each factor to shared memory, where each element is used kSide times. Global
// traffic falls by that factor, but every multiply-add still takes two loads, now from shared memory.
#pragma once

#include "ladder/gemm/problem.cuh"

namespace treadle::kernels::ladder {

template <class Body>
struct SharedTiles {
  using Params = Gemm<float, Body>;
  static constexpr int kSide = kWarpThreads;
  static constexpr int kThreads = kSide * kSide;
  static constexpr int kBlocksPerSm = 2;

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto a = shared.take<SharedArray<float, kSide * kSide>>();
    const auto b = shared.take<SharedArray<float, kSide * kSide>>();
    const Position tile = p.template tile<kSide, kSide>();
    const int row = ptx::thread_index() / kSide;
    const int column = ptx::thread_index() % kSide;

    float sum = 0;
    for (int first = 0; first < p.depth(); first += kSide) {
      a.store(row * kSide + column, p.a.at(tile.row + row, first + column));
      b.store(row * kSide + column, p.b.at(first + row, tile.column + column));
      ptx::sync_block();  // Before anyone reads the squares.
#pragma unroll
      for (int k = 0; k < kSide; ++k) sum += a.load(row * kSide + k) * b.load(k * kSide + column);
      ptx::sync_block();  // Before anyone overwrites them.
    }
    p.finish(tile.row + row, tile.column + column, sum);
  }
};

}  // namespace treadle::kernels::ladder
