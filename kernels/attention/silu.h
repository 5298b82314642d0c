// What HSTU has in place of the softmax, to fp32's accuracy.
#pragma once

#include "types.h"

namespace treadle::kernels::attention {

struct Silu {
  /// Below this both results are 0 in fp32, as they are for a masked score of -inf.
  static constexpr float kLowest = -100;

  float value, slope;

  /// `decay` is exp(-score).
  static TREADLE_HOST_DEVICE Silu of(float score, float decay) {
    if (score <= kLowest) return {0, 0};
    const float sigmoid = 1 / (1 + decay);
    return {score * sigmoid, sigmoid + score * sigmoid * (1 - sigmoid)};
  }
};

}  // namespace treadle::kernels::attention
