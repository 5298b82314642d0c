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

/// Fills the row terms, the sink's gradient, `first_blocks` and the ListedOrder, and starts what the backward kernel
/// counts or adds in.
template <class Config>
struct PrepareBackward {
  static constexpr int kThreads = kPassThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = BackwardLaunch;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    // From the end, so that what the backward kernel reads first is still in L2.
    const QueryBlock place(p, kQueries, ptx::block_count() - 1 - ptx::block_index());
    if (ptx::block_index() == 0 && ptx::thread_index() < 2) ptx::store_global(p.order.counter + ptx::thread_index(), 0);
    if constexpr (Config::kChoosesOrder) {
      if (ptx::block_index() == 0 && warp_index() == 0) choose_order(p);
    }
    fill_entry(p, place);
    if constexpr (Config::kFinishesQueries) clear_if_unvisited(p, place);
  }

 private:
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kLanes = max(kThreads / kQueries, 8);  // To a row, so that they read whole lines.
  static constexpr int kRoundRows = kThreads / kLanes, kRounds = kQueries / kRoundRows;

  static TREADLE_DEVICE void fill_entry(const Params& p, const QueryBlock& place) {
    const int length = length_of(p.queries, place.batch);
    const bool exists = place.block * kQueries < length;
    if (!exists && !p.d_sink.data && place.block > 0) return;
    const int64_t entry = int64_t(locate(p, place) + place.block) * p.heads + place.head;

    const int row = ptx::thread_index() % kLanes * kRoundRows + ptx::thread_index() / kLanes;
    const bool has_row = ptx::thread_index() % kLanes < kRounds;
    const int query = place.block * kQueries + row;
    float stats = -float_infinity();
    if (Config::kHasSoftmax && has_row && query < length)
      stats = load_feature<float>(p.stats, row_of(p.stats, place.batch, place.head, query));
    float delta = Config::kHasSoftmax ? delta_of_row(p, place, length) : 0;
    if (Config::kHasDStats && stats != -float_infinity())
      delta -= load_feature<float>(p.d_stats, row_of(p.d_stats, place.batch, place.head, query));
    if (stats == -float_infinity()) stats = float_infinity();
    if (has_row && p.d_sink.data && query < p.queries.capacity) {
      const float share = -ptx::exp(sink_of(p, place.head) - stats) * delta;
      store_element(p.d_sink.data, row_of(p.d_sink, place.batch, place.head, query), share);
    }
    if (!exists) return;
    if (has_row) {
      ptx::store_global(p.row_terms + entry * (2 * kQueries) + row, Config::kHasScore ? stats : stats * kLog2E);
      ptx::store_global(p.row_terms + entry * (2 * kQueries) + kQueries + row, delta);
    }
    if (const int counter = ptx::thread_index(); Config::kIsOrdered && counter < kTurnsPerEntry) {
      const bool has_tickets = Config::kChoosesOrder && counter == kTicketCounter;
      const int all_tickets = has_tickets ? meeting_of(p, place.batch, place.head, place.block).tiles : 0;
      ptx::store_global(p.turns + entry * kTurnsPerEntry + counter, all_tickets << kTicketBits);
    }
    // Lists may leave a block with no keys to store it.
    if constexpr (!Config::kIsOrdered || (Config::kHasLists && !Config::kFinishesQueries)) {
      float* sums = QueryPart<Config>::sums_of(p, entry, 0);
#pragma unroll
      for (int i = 0; i < kQueries * Config::kFeatures / 4; i += kThreads)
        store_vector(sums, 4 * (i + ptx::thread_index()), Vec<float, 4>{});
    }
  }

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

  static TREADLE_DEVICE Meeting meeting_of(const Params& p, int batch, int head, int block) {
    return Meeting::unpacked(ptx::load_global(p.lists.meetings_of(batch, head / p.block_map.group, block)));
  }

  /// A warp judges all the lists by those of the first head of the first sequence. Either order is right for any.
  static TREADLE_DEVICE void choose_order(const Params& p) {
    const int blocks = ceil_div(p.queries.capacity, kQueries);
    int steps = 0, gaps = 0;
#pragma unroll 8
    for (int block = ptx::lane_index(); block < blocks; block += kWarpThreads) {
      const Meeting meeting = meeting_of(p, 0, 0, block);
      steps += meeting.tiles;
      gaps += meeting.has_gaps;
    }
    const bool is_too_short_to_tell = length_of(p.keys, 0) < p.keys.capacity / 2;
    const bool draws_tickets = ptx::redux_add(gaps) > 0 || is_too_short_to_tell;
    const float mean_steps = float(ptx::redux_add(steps)) * p.heads_per_item / p.items.key_tiles + 1;
    // Scattered tiles have no predecessor to trail, and the first sequence says little of others of other lengths.
    const ItemOrder order = draws_tickets || p.items.has_lengths ? p.order : p.items.order(mean_steps);
    if (ptx::lane_index() == 0)
      ptx::store_global(p.listed_order, ListedOrder{order.section, order.tail, order.train, draws_tickets});
  }

  /// The dQ that no block of keys will store.
  static TREADLE_DEVICE void clear_if_unvisited(const Params& p, const QueryBlock& place) {
    const Visibility visible = visibility_of(p, place.batch);
    const int first = place.block * kQueries;
    if constexpr (Config::kHasLists) {
      if (meeting_of(p, place.batch, place.head, place.block).tiles > 0) return;
    } else if (first < visible.queries && visible.keys_of({first, first + kQueries}).size() > 0) {
      return;
    }
    const int rows = min(stored_rows(p.d_q, p.queries, visible.queries) - first, kQueries);
    using Vector = Vec<typename Config::QueryStore::Element, 8>;
    for (int row = ptx::thread_index() / kLanes; row < rows; row += kRoundRows) {
      const int64_t start = row_of(p.d_q, place.batch, place.head, first + row);
      for (int feature = ptx::thread_index() % kLanes * Vector::kCount; feature < p.features;
           feature += kLanes * Vector::kCount)
        store_vector(p.d_q.data, start + feature, Vector{});
    }
  }

  /// dO . O. The lanes of a row share one in each round, and the i-th of them keeps that of round i.
  static TREADLE_DEVICE float delta_of_row(const Params& p, const QueryBlock& place, int length) {
    using T = typename Config::Q;
    constexpr int kWidth = 8;
    constexpr int kVectors = Config::kValueFeatures / kWidth / kLanes;
    const int lane = ptx::thread_index() % kLanes, first = place.block * kQueries + ptx::thread_index() / kLanes;
    const int64_t o_row = row_of(p.o, place.batch, place.head, first);
    const int64_t d_o_row = row_of(p.d_o, place.batch, place.head, first);
    Vec<T, kWidth> o[kRounds][kVectors] = {}, d_o[kRounds][kVectors] = {};
#pragma unroll
    for (int i = 0; i < kRounds * kVectors; ++i) {
      const int round = i / kVectors, feature = (i % kVectors * kLanes + lane) * kWidth, row = round * kRoundRows;
      if (feature >= p.value_features || first + row >= length) continue;
      o[round][i % kVectors] = load_vector<T, kWidth>(p.o.data, o_row + row * p.o.token_stride + feature);
      d_o[round][i % kVectors] = load_vector<T, kWidth>(p.d_o.data, d_o_row + row * p.d_o.token_stride + feature);
    }
    float own = 0;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      float delta = 0;
#pragma unroll
      for (int i = 0; i < kVectors * kWidth; ++i)
        delta = ptx::fma(widen(o[round][i / kWidth][i % kWidth]), widen(d_o[round][i / kWidth][i % kWidth]), delta);
      delta = reduce_lanes<kLanes>(delta, [](float a, float b) { return a + b; });
      if (lane == round) own = delta;
    }
    return own;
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
