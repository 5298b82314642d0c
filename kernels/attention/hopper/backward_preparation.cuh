// What the backward kernel needs done for each block of queries before it meets any keys.
#pragma once

#include "attention/hopper/query_sums.cuh"

namespace treadle::kernels::attention::hopper {

struct QueryBlock {
  int batch, block, head;

  /// The index runs over `width` neighbouring heads, then over the blocks of their sequence.
  TREADLE_DEVICE QueryBlock(const BackwardLaunch& p, int queries, uint32_t index, uint32_t width) {
    const uint32_t blocks = ceil_div(p.queries.capacity, queries);
    const uint32_t first_head = index / width / blocks * width;
    head = first_head % p.heads + index % width;
    block = index / width % blocks;
    batch = first_head / p.heads;
  }
};

/// So many threads fill the row terms, the sink's gradient and `first_blocks`, and clear what the backward kernel
/// counts or adds in. Each warp works alone.
template <class Config, int kThreads>
struct Preparation {
  static TREADLE_DEVICE void run(const BackwardLaunch& p, const QueryBlock& place) {
    fill_entry(p, place);
    if constexpr (Config::kFinishesQueries) clear_if_unvisited(p, place);
  }

 private:
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kLanes = max(kThreads / kQueries, 8);  // To a row, so that they read whole lines.
  static constexpr int kRoundRows = kThreads / kLanes, kRounds = kQueries / kRoundRows;

  static TREADLE_DEVICE int thread() { return uint32_t(ptx::thread_index()) % kThreads; }

  static TREADLE_DEVICE void fill_entry(const BackwardLaunch& p, const QueryBlock& place) {
    const int length = length_of(p.queries, place.batch);
    const bool exists = place.block * kQueries < length;
    if (!exists && !p.d_sink.data && place.block > 0) return;
    const int64_t entry = int64_t(locate(p, place) + place.block) * p.heads + place.head;

    const int row = thread() % kLanes * kRoundRows + thread() / kLanes;
    const bool has_row = thread() % kLanes < kRounds;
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
    if constexpr (Config::kIsOrdered) {
      if (thread() < kTurnsPerEntry) ptx::store_global(p.turns + entry * kTurnsPerEntry + thread(), 0);
    }
    // Lists may leave a block with no keys to store it.
    if constexpr (!Config::kIsOrdered || (Config::kHasLists && !Config::kFinishesQueries)) {
      float* sums = QueryPart<Config>::sums_of(p, entry, 0);
#pragma unroll
      for (int i = 0; i < kQueries * Config::kFeatures / 4; i += kThreads)
        store_vector(sums, 4 * (i + thread()), Vec<float, 4>{});
    }
  }

  static TREADLE_DEVICE int locate(const BackwardLaunch& p, const QueryBlock& place) {
    if (!p.first_blocks) return first_block_of<kQueries>(p, place.batch);
    int blocks = 0;
    for (int batch = ptx::lane_index(); batch < place.batch; batch += kWarpThreads)
      blocks += ceil_div(length_of(p.queries, batch), kQueries);
    blocks = ptx::redux_add(blocks);
    if (place.block == 0 && place.head == 0 && thread() == 0) ptx::store_global(p.first_blocks + place.batch, blocks);
    return blocks;
  }

  /// The dQ that no block of keys will store.
  static TREADLE_DEVICE void clear_if_unvisited(const BackwardLaunch& p, const QueryBlock& place) {
    const Visibility visible = visibility_of(p, place.batch);
    const int first = place.block * kQueries;
    if constexpr (Config::kHasLists) {
      const int list = p.lists.start_of(place.batch, place.head / p.block_map.group, 0);
      if (ptx::load_global(p.lists.turns + list + place.block) != BlockLists::kUnmet) return;
    } else if (first < visible.queries && visible.keys_of({first, first + kQueries}).size() > 0) {
      return;
    }
    const int rows = min(stored_rows(p.d_q, p.queries, visible.queries) - first, kQueries);
    using Vector = Vec<typename Config::QueryStore::Element, 8>;
    for (int row = thread() / kLanes; row < rows; row += kRoundRows) {
      const int64_t start = row_of(p.d_q, place.batch, place.head, first + row);
      for (int feature = thread() % kLanes * Vector::kCount; feature < p.features; feature += kLanes * Vector::kCount)
        store_vector(p.d_q.data, start + feature, Vector{});
    }
  }

  /// dO . O. The lanes of a row share one in each round, and the i-th of them keeps that of round i.
  static TREADLE_DEVICE float delta_of_row(const BackwardLaunch& p, const QueryBlock& place, int length) {
    using T = typename Config::Q;
    constexpr int kWidth = 8;
    constexpr int kVectors = Config::kValueFeatures / kWidth / kLanes;
    const int lane = thread() % kLanes, first = place.block * kQueries + thread() / kLanes;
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

/// An SM can read several times its share of the memory's bandwidth. So a few blocks of the backward kernel prepare
/// what the pass left them while the others compute, and then join those.
template <class Config>
struct LatePreparation {
  /// All of a block's threads call this.
  static TREADLE_DEVICE void run(const BackwardLaunch& p, int warpgroups) {
    constexpr int kBatch = 4;  // Blocks of queries that share a release.
    const LateWork& late = p.late;
    if (ptx::block_index() >= late.workers) return;
    const int stride = late.workers * warpgroups, end = late.sequences * late.blocks_per_sequence;
    const int own =
        late.first_sequence * late.blocks_per_sequence + ptx::block_index() * warpgroups + warpgroup_index();
    for (int first = own; first < end; first += kBatch * stride) {
#pragma unroll 1
      for (int index = first; index < min(first + kBatch * stride, end); index += stride)
        Preparation<Config, kWarpgroupThreads>::run(p,
                                                    {p, Config::kQueries, uint32_t(index), uint32_t(p.heads_per_item)});
      ptx::sync_warp();
      const int index = first + ptx::lane_index() * stride;
      if (ptx::lane_index() < kBatch && index < end)
        ptx::reduce_add_release(late.counts + index / late.blocks_per_sequence, 1);
    }
    ptx::sync_block();
  }

  static TREADLE_DEVICE void wait(const BackwardLaunch& p, const KeyTile& tile) {
    const int sequence = tile.batch * p.order.heads + p.item_of_head.quotient(tile.head);
    if (sequence < p.late.first_sequence) return;
    wait_for_turn(p.late.counts + sequence, p.late.blocks_per_sequence * kWarpgroupWarps);
    ptx::fence_proxy_async_global();
  }
};

}  // namespace treadle::kernels::attention::hopper
