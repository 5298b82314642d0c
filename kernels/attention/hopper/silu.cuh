// HSTU's weights from the hardware's tanh, which costs what an exponential does.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/silu.h"

namespace treadle::kernels::attention::hopper {

/// Of twice `half`, which is finite. The slope is multiplied by `factor`.
TREADLE_DEVICE Silu fast_silu(float half, float factor = 1) {
  const float tanh = ptx::tanh_approx(half);
  const float value = ptx::fma(half, tanh, half);
  const float middle = 0.5F * factor;
  return {value, ptx::fma(value, ptx::fma(tanh, -middle, middle), ptx::fma(tanh, middle, middle))};
}

/// Fills `weights` with `weigh(patch, SiLU of the scaled scores)`.
template <class T, int kColumns, class Weigh>
TREADLE_DEVICE void apply_silu(const Accumulator<kColumns>& scores, float scale, RegisterOperand<T, kColumns>& weights,
                               Weigh weigh) {
#pragma unroll
  for (int patch = 0; patch < kColumns / kPatchColumns; ++patch) {
    const Patch values = weigh(patch, make_vec<Patch::kCount>([&](int i) {
                                 return fast_silu(scores[patch * Patch::kCount + i] * (0.5F * scale)).value;
                               }));
#pragma unroll
    for (int i = 0; i < 4; ++i) weights.steps[patch][i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
  }
}

}  // namespace treadle::kernels::attention::hopper
