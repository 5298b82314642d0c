// What the forward kernels do around the online softmax.
#pragma once

#include "attention/hopper/softmax.cuh"

namespace treadle::kernels::attention::listed {

/// For a thread's two rows.
struct alignas(8) RowFactors {
  float of_half[2];
};

template <int kColumns>
TREADLE_DEVICE void scale_rows(Accumulator<kColumns>& sums, RowFactors factors) {
#pragma unroll
  for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= factors.of_half[sums.row_half(i)];
}

/// The exponent has only the magnitude of the scale.
template <int kKeys>
TREADLE_DEVICE void apply_sign(Accumulator<kKeys>& scores, const Scalars& scalars) {
  if (scalars.score_scale < 0) scale_rows(scores, {{-1, -1}});
}

/// A scale of zero becomes one that is too small to matter, so that -inf stays -inf.
TREADLE_DEVICE hopper::ScaledExponent exponent_of(const Scalars& scalars) {
  return {ptx::max_nan(ptx::abs(scalars.score_scale) * kLog2E, 0x1p-120F)};
}

/// The one of its two rows whose total the softmax gives to this thread. Two lanes have each.
TREADLE_DEVICE int totalled_row() { return Accumulator<8>::row(0) + ptx::lane_index() % 2 * 8; }
TREADLE_DEVICE bool reports_total() { return ptx::lane_index() % kLanesPerRow < 2; }

/// From the factor of each lane's totalled_row.
TREADLE_DEVICE RowFactors both_rows(float own) {
  const float other = ptx::shuffle_xor(own, 1);
  const bool is_odd = ptx::lane_index() % 2;
  return {{is_odd ? other : own, is_odd ? own : other}};
}

/// Stores a row's statistics, and returns the factor of its sums.
TREADLE_DEVICE float finish_row(const ForwardProblem& p, Row row, RowSoftmax total, const Scalars& scalars) {
  const float factor = complete(p, row.head, total) * scalars.kept_scale * scalars.output_scale;
  if (reports_total()) store_statistics(p, row, total);
  return factor;
}

}  // namespace treadle::kernels::attention::listed
