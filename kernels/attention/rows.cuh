// What the forward kernels do once for each query, when its softmax is complete.
#pragma once

#include "attention/problem.cuh"

namespace treadle::kernels::attention {

struct Row {
  int batch, head, query;
};

/// A softmax over some of a row's keys: `sum` is that of exp(score - max). With no keys they are -inf and 0.
struct alignas(8) RowSoftmax {
  float max, sum;

  /// What the terms are multiplied by when the maximum rises to `larger`.
  TREADLE_DEVICE float decay_to(float larger) const {
    return max == larger ? 1.0F : ptx::exp2_approx((max - larger) * kLog2E);
  }
};

/// Adds the sink. Returns the factor that turns exp(score - max), with the old maximum, into a probability.
template <bool kHasSoftmax = true, bool kMayHaveSink = true>
TREADLE_DEVICE float complete(const Problem& p, int head, RowSoftmax& softmax) {
  if constexpr (!kHasSoftmax) return 1;
  float decay = 1;
  if (kMayHaveSink && p.sink.data) {
    const float logit = sink_of(p, head);
    const RowSoftmax sink{logit, logit == -float_infinity() ? 0.0F : 1.0F};
    const float larger = ptx::max(softmax.max, logit);
    decay = softmax.decay_to(larger);
    softmax = {larger, softmax.sum * decay + sink.sum * sink.decay_to(larger)};
  }
  return softmax.sum == 0 ? 0.0F : decay * ptx::rcp_approx(softmax.sum);
}

/// Padding, which is a row that does not `exist`, is stored only in dense tensors.
TREADLE_DEVICE void store_statistics(const ForwardProblem& p, Row row, RowSoftmax softmax, bool exists = true) {
  const auto store = [&](const Tokens& tensor, float value) {
    if (tensor.data && (exists || !tensor.offsets))
      store_element(tensor.data, row_of(tensor, row.batch, row.head, row.query), value);
  };
  store(p.stats, (softmax.max + ptx::log2_approx(softmax.sum) * kLn2) * p.stats_factor);
  if (!p.has_row_maxima) return;
  store(p.score_max, softmax.max);
  store(p.score_sum_exp, softmax.sum);
}

/// A thread's share of Amax_S and Amax_O.
struct Extremes {
  float probability = 0;
  float output = 0;

  TREADLE_DEVICE void add_row(RowSoftmax keys_only, float factor) {
    if (keys_only.sum != 0) add_probability(factor);
  }
  TREADLE_DEVICE void add_probability(float value) { probability = ptx::max(probability, value); }
  TREADLE_DEVICE void add_output(float value) { output = ptx::max(output, ptx::abs(value)); }

  /// The whole warp calls this.
  TREADLE_DEVICE void publish(const ForwardProblem& p) const {
    publish_amax(p.probability_amax, probability);
    publish_amax(p.output_amax, output);
  }
};

}  // namespace treadle::kernels::attention
