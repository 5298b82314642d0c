// How the backward kernel adds its parts of dQ into the fp32 workspace. In order, the first block of keys stores and
// each later one waits for its turn; otherwise the workspace starts as zeros. With kFinishesQueries, which needs the
// order, the last block of keys takes the sums of the others and stores dQ itself.
#pragma once

#include "attention/hopper/backward_schedule.cuh"
#include "attention/hopper/store.cuh"
#include "primitives/fragment.cuh"
#include "primitives/pipeline.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::attention::hopper {

/// The two consumers share a block of dQ by queries if it has 128 of them, and else by features.
template <class Config>
struct QueryPart {
  static constexpr bool kSplitsQueries = Config::kQueries > kFragmentRows;
  static constexpr int kColumns = kSplitsQueries ? Config::kFeatures : Config::kFeatures / kBackwardConsumers;
  static constexpr int kElements = Config::kQueries * Config::kFeatures / kBackwardConsumers;
  using Sums = Accumulator<kColumns>;
  using Quad = Vec<float, 4>;
  static constexpr int kQuads = Sums::kRegisters / 4;

  static TREADLE_DEVICE Quad quad_of(const Sums& sums, int quad) {
    return make_vec<4>([&](int i) { return sums[4 * quad + i]; });
  }
  /// Among the part's quads, in the workspace and in shared memory alike.
  static TREADLE_DEVICE int place_of(int quad) { return quad * kWarpgroupThreads + thread_in_warpgroup(); }

  static TREADLE_DEVICE float* sums_of(const BackwardLaunch& p, int64_t entry, int consumer) {
    return p.d_q_sums + (entry * kBackwardConsumers + consumer) * kElements;
  }

  /// Into dQ, for the block of queries from `first`, as far as row `end`.
  static TREADLE_DEVICE void store(const BackwardLaunch& p, int batch, int head, int first, int end, int consumer,
                                   const Sums& sums, StagingTile staging) {
    const int first_feature = kSplitsQueries ? 0 : consumer * kColumns;
    store_tokens<typename Config::QueryStore>(p.d_q, p.features - first_feature, sums, staging,
                                              row_of(p.d_q, batch, head, 0) + first_feature * p.d_q.feature_stride,
                                              first + (kSplitsQueries ? consumer * kFragmentRows : 0), end);
  }
};

TREADLE_DEVICE void wait_for_turn(const int* counter, int turn) {
  while (ptx::load_acquire(counter) != turn) {
  }
}

/// Through shared memory, from which a warp of the producer sends each part on with one bulk copy.
template <class Config>
class StagedQuerySums {
  using Part = QueryPart<Config>;
  using Pipe = Pipeline<1, 1>;
  using ReturnPipe = Pipeline<Config::kFinishesQueries ? 1 : 0, kWarpgroupWarps>;
  using Buffer = SharedArray<typename Part::Quad, Part::kElements / 4>;

 public:
  static constexpr bool kHasSender = true;
  static constexpr int kAlignment = Buffer::kAlignment;
  static constexpr int kBarrierBytes = Pipe::kBytes + ReturnPipe::kBytes;
  static constexpr int kBytes = Buffer::kBytes + kBarrierBytes;

  TREADLE_DEVICE explicit StagedQuerySums(uint32_t address)
      : buffer_{address}, pipe_(address + Buffer::kBytes), return_pipe_(address + Buffer::kBytes + Pipe::kBytes) {}

  TREADLE_DEVICE void initialize() const {
    pipe_.initialize(kWarpgroupWarps);
    return_pipe_.initialize();
  }

