// dQ in the frame of tile_union.cuh, where key_gradients.cuh computes the rest. Config also has QueryStore.
#pragma once

#include "sparse/hopper/backward_parts.cuh"
#include "sparse/hopper/tile_union.cuh"

namespace treadle::kernels::attention::listed {

/// Q goes through the buffer into registers, and dO stays there.
template <class Config>
class DifferentiatingWarp {
 public:
  using Problem = ListBackward;

  TREADLE_DEVICE DifferentiatingWarp(const Problem& p, WarpRows<Config> rows, const Scalars& scalars)
      : p_(p), rows_(rows), scale_(scalars.score_scale) {
    rows_.template request<Config::kFeatures>(p.q, p.features);
  }

  TREADLE_DEVICE void start() {
    queries_ = load_operand(rows_.template arrived<Config::kFeatures>());
    rows_.template request<Config::kValueFeatures>(p_.d_o, p_.value_features);
    load_row_terms(stats_, p_.row_terms, rows_);
    load_row_terms(deltas_, p_.deltas, rows_);
    rows_.template arrived<Config::kValueFeatures>();
  }

  template <class Keys, class Values>
  TREADLE_DEVICE void add(Keys keys, Values values, int count) {
    StepScores scores{};
    add_product(scores, queries_, mma::plain(keys));
    const StepScores gradients = rows_.times(values);
#pragma unroll
    for (int i = 0; i < scores.kRegisters; ++i) {
      const int half = scores.row_half(i);
      scores[i] = probability_of(scores[i], scale_, stats_[half]) * ((gradients[i] - deltas_[half]) * scale_);
    }
    mask_from(count, scores, 0);  // With a branch around this, NVRTC 13.5 spills.
    add_product(sums_, to_operand<T>(scores), mma::transposed(keys));
  }

  TREADLE_DEVICE void finish(const WarpRows<Config>& rows) const {
    rows.template store<typename Config::QueryStore>(p_.d_q, p_.features, sums_);
  }

 private:
  using T = typename Config::Element;

  const Problem& p_;
  const WarpRows<Config> rows_;
  const float scale_;
  float stats_[2], deltas_[2];
  RegisterOperand<T, Config::kFeatures> queries_;
  Accumulator<Config::kFeatures> sums_{};
};

template <class Config>
using UnionQueryGradient = TileUnion<Config, DifferentiatingWarp<Config>>;

}  // namespace treadle::kernels::attention::listed
