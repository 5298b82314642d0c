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

  TREADLE_DEVICE Tally operator+(Tally other) const { return {above + other.above, tied + other.tied}; }
};

template <class Value>
class TopKRow {
 public:
  TREADLE_DEVICE TopKRow(const TopKParams& p, int64_t row)
      : p_(p), row_(row), start_(static_cast<const Value*>(p.values) + row * p.row_stride), columns_(p.columns) {
    if (p.counts) columns_ = min(max(ptx::load_global(p.counts + row * p.count_stride), 0), columns_);
  }

  TREADLE_DEVICE int columns() const { return columns_; }

  /// Of a run of columns. Those past the count are masked.
  template <int kCount>
  TREADLE_DEVICE Vec<uint32_t, kCount> ranks(int first) const {
    constexpr int kAlignment = min<int>(kCount * sizeof(Value), 16);
    const Value* run = start_ + first * p_.column_stride;
    const int left = columns_ - first;
    Vec<Value, kCount> values{};
    if (left > 0 && p_.column_stride == 1 && bit_cast<uint64_t>(run) % kAlignment == 0 && p_.columns - first >= kCount)
      values = load_vector<Value, kCount>(run, 0);
    else if (left > 0)
      values = make_vec<kCount>([&](int i) { return load_element<Value>(run, min(i, left - 1) * p_.column_stride); });
    const auto ranks = make_vec<kCount>([&](int i) { return rank_of_value(convert<float>(values[i])); });
    if (first >= p_.forced.first && left - p_.forced.last >= kCount) return ranks;
    return make_vec<kCount>([&](int i) {
      const uint32_t rank = p_.forced.rank_of(first + i, columns_, ranks[i]);
      return i < left ? rank : kMaskedRank;
    });
  }

  TREADLE_DEVICE void prefetch(int column) const {
    if (column < columns_) ptx::prefetch_l2(start_ + column * p_.column_stride);
  }

  /// A warp stores what it keeps of its lanes' runs of candidates. `before(tally)` takes the warp's tally, and gives
  /// that of all earlier candidates.
  template <int kCount, class Column, class Before>
  TREADLE_DEVICE void keep(Threshold threshold, const Vec<uint32_t, kCount>& ranks, Column column,
                           Before before) const {
    const auto where = [&](auto holds) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits |= holds(ranks[i]) ? 1U << i : 0;
      return bits;
    };
    const uint32_t above = where([&](uint32_t rank) { return rank > threshold.rank; });
    const uint32_t tied = threshold.ties > 0 ? where([&](uint32_t rank) { return rank == threshold.rank; }) : 0;
    // One sum serves both counts.
    const auto unpacked = [](int both) { return Tally{both & 0xFFFF, both >> 16}; };
    const int own = ptx::popc(above) | ptx::popc(tied) << 16, through = sum_through_lane(own);
    Tally earlier = before(unpacked(ptx::shuffle(through, kWarpThreads - 1))) + unpacked(through - own);
    for (uint32_t left = above | tied; left != 0; left &= left - 1) {
      const int i = ptx::popc(~left & (left - 1)), is_above = above >> i & 1;
      if (is_above || earlier.tied < threshold.ties)
        store(earlier.above + min(earlier.tied, threshold.ties), column(i));
      earlier = earlier + Tally{is_above, 1 - is_above};
    }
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
