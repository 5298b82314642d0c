// The k largest values of long rows, in the order of their columns. A block takes a row. A sample gives a bound that a
// few more than k values are likely to pass, and one pass copies those to shared memory. Histograms then find the
// smallest value to keep, a digit at a time. If the sample misleads, they go over the whole row instead.
#pragma once

#include "primitives/shared.cuh"
#include "sparse/top_k_row.cuh"

namespace treadle::kernels {

/// Config: Value, kWarps.
template <class Config>
class TopK {
 public:
  using Params = TopKParams;
  static constexpr int kThreads = Config::kWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = 1024 / kThreads;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    TopK block(p);
    const uint32_t bound = block.row_.columns() > p.room && p.room > 0 ? block.estimate_bound() : kMaskedRank;
    const int passed = p.room > 0 ? block.filter(bound) : 1;
    block.is_filtered_ = passed <= p.room && (passed >= p.k || bound == kMaskedRank);
    block.count_ = block.is_filtered_ ? passed : block.row_.columns();
    block.collect(block.find_threshold(p.k, 32));
  }

 private:
  static constexpr int kDigitBits = 8;
  static constexpr int kBuckets = 1 << kDigitBits;
  static constexpr int kRun = Params::kRunColumns;
  static constexpr int kCandidateRun = 4;
  static_assert(Params::kHistogramBytes == 4 * kBuckets * (32 / kDigitBits));

  TREADLE_DEVICE explicit TopK(const Params& p) : p_(p), row_(p, ptx::block_index()) {}

  /// The sample is a run of columns for each thread.
  TREADLE_DEVICE uint32_t estimate_bound() {
    constexpr int kPreciseBits = 24;
    const int first = int(int64_t{row_.columns() / kRun} * ptx::thread_index() / kThreads) * kRun;
    const auto ranks = row_.template ranks<kRun>(first);
#pragma unroll
    for (int i = 0; i < kRun; ++i) ranks_.store(i * kThreads + ptx::thread_index(), ranks[i]);
    count_ = kRun * kThreads;
    const float expected = float(p_.k) * float(count_) / float(row_.columns());
    const Threshold found = find_threshold(int(Params::with_margin(expected, ptx::sqrt(expected))), kPreciseBits);
    return max(found.rank - (found.ties > 0), kMaskedRank);
  }

  /// Returns how many ranks are above the bound.
  TREADLE_DEVICE int filter(uint32_t bound) {
    Tally total{};
    for (int start = 0; start < row_.columns(); start += kRun * kThreads) {
      const int first = start + kRun * ptx::thread_index();
      const auto ranks = row_.template ranks<kRun>(first);
      row_.prefetch(first + kRun * kThreads);
      int own = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) own += ranks[i] > bound;
      const int through = sum_through_lane(own);
      int place = share_tallies({ptx::shuffle(through, kWarpThreads - 1), 0}, total).above + through - own;
      if (total.above > p_.room) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (ranks[i] <= bound) continue;
        ranks_.store(place, ranks[i]);
        columns_.store(place++, first + i);
      }
    }
    return total.above;
  }

  /// Of a run of candidates.
  TREADLE_DEVICE Vec<uint32_t, kCandidateRun> candidates(int first) const {
    if (!is_filtered_) return row_.template ranks<kCandidateRun>(first);
    using Run = Vec<uint32_t, kCandidateRun>;
    const Run run = first < count_ ? ptx::load_shared<Run>(ranks_.address_of(first)) : Run{};
    return make_vec<kCandidateRun>([&](int i) { return first + i < count_ ? run[i] : kMaskedRank; });
  }
  static TREADLE_DEVICE int first_candidate() { return ptx::thread_index() * kCandidateRun; }

  /// With fewer than 32 bits, the other digits are zeros.
  TREADLE_DEVICE Threshold find_threshold(int k, int bits) const {
    for (int i = ptx::thread_index(); i < Params::kHistogramBytes / 4; i += kThreads) histograms_.store(i, 0);
    ptx::sync_block();
    if (count_ <= k) return {kMaskedRank, 0};
    Threshold found{0, k};  // The digits so far, and how many to keep among the ranks that begin with them.
    for (int known = 0; known < bits; known += kDigitBits) {
      const int shift = 32 - kDigitBits - known, histogram = known / kDigitBits * kBuckets;
      const uint32_t unknown = ~0U >> known;
      for (int first = first_candidate(); first < count_; first += kCandidateRun * kThreads) {
        const auto ranks = candidates(first);
#pragma unroll
        for (int i = 0; i < kCandidateRun; ++i) {
          if ((ranks[i] & ~unknown) == found.rank)
            ptx::atomic_add_shared(histograms_.address_of(histogram + (ranks[i] >> shift) % kBuckets), 1);
        }
      }
      ptx::sync_block();
      const int digit = choose_digit(histogram, found.ties);
      found.rank |= uint32_t(digit) << shift;
      // The whole bucket is kept, so its other digits do not matter.
      if (histograms_.load(histogram + digit) == found.ties && found.rank > kMaskedRank) return {found.rank - 1, 0};
    }
    return found.rank <= kMaskedRank ? Threshold{kMaskedRank, 0} : found;
  }

  /// Each warp goes down the buckets until they hold enough, and takes those that it passes off `wanted`.
  TREADLE_DEVICE int choose_digit(int histogram, int& wanted) const {
    constexpr int kOwn = kBuckets / kWarpThreads;
    const int lowest = kBuckets - kOwn * (ptx::lane_index() + 1);
    Vec<int, kOwn> counts;
#pragma unroll
    for (int i = 0; i < kOwn; i += 4)
      insert(counts, i, ptx::load_shared<Vec<int, 4>>(histograms_.address_of(histogram + lowest + i)));
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) own += counts[i];
    int higher = sum_through_lane(own) - own, digit = kBuckets, passed = 0;
