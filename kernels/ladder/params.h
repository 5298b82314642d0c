// The launch arguments of the ladders: docs/gemm_ladder.md and docs/reduction_ladder.md walk through their kernels.
#pragma once

#include "types.h"

namespace treadle::kernels::ladder {

/// A row-major matrix.
struct MatrixParams {
  const void* data;
  int64_t stride;  ///< Elements from one row to the next.
  int rows, columns;
  bool is_aligned;  ///< Every row starts on 16 bytes.
  TensorMap map;    ///< For the rung that uses TMA.
};

/// One pass of a sum: block i adds up its share of the values, and writes sums[i].
struct SumParams {
  const float* values;
  float* sums;
  int64_t count;
  int64_t quads;  ///< How many times 16 aligned bytes can be read from `values`.
  int threads;    ///< Of a block.
};

inline constexpr int kSumThreads = 256;

}  // namespace treadle::kernels::ladder
