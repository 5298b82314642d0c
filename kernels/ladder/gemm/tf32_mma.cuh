// Rung 5: rung 4's loop, with the tensor cores in place of the multiply-adds. One mma.sync does a warp's 16 x 8 x 8 of
// them, on factors that are rounded to TF32's 11 bits. kernels/ptx/mma.cuh says which lane holds which element.
#pragma once

#include "ladder/gemm/double_buffering.cuh"
#include "ptx/mma.cuh"

namespace treadle::kernels::ladder {

/// A warp has 64 x 32 of the tile, as 4 x 4 results of mma.sync.
class WarpSums {
 public:
  TREADLE_DEVICE void add(Slab slab) {
    // A sum does not care about its order. Where the instruction means depths t and t + 4, both factors give it 2t and
    // 2t + 1, which puts the 32 lanes of each load on 32 banks.
    const int k = 2 * (ptx::lane_index() % 4);
    uint32_t a[4][4], b[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int r = 0; r < 4; ++r) a[i][r] = load_tf32(slab.a_at(k + r / 2, row(i) + r % 2 * 8));
#pragma unroll
      for (int r = 0; r < 2; ++r) b[i][r] = load_tf32(slab.b_at(k + r, first_column(i) + ptx::lane_index() / 4));
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) ptx::mma<float>(sums_[i / 4][i % 4], a[i / 4], b[i % 4]);
  }

  template <class Params>
  TREADLE_DEVICE void finish(const Params& p, Position tile) const {
#pragma unroll
    for (int index = 0; index < 64; ++index) {
      const int i = index / 16, j = index / 4 % 4, r = index % 4;
      const int column = first_column(j) + 2 * (ptx::lane_index() % 4) + r % 2;
      p.finish(tile.row + row(i) + r / 2 * 8, tile.column + column, sums_[i][j][r]);
    }
  }

 private:
  static TREADLE_DEVICE int warp() { return ptx::thread_index() / kWarpThreads; }
  static TREADLE_DEVICE int row(int i) { return warp() / 4 * 64 + 16 * i + ptx::lane_index() / 4; }
  static TREADLE_DEVICE int first_column(int j) { return warp() % 4 * 32 + 8 * j; }

  /// The tensor cores would truncate, which shrinks every product.
  static TREADLE_DEVICE uint32_t load_tf32(uint32_t address) {
    return bit_cast<uint32_t>(ptx::round_to_tf32(ptx::load_shared<float>(address)));
  }

  float sums_[4][4][4] = {};
};

template <class Body>
using Tf32Mma = DoubleBuffering<Body, WarpSums>;

}  // namespace treadle::kernels::ladder
