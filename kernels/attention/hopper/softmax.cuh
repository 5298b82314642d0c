// The online softmax of a thread's two rows.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/rows.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

// How a value in the accumulator becomes a power of two, relative to a row's reference.

/// For plain products: the scale folds into the one instruction before the exponential.
struct ScaledExponent {
  float to_log2;  ///< Positive.

  TREADLE_DEVICE float operator()(float value, float reference) const {
    return ptx::fma(value, to_log2, -reference * to_log2);
  }
  static TREADLE_DEVICE bool is_scalable(const float (&)[2]) { return true; }
};

/// For a function's scores, which may be as low as -FLT_MAX throughout a row: only the difference is safe to scale.
struct NaturalExponent {
  static constexpr float to_log2 = kLog2E;

  TREADLE_DEVICE float operator()(float value, float reference) const { return (value - reference) * kLog2E; }
  /// Whether a ScaledExponent would do as well, for the whole warp.
  static TREADLE_DEVICE bool is_scalable(const float (&references)[2]) {
    return ptx::vote_all(ptx::abs(references[0]) + ptx::abs(references[1]) < 256);
  }
};

struct NoPause {
  TREADLE_DEVICE void operator()(float (&)[2]) const {}
};

/// Exponentials are taken relative to a reference for each row. It need not be the row's maximum, only near enough for
/// the type T of the probabilities. So a block is first tried with the references as they are, which saves finding its
/// maxima and rescaling the output, and is done again if its sums show that they were too far off.
template <class T, int kKeys>
class OnlineSoftmax {
  using Scores = Accumulator<kKeys>;
  using Operand = RegisterOperand<T, kKeys>;
  /// bf16 has the range to start from a reference of 0.
  static constexpr bool kGuessesFirst = kIsSame<T, BFloat16>;
  static constexpr float kLargestSum = kGuessesFirst ? 0x1p40F : 0x1p15F;

 public:
  /// Fills `probabilities` with `weigh(patch, exponentials)`. `sums` are the earlier blocks' P V. With `is_exact`, the
  /// references are the maxima. `pause(sums)` is called once: between the first try's exponentials and their sums.
  template <class Exponent, class Sums, class Weigh, class Pause = NoPause>
  TREADLE_DEVICE void add(const Scores& scores, Exponent exponent, bool is_first, bool is_exact, Operand& probabilities,
                          Sums& sums, Weigh weigh, Pause pause = {}) {
    if (is_first) {
#pragma unroll
      for (int half = 0; half < 2; ++half) reference_[half] = sum_[half] = peak_[half] = 0;
    }
    float added[2] = {};
    bool is_near = false;
    if (!is_exact && (kGuessesFirst || !is_first) && exponent.is_scalable(reference_)) {
      exponentiate(scores, ScaledExponent{exponent.to_log2}, reference_, probabilities, added, weigh, pause);
      wgmma::pin(probabilities);
      is_near = ptx::vote_all(added[0] + added[1] < kLargestSum);  // False for a reference of -inf too.
      if constexpr (kGuessesFirst) is_near &= !is_first | (is_substantial(added[0]) & is_substantial(added[1]));
    } else {
      pause(added);
    }
    if constexpr (!kIsSame<Pause, NoPause>) ptx::sync_warp();  // Or the kernel loses its uniform registers.
    if (!is_near) {
      float finite[2];
      raise_references(scores, exponent.to_log2, is_first, sums, finite);
      exponentiate(scores, exponent, finite, probabilities, added, weigh, NoPause{});
    }
    sum_[0] += added[0];
    sum_[1] += added[1];
  }

  /// Even lanes get the first of their rows and odd lanes the second, in natural units.
  TREADLE_DEVICE RowSoftmax total(float to_log2) const {
    const bool is_odd = ptx::lane_index() % 2;
    const float sum = (is_odd ? sum_[1] : sum_[0]) + ptx::shuffle_xor(is_odd ? sum_[0] : sum_[1], 1);
    return {(is_odd ? reference_[1] : reference_[0]) * (to_log2 * kLn2), sum + ptx::shuffle_xor(sum, 2)};
  }

