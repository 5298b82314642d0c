// A signal between blocks. A raised flag is 256 particular bits, and a reader lowers it again. So the workspace needs
// no clearing, which would cost a launch: only data made on purpose could be mistaken for one.
#pragma once

#include "matmul/params.h"
#include "primitives/threads.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels::matmul {

/// Whole warps call it. Each run of kFlagWords lanes may watch a flag of its own.
struct Flag {
  uint32_t* words;

  /// Publishes what the warp has written.
  TREADLE_DEVICE void raise() const {
    ptx::sync_warp();
    if (ptx::lane_index() < kFlagWords) ptx::store_release(own_word(), raised());
  }

  TREADLE_DEVICE void wait() const {
    while (!ptx::vote_all(ptx::load_acquire(own_word()) == raised())) {
    }
    ptx::sync_warp();
  }

  TREADLE_DEVICE void lower() const { ptx::store_global(own_word(), 0U); }

 private:
  TREADLE_DEVICE uint32_t* own_word() const { return words + ptx::lane_index() % kFlagWords; }
  static TREADLE_DEVICE uint32_t raised() { return 0x6A09E667U ^ 0x9E3779B9U * (ptx::lane_index() % kFlagWords + 1); }
};

}  // namespace treadle::kernels::matmul