#pragma unroll
    for (int i = kOwn - 1; i >= 0; --i) {
      if (higher < wanted) {
        digit = lowest + i;
        passed = higher;
      }
      higher += counts[i];
    }
    wanted -= ptx::redux_max(passed);
    return ptx::redux_min(digit);
  }

  TREADLE_DEVICE void collect(Threshold threshold) {
    Tally total{};
    for (int start = 0; start < count_; start += kCandidateRun * kThreads) {
      const int first = start + first_candidate();
      const auto column = [&](int i) { return is_filtered_ ? columns_.load(first + i) : first + i; };
      row_.keep(threshold, candidates(first), column, [&](Tally own) { return share_tallies(own, total); });
    }
    row_.pad(total.above + threshold.ties + ptx::thread_index(), kThreads);
  }

  /// Returns the tally of all columns before this warp's. Rounds use two tables in turn, and so need one barrier.
  TREADLE_DEVICE Tally share_tallies(Tally own, Tally& total) {
    const int warp = warp_index();
    const int lane = ptx::lane_index();
    table_ ^= Config::kWarps;
    if (lane == 0) tallies_.store(table_ + warp, own);
    ptx::sync_block();
    const Tally other = lane < Config::kWarps ? tallies_.load(table_ + lane) : Tally{};
    const Tally before{total.above + ptx::redux_add(lane < warp ? other.above : 0),
                       total.tied + ptx::redux_add(lane < warp ? other.tied : 0)};
    total = {total.above + ptx::redux_add(other.above), total.tied + ptx::redux_add(other.tied)};
    return before;
  }

  const Params& p_;
  TopKRow<typename Config::Value> row_;
  bool is_filtered_ = true;  // The candidates are in shared memory. Otherwise they are the whole row.
  int count_ = 0;
  int table_ = 0;
  SharedAllocator shared_;
  SharedArray<int, Params::kHistogramBytes / 4> histograms_ = shared_.take<decltype(histograms_)>();
  SharedArray<Tally, 2 * Config::kWarps> tallies_ = shared_.take<decltype(tallies_)>();
  SharedArray<uint32_t, 0> ranks_ = shared_.take<decltype(ranks_)>();  // These two have `room` entries.
  SharedArray<int, 0> columns_{ranks_.address_of(p_.room)};
};

}  // namespace treadle::kernels
