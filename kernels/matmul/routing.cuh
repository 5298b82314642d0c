// A stable counting sort of tokens' choices by expert. Each warp owns a range of slots and a counter for each expert.
// With several blocks it runs twice: first to count, then to place.
#pragma once

#include "fusion/fusion.cuh"
#include "matmul/params.h"
#include "primitives/shared.cuh"
#include "primitives/threads.cuh"

namespace treadle::kernels::matmul {

/// Config: Choice, Weight.
template <class Config>
class Routing {
 public:
  using Params = RoutingParams;
  static constexpr int kThreads = kRoutingWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    for (int i = ptx::thread_index(); i < kRoutingWarps * buckets(p); i += kThreads) table(p, 0).store(i, 0);
    ptx::sync_block();
    walk<false>(p, [](int, int, int, Weight) {});
    ptx::sync_block();
    for (int bucket = ptx::thread_index(); bucket < buckets(p); bucket += kThreads) combine_counts(p, bucket);
    if (p.only_counts) return;
    ptx::sync_block();
    if (warp_index() == 0) scan_totals(p);
    ptx::sync_block();
    walk<true>(p, [&](int slot, int bucket, int place, Weight weight) {
      const int row = totals(p).load(bucket) + place;
      ptx::store_global(p.slots + row, slot);
      ptx::store_global(p.tokens + row, p.top.quotient(slot));
      ptx::store_global(p.row_weights + row, convert<float>(weight));
      ptx::store_global(p.rows + slot, row);
    });
  }

 private:
  using Weight = typename Config::Weight;
  using Table = SharedArray<int, 0>;

  /// The last is for choices that name no expert.
  static TREADLE_DEVICE int buckets(const Params& p) { return p.experts + 1; }
  static TREADLE_DEVICE Table table(const Params& p, int warp) {
    return {ptx::shared_base() + warp * buckets(p) * int(sizeof(int))};
  }
  static TREADLE_DEVICE Table totals(const Params& p) { return table(p, kRoutingWarps); }

  /// Calls visit(slot, bucket, the bucket's counter, weight) for the warp's slots in order, and counts each.
  template <bool kReadsWeights, class Visit>
  static TREADLE_DEVICE void walk(const Params& p, Visit visit) {
    constexpr int kAtOnce = 4;  // Each batch of loads takes a round trip.
    const int begin = (ptx::block_index() * kRoutingWarps + warp_index()) * p.warp_slots;
    const int end = min(begin + p.warp_slots, p.slot_count);
    for (int first = begin; first < end; first += kAtOnce * kWarpThreads) {
      typename Config::Choice choices[kAtOnce];
      Weight weights[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = min(first + i * kWarpThreads + ptx::lane_index(), end - 1);
        choices[i] = load_element<typename Config::Choice>(p.choices, slot * p.choice_stride);
        if constexpr (kReadsWeights) weights[i] = load_element<Weight>(p.weights, slot * p.weight_stride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kWarpThreads >= end) break;
        const int slot = first + i * kWarpThreads + ptx::lane_index();
        const int bucket = choices[i] >= 0 && choices[i] < p.experts ? int(choices[i]) : p.experts;
        const int place = count(p, bucket, slot < end);
        if (slot < end) visit(slot, bucket, place, weights[i]);
      }
    }
  }

  /// The whole warp calls it. Returns the bucket's counter as it was before this lane.
  static TREADLE_DEVICE int count(const Params& p, int bucket, bool inside) {
    const Table counters = table(p, warp_index());
    const uint32_t peers = ptx::match_any(bucket) & ptx::ballot(inside);
    const int earlier_peers = ptx::popc(peers & ((1U << ptx::lane_index()) - 1));
    const int counted = counters.load(bucket);
    ptx::sync_warp();
    if (inside && earlier_peers == 0) counters.store(bucket, counted + ptx::popc(peers));
    ptx::sync_warp();
    return counted + earlier_peers;
  }

  /// Turns each warp's count into the number of the bucket's slots before that warp's.
  static TREADLE_DEVICE void combine_counts(const Params& p, int bucket) {
    int before = 0;
    int after = 0;
    if (!p.only_counts && p.block_counts != nullptr) {
      constexpr int kAtOnce = 32;  // Each batch of loads takes a round trip.
      for (int first = 0; first < ptx::block_count(); first += kAtOnce) {
        const auto counts = make_vec<kAtOnce>([&](int i) {
          return first + i < ptx::block_count() ? ptx::load_global(p.block_counts + (first + i) * buckets(p) + bucket)
                                                : 0;
        });
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          before += first + i < ptx::block_index() ? counts[i] : 0;
          after += first + i > ptx::block_index() ? counts[i] : 0;
        }
      }
    }
    for (int warp = 0; warp < kRoutingWarps; ++warp) {
      const int count = table(p, warp).load(bucket);
      table(p, warp).store(bucket, before);
      before += count;
    }
    totals(p).store(bucket, before + after);
    if (p.only_counts) ptx::store_global(p.block_counts + ptx::block_index() * buckets(p) + bucket, before);
  }

  /// Turns the totals into first rows.
  static TREADLE_DEVICE void scan_totals(const Params& p) {
    int rows = 0;
    for (int first = 0; first < buckets(p); first += kWarpThreads) {
      const int bucket = first + ptx::lane_index();
      const int total = bucket < buckets(p) ? totals(p).load(bucket) : 0;
      const int end = rows + sum_through_lane(total);
      if (bucket < buckets(p)) {
        totals(p).store(bucket, end - total);
        if (ptx::block_index() == 0) ptx::store_global(p.offsets + bucket, end - total);
      }
      rows = ptx::shuffle(end, kWarpThreads - 1);
    }
  }
};

}  // namespace treadle::kernels::matmul