  /// Keeps track of each row's largest probability, on pairs of them: half the work of finding the largest score.
  TREADLE_DEVICE void note_peaks(const Operand& probabilities) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pair = probabilities.steps[0][half];
#pragma unroll
      for (int i = 2 + half; i < 4 * Operand::kSteps; i += 2)
        pair = ptx::max_packed<T>(pair, probabilities.steps[i / 4][i % 4]);
      peak_[half] =
          ptx::max(peak_[half], ptx::max(ptx::to_float(T{uint16_t(pair)}), ptx::to_float(T{uint16_t(pair >> 16)})));
    }
  }

  /// Among this thread's columns, relative to the reference.
  TREADLE_DEVICE float peak(int half) const { return peak_[half]; }

 private:
  /// Whether, in every row of the warp, one of the four lanes has a sum that is far from underflow.
  static TREADLE_DEVICE bool is_substantial(float sum) {
    constexpr uint32_t kFirstLanes = 0x11111111;
    uint32_t lanes = ptx::ballot(sum > 1 / kLargestSum);
    lanes |= lanes >> 1;
    return ((lanes | lanes >> 2) & kFirstLanes) == kFirstLanes;
  }

  template <class Exponent, class Weigh, class Pause>
  static TREADLE_DEVICE void exponentiate(const Scores& scores, Exponent exponent, const float (&references)[2],
                                          Operand& probabilities, float (&added)[2], Weigh weigh, Pause pause) {
    constexpr bool kPauses = !kIsSame<Pause, NoPause>;
    const auto powers_of = [&](int patch) {
      return make_vec<Patch::kCount>([&](int i) {
        return ptx::exp2_approx(exponent(scores[patch * Patch::kCount + i], references[Scores::row_half(i)]));
      });
    };
    Patch early[Operand::kSteps];
    added[0] = added[1] = -0.0F;
    if constexpr (kPauses) {
#pragma unroll
      for (int patch = 0; patch < Operand::kSteps; ++patch) {
        early[patch] = powers_of(patch);
#pragma unroll
        for (float& power : early[patch].values) ptx::pin(power);
      }
      pause(added);
    }
#pragma unroll
    for (int patch = 0; patch < Operand::kSteps; ++patch) {
      Patch powers = kPauses ? early[patch] : powers_of(patch);
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) added[Scores::row_half(i)] += powers[i];
      powers = weigh(patch, powers);
#pragma unroll
      for (int i = 0; i < 4; ++i) probabilities.steps[patch][i] = ptx::pack<T>(powers[2 * i], powers[2 * i + 1]);
    }
  }

  template <class Sums>
  TREADLE_DEVICE void raise_references(const Scores& scores, float to_log2, bool is_first, Sums& sums,
                                       float (&finite)[2]) {
    constexpr int kChains = 2;  // Of dependent instructions in each row.
    float largest[2][kChains];
#pragma unroll
    for (int i = 0; i < scores.kRegisters; ++i) {
      float& chain = largest[scores.row_half(i)][i % kChains];
      chain = i < 2 * kChains ? scores[i] : ptx::max(chain, scores[i]);
    }
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old = is_first ? -float_infinity() : reference_[half];
      const float own = ptx::max(old, ptx::max(largest[half][0], largest[half][1]));
      reference_[half] = reduce_lanes<kLanesPerRow>(own, [](float a, float b) { return ptx::max(a, b); });
      finite[half] = reference_[half] == -float_infinity() ? 0.0F : reference_[half];
      decay[half] = ptx::exp2_approx((old - finite[half]) * to_log2);
      sum_[half] *= decay[half];
      peak_[half] *= decay[half];
    }
    if (is_first) return;
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= decay[sums.row_half(i)];
  }

  float reference_[2] = {};
  float peak_[2] = {};
  float sum_[2] = {};  // Of this thread's columns only.
};

}  // namespace treadle::kernels::attention::hopper
