// The files of this folder replace those of kernels/ptx, which describe each function. They include no system header,
// to keep compiles short. What they only declare is defined in ../models.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

namespace model {

// What a compiled kernel exports under its name.
struct Entry {
  void (*run)(const void* params);
  int params_bytes;
  int threads;
  int blocks_per_sm;
};

template <class Kernel>
void run(const void* params) {
  Kernel::run(*static_cast<const typename Kernel::Params*>(params));
}

template <class Kernel>
constexpr Entry kEntry{run<Kernel>, sizeof(typename Kernel::Params), Kernel::kThreads, Kernel::kBlocksPerSm};

void set_registers(int registers, bool grow);

}  // namespace model

#define TREADLE_KERNEL(name, ...)                                                            \
  extern "C" [[gnu::visibility("default")]] const treadle::kernels::ptx::model::Entry name = \
      treadle::kernels::ptx::model::kEntry<__VA_ARGS__>;

[[gnu::const]] int thread_index();
[[gnu::const]] int block_index();
[[gnu::const]] int block_count();
[[gnu::const]] int cluster_rank();
[[gnu::const]] int cluster_size();
inline int lane_index() { return thread_index() & 31; }

template <int kRegisters>
void grow_registers() {
  model::set_registers(kRegisters, true);
}

template <int kRegisters>
void shrink_registers() {
  model::set_registers(kRegisters, false);
}

void wait_for_prior_grid();
inline void launch_dependents() {}
void nanosleep(uint32_t nanoseconds);

}  // namespace treadle::kernels::ptx
