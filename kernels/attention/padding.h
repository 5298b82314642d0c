// The parameter of padding.cuh.
#pragma once

#include "attention/params.h"

namespace treadle::kernels::attention {

/// Gap g lies before sequence g, and the last one after them all. A team of warps takes 32 gaps.
struct PaddingProblem {
  static constexpr int kThreads = 256;

  Tokens tensor;
  Lengths lengths;
  int64_t tokens;
  int batches, heads, features;
  int team_warps;
  uint32_t bits;
};

}  // namespace treadle::kernels::attention
