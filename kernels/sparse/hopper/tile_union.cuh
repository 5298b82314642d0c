// The frame of the kernels for lists of whole tiles and small groups of heads, which L2's bandwidth would bind if each
// query loaded its own keys. A block takes a run of neighbouring queries, and loads each tile that any of them lists
// once. A warp has 16 heads of one query, and multiplies by mma.sync, so that it can pass over the tiles of the others.
// The last warp merges the lists and loads the tiles.
//
// Config: Element, kFeatures, kValueFeatures, kFillsTiles, kWarps, kStages, and the kRowColumns of a warp's buffer.
#pragma once

#include "attention/hopper/loader.cuh"
#include "attention/hopper/store.cuh"
#include "primitives/mma.cuh"
#include "sparse/hopper/gather.cuh"

namespace treadle::kernels::attention::listed {

/// A warp's products take half a tile at a time, for want of registers.
inline constexpr int kStepKeys = 32;
using StepScores = Accumulator<kStepKeys>;

/// The heads of one query that a warp has. They are its 16 rows of a warpgroup's fragments and tiles.
template <class Config>
struct WarpRows {
  using Buffer = SharedTile<typename Config::Element, kFragmentRows, Config::kRowColumns>;

  HeadTile tile;
  Buffer buffer;

  TREADLE_DEVICE int64_t offset_in(const Tokens& tensor, int row) const {
    return tile.offset_in(tensor, row & (hopper::kWarpRows - 1));
  }

  /// Starts to copy the rows into the buffer, and `arrived` waits for them.
  template <int kColumns>
  TREADLE_DEVICE void request(const Tokens& tensor, int features) const {
    ptx::sync_warp();
    gather<Config>(buffer.template columns<kColumns>(0), tensor, features,
                   offset_in(tensor, looked_up_row<kFragmentRows>()));
    ptx::copy_async_commit();
  }

  template <int kColumns>
  TREADLE_DEVICE auto arrived() const {
    ptx::copy_async_wait<0>();
    ptx::sync_warp();
    return buffer.template columns<kColumns>(0);
  }

  /// The buffer's rows times those of a tile.
  template <class Tile>
  TREADLE_DEVICE StepScores times(Tile keys) const {
    StepScores products{};
    mma::accumulate(products, mma::lines_from(mma::plain(buffer), hopper::kWarpRows * warp_in_warpgroup()),
                    mma::plain(keys));
    return products;
  }

  /// The results pass through the buffer.
  template <class Store, int kColumns>
  TREADLE_DEVICE void store(const Tokens& tensor, int features, const Accumulator<kColumns>& values) const {
    ptx::sync_warp();
    Store::store(tensor, features, values, {buffer.address}, [&](int row) {
      const int64_t offset = offset_in(tensor, row);
      return hopper::StoredRow{offset, offset != kAbsent};
    });
  }
};

template <int kColumns, class T, int kDepth, class B>
TREADLE_DEVICE void add_product(Accumulator<kColumns>& sums, const RegisterOperand<T, kDepth>& a, const B& b) {
  mma::accumulate(sums, [&](int, int step) { return mma::fragment_of(a, step); }, b);
}

TREADLE_DEVICE void mask_from(int key, StepScores& values, float fill) {
  const int room = key - hopper::lane_column();
#pragma unroll
  for (int i = 0; i < values.kRegisters; ++i) values[i] = values.column_offset(i) < room ? values[i] : fill;
}

/// A warp makes a Task for each query, from the Launch, its WarpRows and the Scalars. It calls `start`, then `add` with
/// the keys and values of each step and how many of them count, and then `finish` with the same rows.
template <class Config, class Task>
class TileUnion {
  using Launch = UnionLaunch<typename Task::Problem>;

 public:
  using Params = WithFunctions<Launch, Config>;
  static constexpr int kThreads = Config::kWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    TileUnion block(params.fixed);
    if (ptx::thread_index() == 0) {
      block.ring_.initialize();
      block.list_pipe_.initialize(kConsumers * kWarpThreads);
    }
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    if (block.warp_ == kConsumers)
      block.produce();
    else
      block.consume(evaluate_scalars(params.scalars));
  }

 private:
  using T = typename Config::Element;
  static constexpr int kConsumers = Config::kWarps - 1;
  static constexpr int kKeys = kFragmentRows;

  /// What a stage holds.
  struct alignas(8) Label {
    int first_key;  ///< Negative if the run lists nothing.
    int is_last;    ///< Of its run.
  };

  TREADLE_DEVICE explicit TileUnion(const Launch& p) : p_(p) {}

  TREADLE_DEVICE QueryRun run_at(int index) const {
    BlockDigits digits(index);
    return QueryRun::of(p_, p_.lists, digits, p_.run_queries);
  }

