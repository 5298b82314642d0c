// Rung 3: a thread keeps 8 x 8 sums in registers. Four 16-byte loads from shared memory now feed 64 multiply-adds, and
// global memory is read 16 bytes at a time too.
#pragma once

#include "ladder/gemm/problem.cuh"

namespace treadle::kernels::ladder {

/// 128 rows of `a` and 128 columns of `b`, over kDepth of their depth. Both lie with depth as the slow axis, so that
/// what a thread needs of either is contiguous.
struct Slab {
  static constexpr int kSide = 128, kDepth = 8, kThreads = 256;
  static constexpr int kPitch = kSide + 4;  // The padding moves depths 4 to 7 to the other half of the banks.
  static constexpr int kBytes = 2 * kDepth * kPitch * sizeof(float), kAlignment = 16;

  /// One thread's share, on its way from global memory.
  struct Share {
    Quad a, b;
  };

  uint32_t address;

  TREADLE_DEVICE uint32_t a_at(int k, int row) const { return address + (k * kPitch + row) * int(sizeof(float)); }
  TREADLE_DEVICE uint32_t b_at(int k, int column) const { return a_at(kDepth + k, column); }

  template <class Params>
  static TREADLE_DEVICE Share fetch(const Params& p, Position tile, int first) {
    const int thread = ptx::thread_index();
    return {p.a.quad_at(tile.row + thread / 2, first + thread % 2 * 4),
            p.b.quad_at(first + thread / 32, tile.column + thread % 32 * 4)};
  }

  TREADLE_DEVICE void store(const Share& share) const {
    const int thread = ptx::thread_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::store_shared(a_at(thread % 2 * 4 + i, thread / 2), share.a[i]);
    ptx::store_shared(b_at(thread / 32, thread % 32 * 4), share.b);
  }
};

/// A thread's rows are two runs of four, half a tile apart, and so are its columns. With a warp's lanes laid out as
/// 4 x 8, each of its loads then reads at most 128 contiguous bytes, which no two banks have to share.
class ThreadSums {
 public:
  TREADLE_DEVICE void add(Slab slab) {
#pragma unroll
    for (int k = 0; k < Slab::kDepth; ++k) {
      const Quad a[] = {ptx::load_shared<Quad>(slab.a_at(k, row(0))), ptx::load_shared<Quad>(slab.a_at(k, row(4)))};
      const Quad b[] = {ptx::load_shared<Quad>(slab.b_at(k, column(0))),
                        ptx::load_shared<Quad>(slab.b_at(k, column(4)))};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int step = 0; step < 8; ++step) {
          // Back and forth, each multiply-add shares a factor with the last, and need not read that register again.
          const int j = i % 2 == 0 ? step : 7 - step;
          sums_[i][j] += a[i / 4][i % 4] * b[j / 4][j % 4];
        }
      }
    }
  }

  template <class Params>
  TREADLE_DEVICE void finish(const Params& p, Position tile) const {
#pragma unroll
    for (int i = 0; i < 64; ++i) p.finish(tile.row + row(i / 8), tile.column + column(i % 8), sums_[i / 8][i % 8]);
  }

 private:
  static TREADLE_DEVICE int warp() { return ptx::thread_index() / kWarpThreads; }
  static TREADLE_DEVICE int line(int thread, int i) { return i / 4 * (Slab::kSide / 2) + 4 * thread + i % 4; }
  static TREADLE_DEVICE int row(int i) { return line(warp() / 2 * 4 + ptx::lane_index() / 8, i); }
  static TREADLE_DEVICE int column(int j) { return line(warp() % 2 * 8 + ptx::lane_index() % 8, j); }

  float sums_[8][8] = {};
};

template <class Body>
struct RegisterBlocks {
  using Params = Gemm<float, Body>;
  static constexpr int kThreads = Slab::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static TREADLE_DEVICE void run(const Params& p) {
    const Slab slab = SharedAllocator().take<Slab>();
    const Position tile = p.template tile<Slab::kSide, Slab::kSide>();
    ThreadSums sums;
    for (int first = 0; first < p.depth(); first += Slab::kDepth) {
      slab.store(Slab::fetch(p, tile, first));
      ptx::sync_block();
      sums.add(slab);
      ptx::sync_block();
    }
    sums.finish(p, tile);
  }
};

}  // namespace treadle::kernels::ladder
