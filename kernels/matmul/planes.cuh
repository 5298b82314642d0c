// An fp32 factor is a sum of bf16 planes. The pairs of planes whose product counts 2^(-8 * level) times form a level,
// and the levels are added by Horner's rule, the deepest first.
#pragma once

#include "matmul/params.h"
#include "ptx/math.cuh"

namespace treadle::kernels::matmul {

/// Deeper levels are beneath fp32's precision.
template <class Config>
inline constexpr int kPlaneLevels = min(Config::kPlanesA + Config::kPlanesB - 1, int{kMaxPlanes});

/// A sum, as it counts in the next level. An infinite factor makes NaN of the corrections, so only the leading product
/// may say what it leads to.
TREADLE_DEVICE float carried_to_next_level(float sum) {
  return ptx::abs(sum) < float_infinity() ? sum * (1 / kPlaneRatio) : 0;
}

}  // namespace treadle::kernels::matmul
