// A kernel's entry point, a thread's place in the grid, and control of its execution.
#pragma once

#include "types.h"

// Defines the entry point `name` of a kernel type that has kThreads, kBlocksPerSm, Params and run(const Params&).
// Grids, clusters and blocks are one-dimensional.
#define TREADLE_KERNEL(name, ...)                                                                    \
  extern "C" __global__ void __launch_bounds__((__VA_ARGS__::kThreads), (__VA_ARGS__::kBlocksPerSm)) \
      name(const __grid_constant__ __VA_ARGS__::Params params) {                                     \
    __VA_ARGS__::run(params);                                                                        \
  }

namespace treadle::kernels::ptx {

TREADLE_DEVICE int thread_index() { return threadIdx.x; }
TREADLE_DEVICE int lane_index() { return threadIdx.x % 32; }
TREADLE_DEVICE int block_index() { return blockIdx.x; }
TREADLE_DEVICE int block_count() { return gridDim.x; }

// This block's place in its cluster.
TREADLE_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TREADLE_DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// A whole warpgroup changes its registers per thread. Growing blocks until others have given up enough.
template <int kRegisters>
TREADLE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TREADLE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Programmatic dependent launch: wait before touching any memory that an earlier kernel may touch. Both do nothing on
// GPUs before Hopper, which start a kernel only when its predecessor has ended.
TREADLE_DEVICE void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TREADLE_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TREADLE_DEVICE void nanosleep(uint32_t nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

}  // namespace treadle::kernels::ptx
