// The k largest values of each row, in the order of their columns. A block takes a row. It finds the smallest value to
// keep one digit at a time, by histograms, and then collects what is above that.
#pragma once

#include "fusion/fusion.cuh"
#include "primitives/shared.cuh"
#include "primitives/threads.cuh"
#include "sparse/params.h"
#include "sparse/rank.h"

namespace treadle::kernels {

/// Config: Value, kWarps, kDigitBits.
template <class Config>
class TopK {
 public:
  using Params = TopKParams;
  static constexpr int kThreads = Config::kWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    const TopK row(p);
    row.collect(row.find_threshold());
  }

 private:
  static constexpr int kBuckets = 1 << Config::kDigitBits;
  static constexpr int kInFlight = Config::kWarps == 1 ? 4 : 8;

  /// All ranks above `rank` are kept, and the first `ties` that equal it.
  struct alignas(8) Threshold {
    uint32_t rank;
    int ties;
  };
  struct alignas(8) Tally {
    int above, tied;
  };

  TREADLE_DEVICE explicit TopK(const Params& p) : p_(p), row_(ptx::block_index()), columns_(p.columns) {
    if (p.counts) columns_ = min(max(ptx::load_global(p.counts + row_ * p.count_stride), 0), columns_);
  }

  TREADLE_DEVICE float value_at(int column) const {
    if (column >= columns_) return -float_infinity();
    return convert<float>(
        load_element<typename Config::Value>(p_.values, row_ * p_.row_stride + column * p_.column_stride));
  }

  TREADLE_DEVICE Threshold find_threshold() const {
    if (columns_ <= p_.k) return {kMaskedRank, 0};
    Threshold found{0, p_.k};  // The digits so far, and how many to keep among the ranks that begin with them.
    for (int known = 0; known < 32; known += Config::kDigitBits) {
      const int shift = max(32 - known - Config::kDigitBits, 0);
      const uint32_t unknown = ~0U >> known;
      count_digits(found.rank, unknown, shift);
      if (warp_index() == 0) choose_digit(found, shift);
      ptx::sync_block();
      found = decision_.load(0);
      // The whole bucket is kept, so its other digits do not matter.
      const bool is_done = histogram_.load((found.rank & unknown) >> shift) == found.ties;
      if (is_done && found.rank > kMaskedRank) return {found.rank - 1, 0};
      ptx::sync_block();
    }
    return {found.rank, found.rank == kMaskedRank ? 0 : found.ties};
  }

  TREADLE_DEVICE void count_digits(uint32_t prefix, uint32_t unknown, int shift) const {
    for (int bucket = ptx::thread_index(); bucket < kBuckets; bucket += kThreads) histogram_.store(bucket, 0);
    ptx::sync_block();
    for (int first = ptx::thread_index(); first < columns_; first += kInFlight * kThreads) {
      const auto values = make_vec<kInFlight>([&](int i) { return value_at(first + i * kThreads); });
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t rank = rank_of_value(values[i]);
        if (first + i * kThreads < columns_ && (rank & ~unknown) == prefix)
          ptx::atomic_add_shared(histogram_.address_of((rank & unknown) >> shift), 1);
      }
    }
    ptx::sync_block();
  }

  /// One warp goes down the buckets until they hold enough.
  TREADLE_DEVICE void choose_digit(Threshold found, int shift) const {
    for (int top = kBuckets - 1; found.ties > 0; top -= kWarpThreads) {
      const int bucket = top - ptx::lane_index();
      const int count = histogram_.load(bucket);
      const int through = sum_through_lane(count);
      if (through >= found.ties && through - count < found.ties)
        decision_.store(0, {found.rank | uint32_t(bucket) << shift, found.ties - (through - count)});
      found.ties -= ptx::shuffle(through, kWarpThreads - 1);
    }
  }

  TREADLE_DEVICE void collect(Threshold threshold) const {
    constexpr int kWarpColumns = kInFlight * kWarpThreads;
    const int warp = warp_index();
    const int lane = ptx::lane_index();
    const uint32_t earlier_lanes = (1U << lane) - 1;
    Tally total{};
    for (int start = 0, round = 0; start < columns_; start += Config::kWarps * kWarpColumns, ++round) {
      const int first = start + warp * kWarpColumns + lane;
      const auto values = make_vec<kInFlight>([&](int i) { return value_at(first + i * kWarpThreads); });
      uint32_t above[kInFlight], tied[kInFlight];
      Tally own{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        above[i] = ptx::ballot(rank_of_value(values[i]) > threshold.rank);
        tied[i] = ptx::ballot(rank_of_value(values[i]) == threshold.rank);
        own = {own.above + ptx::popc(above[i]), own.tied + ptx::popc(tied[i])};
      }
      Tally before = share_tallies(own, round, total);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int ties = before.tied + ptx::popc(tied[i] & earlier_lanes);
        const int place = before.above + ptx::popc(above[i] & earlier_lanes) + min(ties, threshold.ties);
        if (above[i] >> lane & 1 || (tied[i] >> lane & 1 && ties < threshold.ties))
          store(place, first + i * kWarpThreads, values[i]);
        before = {before.above + ptx::popc(above[i]), before.tied + ptx::popc(tied[i])};
      }
    }
    for (int place = total.above + threshold.ties + ptx::thread_index(); place < p_.k; place += kThreads)
      store(place, -1, -float_infinity());
  }

  /// Returns the tally of all columns before this warp's. Rounds use two tables in turn, and so need one barrier.
  TREADLE_DEVICE Tally share_tallies(Tally own, int round, Tally& total) const {
    const int warp = warp_index();
    const int lane = ptx::lane_index();
    const int table = round % 2 * Config::kWarps;
    if (lane == 0) tallies_.store(table + warp, own);
    ptx::sync_block();
    const Tally other = lane < Config::kWarps ? tallies_.load(table + lane) : Tally{};
    const Tally before{total.above + ptx::redux_add(lane < warp ? other.above : 0),
                       total.tied + ptx::redux_add(lane < warp ? other.tied : 0)};
    total = {total.above + ptx::redux_add(other.above), total.tied + ptx::redux_add(other.tied)};
    return before;
  }

  TREADLE_DEVICE void store(int place, int column, float value) const {
    ptx::store_global(p_.chosen_indices + row_ * p_.k + place, column);
    if (p_.chosen_values) ptx::store_global(p_.chosen_values + row_ * p_.k + place, value);
  }

  const Params& p_;
  int64_t row_;
  int columns_;
  SharedAllocator shared_;
  SharedArray<int, kBuckets> histogram_ = shared_.take<SharedArray<int, kBuckets>>();
  SharedArray<Tally, 2 * Config::kWarps> tallies_ = shared_.take<SharedArray<Tally, 2 * Config::kWarps>>();
  SharedArray<Threshold, 1> decision_ = shared_.take<SharedArray<Threshold, 1>>();
};

}  // namespace treadle::kernels
