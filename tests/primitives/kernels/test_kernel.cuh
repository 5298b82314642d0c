// What the test kernels share.
#pragma once

#include "primitives/pipeline.cuh"
#include "primitives/tma.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels {

template <int kThreads_>
struct TestKernel {
  static constexpr int kThreads = kThreads_;
  static constexpr int kBlocksPerSm = 1;
};

// All threads call this.
template <int kClusterSize = 1>
TREADLE_DEVICE uint32_t make_barrier(SharedAllocator& shared, int arrivals = 1) {
  const uint32_t barrier = shared.take<SharedArray<uint64_t, 1>>().address;
  if (ptx::thread_index() == 0) ptx::mbarrier_init(barrier, arrivals);
  publish_barriers<kClusterSize>();
  return barrier;
}

// One warp copies words between global and shared memory.
TREADLE_DEVICE void fill_shared(uint32_t address, const uint32_t* words, int bytes) {
  for (int i = ptx::lane_index(); i < bytes / 4; i += kWarpThreads)
    ptx::store_shared(address + 4 * i, ptx::load_global(words + i));
}

TREADLE_DEVICE void dump_shared(uint32_t* words, uint32_t address, int bytes) {
  for (int i = ptx::lane_index(); i < bytes / 4; i += kWarpThreads)
    ptx::store_global(words + i, ptx::load_shared<uint32_t>(address + 4 * i));
}

// Writes a thread's results as the rows of a matrix that has a column for each thread.
template <class T>
struct Rows {
  T* next;
  int width;

  TREADLE_DEVICE Rows(T* matrix, int width)
      : next(matrix + ptx::block_index() * kWarpThreads + ptx::thread_index()), width(width) {}

  template <class... Values>
  TREADLE_DEVICE void append(Values... values) {
    ((ptx::store_global(next, T(values)), next += width), ...);
  }
};

}  // namespace treadle::kernels
