// The k largest values of short rows, in the order of their columns. A warp holds a row in registers, and finds the
// smallest value to keep by bisection.
#pragma once

#include "sparse/top_k_row.cuh"

namespace treadle::kernels {

/// Config: Value, and kParts, each of TopKParams::kPartColumns.
template <class Config>
class ShortTopK {
 public:
  using Params = TopKParams;
  static constexpr int kThreads = Params::kShortRowsPerBlock * kWarpThreads;
  static constexpr int kBlocksPerSm = 4;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    const int64_t index = int64_t{ptx::block_index()} * Params::kShortRowsPerBlock + warp_index();
    if (index >= p.rows) return;
    const ShortTopK row(p, index);
    row.collect(row.find_threshold(p.k));
  }

 private:
  static constexpr int kPartRanks = Params::kPartColumns / kWarpThreads;

  TREADLE_DEVICE ShortTopK(const Params& p, int64_t index)
      : row_(p, index), parts_(ceil_div(uniform(row_.columns()), Params::kPartColumns)) {
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
      if (part < parts_) ranks_[part] = row_.template ranks<kPartRanks>(first_column(part));
    }
  }

  static TREADLE_DEVICE int first_column(int part) {
    return part * Params::kPartColumns + kPartRanks * ptx::lane_index();
  }

  template <class Visit>
  TREADLE_DEVICE void for_each_rank(Visit visit) const {
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
      if (part >= parts_) return;
#pragma unroll
      for (int i = 0; i < kPartRanks; ++i) visit(ranks_[part][i]);
    }
  }

  TREADLE_DEVICE int count_above(uint32_t bound) const {
    int count = 0;
    for_each_rank([&](uint32_t rank) { count += rank > bound; });
    return ptx::redux_add(count);
  }

  /// The lanes' largest ranks make good first guesses: at least n ranks reach the nth of them.
  TREADLE_DEVICE Threshold find_threshold(int k) const {
    uint32_t own = kMaskedRank;
    for_each_rank([&](uint32_t rank) { own = max(own, rank); });
    uint32_t high = ptx::redux_max(own), guess = kMaskedRank, next_guess = 0;
    for (int n = 1; n <= k && k <= kWarpThreads; ++n) {
      const uint32_t largest = ptx::redux_max(own);
      if (own == largest) own = kMaskedRank;
      if (n == k / 2) next_guess = largest;
      guess = max(largest - 1, kMaskedRank);
    }
    int count = count_above(guess);
    if (count <= k) return {guess, 0};

    uint32_t low = guess;  // More than k ranks are above it, and `kept` above `high`.
    int kept = 0;
    for (guess = next_guess; high - low > 1; guess = 0) {
      if (guess <= low || guess >= high) guess = low + (high - low) / 2;
      count = count_above(guess);
      if (count == k) return {guess, 0};
      if (count > k) {
        low = guess;
      } else {
        high = guess;
        kept = count;
      }
    }
    return {high, k - kept};
  }

  TREADLE_DEVICE void collect(Threshold threshold) const {
    Tally total{};
    const auto before = [&](Tally part) {
      const Tally earlier = total;
      total = total + part;
      return earlier;
    };
#pragma unroll
    for (int part = 0; part < Config::kParts; ++part) {
      if (part < parts_) row_.keep(threshold, ranks_[part], [&](int i) { return first_column(part) + i; }, before);
    }
    row_.pad(total.above + threshold.ties + ptx::lane_index(), kWarpThreads);
  }

  TopKRow<typename Config::Value> row_;
  int parts_;
  Vec<uint32_t, kPartRanks> ranks_[Config::kParts];
};

}  // namespace treadle::kernels
