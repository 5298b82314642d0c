// What both kernels of top_k know of a row.
#pragma once

#include "fusion/fusion.cuh"
#include "primitives/threads.cuh"
#include "sparse/params.h"
#include "sparse/rank.h"

namespace treadle::kernels {

/// All ranks above `rank` are kept, and the first `ties` that equal it.
struct Threshold {
  uint32_t rank;
  int ties;
};

/// Of some columns: how many are above a threshold's rank, and how many equal it.
struct alignas(8) Tally {
  int above, tied;
};

template <class Value>
class TopKRow {
 public:
  TREADLE_DEVICE TopKRow(const TopKParams& p, int64_t row)
      : p_(p), row_(row), start_(static_cast<const Value*>(p.values) + row * p.row_stride), columns_(p.columns) {
    if (p.counts) columns_ = min(max(ptx::load_global(p.counts + row * p.count_stride), 0), columns_);
  }

  TREADLE_DEVICE int columns() const { return columns_; }

  /// Of the columns `step` apart from `first`. Those that do not exist are masked.
  template <int kCount>
  TREADLE_DEVICE Vec<uint32_t, kCount> ranks(int first, int step) const {
    constexpr int kVectorBytes = 16;
    const Value* next = start_ + first * p_.column_stride;
    Vec<Value, kCount> values{};
    if (step == 1 && p_.column_stride == 1 && bit_cast<uint64_t>(next) % kVectorBytes == 0 &&
        first + kCount <= columns_) {
      values = load_vector<Value, kCount>(next, 0);
    } else {
      values = make_vec<kCount>([&](int i) {
        return i * step < columns_ - first ? load_element<Value>(next, i * step * p_.column_stride) : Value{};
      });
    }
    auto ranks = make_vec<kCount>([&](int i) { return rank_of_value(convert<float>(values[i])); });
    if (first < p_.forced.first || (kCount - 1) * step >= columns_ - p_.forced.last - first) {
      ranks = make_vec<kCount>([&](int i) {
        return i * step < columns_ - first ? p_.forced.rank_of(first + i * step, columns_, ranks[i]) : kMaskedRank;
      });
    }
    return ranks;
  }

  TREADLE_DEVICE void prefetch(int column) const {
    if (column < columns_) ptx::prefetch_l2(start_ + column * p_.column_stride);
  }

  /// A warp stores what it keeps of 32 neighbouring candidates. `before` counts all earlier ones, and then these too.
  TREADLE_DEVICE void keep(Threshold threshold, uint32_t rank, int column, Tally& before) const {
    const uint32_t earlier_lanes = (1U << ptx::lane_index()) - 1;
    const uint32_t above = ptx::ballot(rank > threshold.rank);
    const uint32_t tied = threshold.ties > 0 ? ptx::ballot(rank == threshold.rank) : 0;
    if ((above | tied) == 0) return;
    const int ties = before.tied + ptx::popc(tied & earlier_lanes);
    if (rank > threshold.rank || (rank == threshold.rank && ties < threshold.ties))
      store(before.above + ptx::popc(above & earlier_lanes) + min(ties, threshold.ties), column);
    before = {before.above + ptx::popc(above), before.tied + ptx::popc(tied)};
  }

  TREADLE_DEVICE void pad(int first, int step) const {
    for (int place = first; place < p_.k; place += step) store(place, -1);
  }

 private:
  TREADLE_DEVICE void store(int place, int column) const {
    ptx::store_global(p_.chosen_indices + row_ * p_.k + place, column);
    if (!p_.chosen_values) return;
    const float value =
        column < 0 ? -float_infinity() : convert<float>(load_element<Value>(start_, column * p_.column_stride));
    ptx::store_global(p_.chosen_values + row_ * p_.k + place, value);
  }

  const TopKParams& p_;
  int64_t row_;
  const Value* start_;
  int columns_;
};

}  // namespace treadle::kernels
