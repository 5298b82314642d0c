// The launch arguments of stacking.cuh.
#pragma once

#include "numeric/divisor.h"

namespace treadle::kernels::matmul {

inline constexpr int kStackingThreads = 256;
inline constexpr int kStackingBlockBytes = 4 * 16 * kStackingThreads;

struct StackingParams {
  const int64_t* pointers;
  uint8_t* pieces;
  int64_t pointer_stride, piece_stride, piece_bytes;
  Divisor piece_blocks;
};

}  // namespace treadle::kernels::matmul
