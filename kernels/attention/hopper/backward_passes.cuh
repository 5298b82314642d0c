// The memory-bound passes before and after the backward kernel.
#pragma once

#include "attention/functions.cuh"
#include "attention/hopper/backward_preparation.cuh"
#include "attention/hopper/store.cuh"

namespace treadle::kernels::attention::hopper {

/// A block for each block of queries, but for those of LatePreparation.
template <class Config>
struct PrepareBackward {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = BackwardLaunch;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int thread = ptx::thread_index();
    if (ptx::block_index() == 0) {
      if (thread < 2) ptx::store_global(p.order.counter + thread, 0);
      for (int sequence = p.late.first_sequence + thread; sequence < p.late.sequences; sequence += kThreads)
        ptx::store_global(p.late.counts + sequence, 0);
    }
    // From the end, so that what the backward kernel reads first is still in L2.
    const QueryBlock place(p, Config::kQueries, ptx::block_count() - 1 - ptx::block_index(),
                           p.late.workers > 0 ? p.heads_per_item : p.heads);
    Preparation<Config, kThreads>::run(p, place);
  }
};

/// Scales and rounds dQ. Its two warpgroups read the sums as the backward kernel's consumers held them.
template <class Config>
struct FinishQueries {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<BackwardLaunch, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    using Part = QueryPart<Config>;
    constexpr int kQueries = Config::kQueries;
    const BackwardLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const QueryBlock place(p, kQueries, ptx::block_count() - 1 - ptx::block_index(), p.heads);
    const Visibility visible = visibility_of(p, place.batch);
    const int first = place.block * kQueries;
    const int stored = stored_rows(p.d_q, p.queries, visible.queries);
    if (first >= stored) return;

    const int consumer = warpgroup_index();
    typename Part::Sums sums{};
    if (first < visible.queries && visible.keys_of({first, first + kQueries}).size() > 0) {
      const int64_t entry = int64_t(first_block_of<kQueries>(p, place.batch) + place.block) * p.heads + place.head;
      const float scale = evaluate_scalars(params.scalars).score_scale;
#pragma unroll
      for (int quad = 0; quad < Part::kQuads; ++quad) {
        const auto values = load_vector<float, 4>(Part::sums_of(p, entry, consumer), 4 * Part::place_of(quad));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * quad + i] = values[i] * scale;
      }
    }
    const auto staging = SharedAllocator().take<Staged<StagingTile, kBackwardConsumers>>();
    const int feature = Part::first_feature(consumer);
    store_tokens<typename Config::QueryStore>(
        p.d_q, p.features - feature, sums, staging[consumer],
        row_of(p.d_q, place.batch, place.head, 0) + feature * p.d_q.feature_stride, first + Part::first_query(consumer),
        stored);
  }
};

/// Config has the type of the Result, and the kWidth features of a thread.
template <class Config>
struct SumHeads {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kWidth = Config::kWidth;
  using Params = HeadSumProblem;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int sequence = ptx::block_index() / p.blocks_per_sequence;
    const int batch = sequence / p.heads;
    const int head = sequence % p.heads;
    const int64_t index = int64_t(ptx::block_index() % p.blocks_per_sequence) * kThreads + ptx::thread_index();
    const int key = index * kWidth / p.features;
    const int feature = index * kWidth % p.features;
    if (key >= stored_rows(p.result, p.keys, length_of(p.keys, batch))) return;
    const int64_t first = row_of(p.parts, batch, head * p.parts_per_head, key) + feature;
    Vec<float, kWidth> sums{};
#pragma unroll 8
    for (int part = 0; part < p.parts_per_head; ++part)
      sums = apply<function::Add>(sums, load_vector<float, kWidth>(p.parts.data, first + part * p.parts.head_stride));
    const int64_t row = row_of(p.result, batch, head, key);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) store_feature<typename Config::Result>(p.result, row, feature + i, sums[i]);
  }
};

}  // namespace treadle::kernels::attention::hopper
