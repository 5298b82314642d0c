// The memory-bound passes before and after the backward kernel.
#pragma once

#include "attention/functions.cuh"
#include "attention/hopper/query_sums.cuh"
#include "attention/hopper/store.cuh"

namespace treadle::kernels::attention::hopper {

/// The block of queries that a block of threads has in a pass.
struct QueryBlock {
  int batch, block, head;

  TREADLE_DEVICE QueryBlock(const BackwardLaunch& p, int queries, int index) {
    const int blocks = ceil_div(p.queries.capacity, queries);
    head = index % p.heads;
    block = index / p.heads % blocks;
    batch = index / p.heads / blocks;
  }
};

/// Fills the row terms, the sink's gradient and `first_blocks`, and clears what the backward kernel counts or adds in.
template <class Config>
struct PrepareBackward {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = BackwardLaunch;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int thread = ptx::thread_index();
    // From the end, so that what the backward kernel reads first is still in L2.
    const QueryBlock place(p, kQueries, ptx::block_count() - 1 - ptx::block_index());
    if (ptx::block_index() == 0 && thread < 2) ptx::store_global(p.order.counter + thread, 0);
    if constexpr (Config::kFinishesQueries) clear_if_unvisited(p, place);
    const int length = length_of(p.queries, place.batch);
    const bool exists = place.block * kQueries < length;
    if (!exists && !p.d_sink.data && place.block > 0) return;
    const int64_t entry = int64_t(locate(p, place) + place.block) * p.heads + place.head;

    const int row = thread / kLanes;
    const int query = place.block * kQueries + row;
    float stats = -float_infinity();
    float delta = 0;
    if (Config::kHasSoftmax && query < length) {
      stats = load_feature<float>(p.stats, row_of(p.stats, place.batch, place.head, query));
      delta = partial_delta(p, place, query);
    }
    delta = reduce_lanes<kLanes>(delta, [](float a, float b) { return a + b; });
    if (Config::kHasDStats && stats != -float_infinity())
      delta -= load_feature<float>(p.d_stats, row_of(p.d_stats, place.batch, place.head, query));
    if (stats == -float_infinity()) stats = float_infinity();
    if (thread % kLanes == 0 && p.d_sink.data && query < p.queries.capacity) {
      const float share = -ptx::exp(sink_of(p, place.head) - stats) * delta;
      store_element(p.d_sink.data, row_of(p.d_sink, place.batch, place.head, query), share);
    }
    if (!exists) return;
    if (thread % kLanes == 0) {
      ptx::store_global(p.row_terms + entry * (2 * kQueries) + row, Config::kHasScore ? stats : stats * kLog2E);
      ptx::store_global(p.row_terms + entry * (2 * kQueries) + kQueries + row, delta);
    }
    if constexpr (Config::kIsOrdered) {
      if (thread < kTurnsPerEntry) ptx::store_global(p.turns + entry * kTurnsPerEntry + thread, 0);
    }
    if constexpr (!Config::kIsOrdered || Config::kHasLists) {  // Lists may leave a block with no keys to store it.
      float* sums = QueryPart<Config>::sums_of(p, entry, 0);
#pragma unroll
      for (int i = 0; i < kQueries * Config::kFeatures / 4; i += kThreads)
        store_vector(sums, 4 * (i + thread), Vec<float, 4>{});
    }
  }

 private:
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kLanes = kThreads / kQueries;

  static TREADLE_DEVICE int locate(const Params& p, const QueryBlock& place) {
    if (!p.first_blocks) return first_block_of<kQueries>(p, place.batch);
    int blocks = 0;
    for (int batch = ptx::lane_index(); batch < place.batch; batch += kWarpThreads)
      blocks += ceil_div(length_of(p.queries, batch), kQueries);
    blocks = ptx::redux_add(blocks);
    if (place.block == 0 && place.head == 0 && ptx::thread_index() == 0)
      ptx::store_global(p.first_blocks + place.batch, blocks);
    return blocks;
  }

  /// The dQ that no block of keys will store.
  static TREADLE_DEVICE void clear_if_unvisited(const Params& p, const QueryBlock& place) {
    const Visibility visible = visibility_of(p, place.batch);
    const int first = place.block * kQueries;
    if (first < visible.queries && visible.keys_of({first, first + kQueries}).size() > 0) return;
    const int rows = min(stored_rows(p.d_q, p.queries, visible.queries) - first, kQueries);
    for (int i = ptx::thread_index(); i < rows * p.features; i += kThreads) {
      const int64_t row = row_of(p.d_q, place.batch, place.head, first + i / p.features);
      store_feature<typename Config::QueryStore::Element>(p.d_q, row, i % p.features, 0);
    }
  }

  /// This lane's share of dO . O.
  static TREADLE_DEVICE float partial_delta(const Params& p, const QueryBlock& place, int query) {
    using T = typename Config::Q;
    constexpr int kWidth = 8;
    constexpr int kVectors = Config::kValueFeatures / kWidth / kLanes;
    const int64_t o_row = row_of(p.o, place.batch, place.head, query);
    const int64_t d_o_row = row_of(p.d_o, place.batch, place.head, query);
    Vec<T, kWidth> o[kVectors] = {}, d_o[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int feature = (i * kLanes + ptx::thread_index() % kLanes) * kWidth;
      if (feature >= p.value_features) continue;
      o[i] = load_vector<T, kWidth>(p.o.data, o_row + feature);
      d_o[i] = load_vector<T, kWidth>(p.d_o.data, d_o_row + feature);
    }
    float delta = 0;
#pragma unroll
    for (int i = 0; i < kVectors * kWidth; ++i)
      delta = ptx::fma(widen(o[i / kWidth][i % kWidth]), widen(d_o[i / kWidth][i % kWidth]), delta);
    return delta;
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
    const QueryBlock place(p, kQueries, ptx::block_count() - 1 - ptx::block_index());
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
    Part::store(p, place.batch, place.head, first, stored, consumer, sums, staging[consumer]);
  }
};

/// Config has the type of the Result.
template <class Config>
struct SumHeads {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = HeadSumProblem;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int sequence = ptx::block_index() / p.blocks_per_sequence;
    const int batch = sequence / p.heads;
    const int head = sequence % p.heads;
    const int64_t index = int64_t(ptx::block_index() % p.blocks_per_sequence) * kThreads + ptx::thread_index();
    const int key = index / p.features;
    const int feature = index % p.features;
    if (key >= stored_rows(p.result, p.keys, length_of(p.keys, batch))) return;
    const int64_t first = row_of(p.parts, batch, head * p.parts_per_head, key) + feature;
    float sum = 0;
#pragma unroll 4
    for (int part = 0; part < p.parts_per_head; ++part)
      sum += load_element<float>(p.parts.data, first + part * p.parts.head_stride);
    store_feature<typename Config::Result>(p.result, row_of(p.result, batch, head, key), feature, sum);
  }
};

}  // namespace treadle::kernels::attention::hopper