  /// For the last turn, unless that is also the first. Each thread reads only what its own `add` would overwrite.
  TREADLE_DEVICE void add_earlier_to(typename Part::Sums& sums) {
    const Stage stage = return_pipe_.wait();
#pragma unroll
    for (int quad = 0; quad < Part::kQuads; ++quad) {
      const auto earlier = buffer_.load(Part::place_of(quad));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * quad + i] += earlier[i];
    }
    return_pipe_.release(stage);
  }

  TREADLE_DEVICE void add(const BackwardLaunch&, const KeyTile&, const QueryWalk&, int,
                          const typename Part::Sums& sums) {
    const Stage stage = pipe_.acquire();
#pragma unroll
    for (int quad = 0; quad < Part::kQuads; ++quad) buffer_.store(Part::place_of(quad), Part::quad_of(sums, quad));
    ptx::sync_warp();
    if (ptx::lane_index() == 0) pipe_.commit(stage);
    ptx::sync_warp();
  }

  template <class Walk>
  TREADLE_DEVICE void send(const BackwardLaunch& p, const typename Walk::Tile& tile, const Walk& walk, int consumer) {
    const int64_t entry = walk.entry(p, tile);
    int* counter = p.turns + entry * kTurnsPerEntry + consumer;
    const int turn = Config::kIsOrdered ? walk.template turn<Config::kQueries>(p, tile) : 0;
    if (Config::kIsOrdered && turn > 0) wait_for_turn(counter, turn);
    if constexpr (Config::kFinishesQueries) {
      if (walk.template has_last_turn<Config::kQueries>(p, tile)) {
        if (turn > 0) fetch(Part::sums_of(p, entry, consumer));
        return;
      }
    }
    const Stage stage = pipe_.wait();
    ptx::fence_proxy_async();  // Here, so that the consumer need not wait for its stores to land.
    if (ptx::elect_one()) {
      if constexpr (Config::kIsOrdered) ptx::fence_proxy_async_global();
      if (Config::kIsOrdered && turn == 0)
        ptx::bulk_store(Part::sums_of(p, entry, consumer), buffer_.address, Buffer::kBytes);
      else
        ptx::bulk_reduce_add(Part::sums_of(p, entry, consumer), buffer_.address, Buffer::kBytes);
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
    pipe_.release(stage);
    if (Config::kIsOrdered && ptx::elect_one()) {
      ptx::bulk_wait<0>();
      ptx::fence_proxy_async_global();
      ptx::store_release(counter, turn + 1);
    }
    ptx::sync_warp();
  }

 private:
  TREADLE_DEVICE void fetch(const float* sums) {
    const Stage stage = return_pipe_.acquire();
    if (ptx::elect_one()) {
      ptx::fence_proxy_async_global();
      ptx::mbarrier_arrive_expect_bytes(stage.full, Buffer::kBytes);
      ptx::bulk_load(buffer_.address, sums, Buffer::kBytes, stage.full);
    }
    ptx::sync_warp();
  }

  Buffer buffer_;
  Pipe pipe_;
  ReturnPipe return_pipe_;
};

/// Straight from the consumers' registers, for head sizes that leave no shared memory.
template <class Config>
class DirectQuerySums {
  using Part = QueryPart<Config>;

 public:
  static constexpr bool kHasSender = false;
  static constexpr int kAlignment = 1;
  static constexpr int kBarrierBytes = 0;
  static constexpr int kBytes = 0;

  TREADLE_DEVICE explicit DirectQuerySums(uint32_t) {}

  TREADLE_DEVICE void initialize() const {}

  template <class Walk>
  TREADLE_DEVICE void add(const BackwardLaunch& p, const typename Walk::Tile& tile, const Walk& walk, int consumer,
                          const typename Part::Sums& sums) {
    const int64_t entry = walk.entry(p, tile);
    int* counter = p.turns + entry * kTurnsPerEntry + consumer * kWarpgroupWarps + warp_in_warpgroup();
    const int turn = Config::kIsOrdered ? walk.template turn<Config::kQueries>(p, tile) : 0;
    auto* quads = reinterpret_cast<typename Part::Quad*>(Part::sums_of(p, entry, consumer)) + Part::place_of(0);
    if (Config::kIsOrdered && turn == 0) {
#pragma unroll
      for (int quad = 0; quad < Part::kQuads; ++quad)
        ptx::store_global(quads + quad * kWarpgroupThreads, Part::quad_of(sums, quad));
    } else {
      if constexpr (Config::kIsOrdered) wait_for_turn(counter, turn);
#pragma unroll
      for (int quad = 0; quad < Part::kQuads; ++quad) {
        const auto values = Part::quad_of(sums, quad);
        ptx::reduce_add(reinterpret_cast<float*>(quads + quad * kWarpgroupThreads), values[0], values[1], values[2],
                        values[3]);
      }
    }
    if constexpr (Config::kIsOrdered) {
      ptx::sync_warp();
      if (ptx::lane_index() == 0) ptx::store_release(counter, turn + 1);
      ptx::sync_warp();
    }
  }
};

}  // namespace treadle::kernels::attention::hopper
