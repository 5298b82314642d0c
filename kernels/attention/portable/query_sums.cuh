// How the portable backward kernel adds up dQ in the fp32 workspace, and the pass that reads it from there.
#pragma once

#include "attention/hopper/backward_passes.cuh"
#include "attention/portable/tokens.cuh"

namespace treadle::kernels::attention::portable {

/// One warp's part of a block of dQ: 16 queries by some of the features.
template <class Config>
struct QueryPart {
  static constexpr int kThreads = Config::kKeys / kWarpRows * kWarpThreads;
  static constexpr int kRowWarps = Config::kQueries / kWarpRows;
  static constexpr int kColumns = Config::kFeatures * kRowWarps * kWarpThreads / kThreads;
  using Sums = Accumulator<kColumns>;

  static TREADLE_DEVICE int warp() { return mma::fresh_thread_index() / kWarpThreads; }
  static TREADLE_DEVICE int first_query() { return warp() % kRowWarps * kWarpRows; }
  static TREADLE_DEVICE int first_feature() { return warp() / kRowWarps * kColumns; }

  /// This thread's, which lie kThreads apart. Atomics move one word for each lane, so a warp's words are neighbours.
  static TREADLE_DEVICE float* sums_of(const BackwardLaunch& p, int64_t entry) {
    return p.d_q_sums + entry * (Config::kQueries * Config::kFeatures) + mma::fresh_thread_index();
  }

  /// In order, the first block of keys stores and each later one waits for its turn; otherwise the workspace starts as
  /// zeros.
  static TREADLE_DEVICE void add(const BackwardLaunch& p, int64_t entry, int turn, const Sums& sums) {
    int* counter = p.turns + entry * kTurnsPerEntry + warp();
    float* own = sums_of(p, entry);
    if (Config::kIsOrdered && turn == 0) {
#pragma unroll
      for (int i = 0; i < Sums::kRegisters; ++i) ptx::store_global(own + i * kThreads, sums[i]);
    } else {
      if constexpr (Config::kIsOrdered) wait_for_turn(counter, turn);
#pragma unroll
      for (int i = 0; i < Sums::kRegisters; ++i) ptx::atomic_add(own + i * kThreads, sums[i]);
    }
    if constexpr (Config::kIsOrdered) {
      ptx::sync_warp();
      if (ptx::lane_index() == 0) ptx::store_release(counter, turn + 1);
      ptx::sync_warp();
    }
  }
};

/// Scales and rounds dQ. Each thread reads the sums that the same thread of the backward kernel added.
template <class Config>
struct FinishQueries {
  using Part = QueryPart<Config>;
  static constexpr int kThreads = Part::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<BackwardLaunch, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    constexpr int kQueries = Config::kQueries;
    const BackwardLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const QueryBlock place(p, kQueries, ptx::block_index());
    const Visibility visible = visibility_of(p, place.batch);
    const int first = place.block * kQueries;

    typename Part::Sums sums{};
    if (first < visible.queries && visible.keys_of({first, first + kQueries}).size() > 0) {
      const int64_t entry = int64_t(first_block_of<kQueries>(p, place.batch) + place.block) * p.heads + place.head;
      const float* own = Part::sums_of(p, entry);
      const float scale = evaluate_scalars(params.scalars).score_scale;
#pragma unroll
      for (int i = 0; i < sums.kRegisters; ++i) sums[i] = ptx::load_global(own + i * kThreads) * scale;
    }
    // A store counts rows from the warpgroup's first.
    store_tokens<typename Config::QueryStore>(
        p.d_q, p.features - Part::first_feature(), sums, {},
        row_of(p.d_q, place.batch, place.head, 0) + Part::first_feature() * p.d_q.feature_stride,
        first + Part::first_query() - kWarpRows * warp_in_warpgroup(), stored_rows(p.d_q, p.queries, visible.queries));
  }
};

}  // namespace treadle::kernels::attention::portable
