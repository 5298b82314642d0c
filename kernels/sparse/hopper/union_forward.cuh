// The forward pass in the frame of tile_union.cuh. Config also has OutputStore.
#pragma once

#include "sparse/hopper/row_totals.cuh"
#include "sparse/hopper/tile_union.cuh"

namespace treadle::kernels::attention::listed {

template <class Config>
class AttendingWarp {
 public:
  using Problem = ListForward;

  TREADLE_DEVICE AttendingWarp(const Problem& p, WarpRows<Config> rows, const Scalars& scalars)
      : p_(p), rows_(rows), scalars_(scalars) {
    rows_.template request<Config::kFeatures>(p.q, p.features);
  }

  TREADLE_DEVICE void start() const { rows_.template arrived<Config::kFeatures>(); }

  template <class Keys, class Values>
  TREADLE_DEVICE void add(Keys keys, Values values, int count) {
    StepScores scores = rows_.times(keys);
    apply_sign(scores, scalars_);
    if (count < kStepKeys) mask_from(count, scores, -float_infinity());
    RegisterOperand<T, kStepKeys> probabilities;
    softmax_.add(scores, exponent_of(scalars_), !has_keys_, p_.has_row_maxima, probabilities, sums_,
                 [](int, const hopper::Patch& powers) { return powers; });
    has_keys_ = true;
    add_product(sums_, probabilities, mma::transposed(values));
  }

  TREADLE_DEVICE void finish(const WarpRows<Config>& rows) {
    RowSoftmax total = softmax_.total(exponent_of(scalars_).to_log2);
    if (!has_keys_) total.max = -float_infinity();
    const int head = totalled_row() % hopper::kWarpRows;
    const Row row{rows.tile.batch, rows.tile.first_head + head, rows.tile.query};
    scale_rows(sums_, both_rows(head < rows.tile.heads ? finish_row(p_, row, total, scalars_) : 0));
    rows.template store<typename Config::OutputStore>(p_.o, p_.value_features, sums_);
  }

 private:
  using T = typename Config::Element;

  const Problem& p_;
  const WarpRows<Config> rows_;
  const Scalars& scalars_;
  Accumulator<Config::kValueFeatures> sums_{};
  hopper::OnlineSoftmax<T, kStepKeys> softmax_;
  bool has_keys_ = false;
};

template <class Config>
using UnionForward = TileUnion<Config, AttendingWarp<Config>>;

}  // namespace treadle::kernels::attention::listed