  /// From the last tile down. Each is cut off after the last key that a query which lists it sees.
  TREADLE_DEVICE void produce() {
    for (int index = ptx::block_index(); index < p_.runs; index += ptx::block_count()) {
      const QueryRun run = run_at(index);
      const Stage lists = list_pipe_.wait();
      const auto last_keys = make_vec<kConsumers>([&](int warp) { return lists_[warp].load(ptx::lane_index()); });
      list_pipe_.release(lists);
      // A key that is not below the bound wraps round to a distance that is larger than kAbsent's.
      const auto last_below = [&](int bound) {
        uint32_t distance = bound;
#pragma unroll
        for (int warp = 0; warp < kConsumers; ++warp) distance = min<uint32_t>(distance, bound - 1 - last_keys[warp]);
        return bound - 1 - int(ptx::redux_min(distance));
      };
      int last = last_below(kMaxLength);
      do {
        const int first = last & -kKeys;
        const int next = last_below(max(first, 0));
        const Stage stage = ring_.acquire();
        if (ptx::elect_one()) {
          labels_.store(stage, {first, next == kAbsent});
          ptx::mbarrier_arrive_expect_bytes(stage.full, first < 0 ? 0 : KeyTile::kBytes + ValueTile::kBytes);
          if (first >= 0) {
            hopper::RowRun(p_.key_map, p_.k, run.batch, last + 1).load(keys_[stage], run.key_head, first, stage.full);
            hopper::RowRun(p_.value_map, p_.v, run.batch, last + 1)
                .load(values_[stage], run.key_head, first, stage.full);
          }
        }
        last = next;
      } while (last != kAbsent);
    }
  }

  /// It has no heads if the run has no query for this warp.
  TREADLE_DEVICE HeadTile tile_at(int index) const {
    const QueryRun run = run_at(index);
    const int place = warp_ % p_.run_queries, first = warp_ / p_.run_queries * hopper::kWarpRows;
    const bool exists = first < p_.k.group && run.first_query + place < length_of(p_.queries, run.batch);
    return {run.batch, run.first_query + place, run.key_head * p_.k.group + (exists ? first : 0),
            exists ? min(p_.k.group - first, hopper::kWarpRows) : 0};
  }

  /// What the compiler could work out earlier, it would keep through the main loop, and spill.
  TREADLE_DEVICE WarpRows<Config> rows_at(int index) const {
    auto buffer = buffers_[warp_ / kWarpgroupWarps];
    ptx::pin(buffer.address);
    ptx::pin(index);
    return {tile_at(index), buffer};
  }

  /// Lists go to the producer a run ahead. A lane has the last key that the query sees in one of its tiles.
  TREADLE_DEVICE void publish_list(int index) {
    if (index >= p_.runs) return;
    const HeadTile tile = tile_at(index);
    const Range keys = tile.list(p_, p_.lists).keys_from(ptx::lane_index() * kKeys, kKeys);
    const Stage stage = list_pipe_.acquire();
    lists_[warp_].store(ptx::lane_index(), tile.heads > 0 && keys.size() > 0 ? keys.end - 1 : kAbsent);
    list_pipe_.commit(stage);
  }

  TREADLE_DEVICE void consume(const Scalars& scalars) {
    publish_list(ptx::block_index());
    for (int index = ptx::block_index(); index < p_.runs; index += ptx::block_count()) {
      Task task(p_, rows_at(index), scalars);
      const int own_last = lists_[warp_].load(ptx::lane_index());
      publish_list(index + ptx::block_count());
      task.start();
      Label label;
      do {
        const int stage = ring_.wait();
        label = labels_.load(stage);
        const bool is_listed = own_last != kAbsent && (own_last & -kKeys) == label.first_key;
#pragma unroll 1
        for (int times = ptx::popc(ptx::ballot(is_listed)); times > 0; --times) {
          const int keys = ptx::redux_max(is_listed ? own_last % kKeys + 1 : 0);
#pragma unroll 1
          for (int first = 0; first < keys; first += kStepKeys) {
            task.add(keys_[stage].template rows<kStepKeys>(first), values_[stage].template rows<kStepKeys>(first),
                     keys - first);
          }
        }
        ring_.release(stage);
      } while (!label.is_last);
      task.finish(rows_at(index));
    }
  }

  using KeyTile = SharedTile<T, kKeys, Config::kFeatures>;
  using ValueTile = SharedTile<T, kKeys, Config::kValueFeatures>;
  using Buffers = Staged<typename WarpRows<Config>::Buffer, Config::kWarps / kWarpgroupWarps>;
  using Lists = Staged<SharedArray<int, kMostUnitedTiles>, kConsumers>;
  using Labels = SharedArray<Label, Config::kStages>;
  using Ring = Pipeline<Config::kStages, kConsumers>;
  static_assert(kMostUnitedTiles == kWarpThreads);

  const Launch& p_;
  const int warp_ = warp_index();
  SharedAllocator shared_;
  Buffers buffers_ = shared_.take<Buffers>();
  Staged<KeyTile, Config::kStages> keys_ = shared_.take<decltype(keys_)>();
  Staged<ValueTile, Config::kStages> values_ = shared_.take<decltype(values_)>();
  Lists lists_ = shared_.take<Lists>();
  Labels labels_ = shared_.take<Labels>();
  Ring ring_ = shared_.take<Ring>();
  ThreadPipeline<1, 1> list_pipe_ = shared_.take<ThreadPipeline<1, 1>>();
};

}  // namespace treadle::kernels::attention::listed
