// How the backward kernel adds its parts of dQ into the fp32 workspace. With kIsOrdered the first block of keys stores,
// and the others wait for their turns; otherwise the workspace starts as zeros. With kFinishesQueries, which needs the
// order, the last block of keys takes the sums of the others and stores dQ itself.
#pragma once

#include "attention/hopper/backward_schedule.cuh"
#include "primitives/fragment.cuh"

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

  static TREADLE_DEVICE int first_query(int consumer) { return kSplitsQueries ? consumer * kFragmentRows : 0; }
  static TREADLE_DEVICE int first_feature(int consumer) { return kSplitsQueries ? 0 : consumer * kColumns; }

  static TREADLE_DEVICE Quad quad_of(const Sums& sums, int quad) {
    return make_vec<4>([&](int i) { return sums[4 * quad + i]; });
  }
  /// Among the part's quads, in the workspace and in shared memory alike.
  static TREADLE_DEVICE int place_of(int quad, uint32_t thread = thread_in_warpgroup()) {
    return (thread / kWarpThreads * kQuads + quad) * kWarpThreads + thread % kWarpThreads;
  }

  /// Whole lines, however the workspace is aligned.
  static TREADLE_DEVICE float* sums_of(const BackwardLaunch& p, int64_t entry, int consumer) {
    const uint32_t slack = -reinterpret_cast<uint64_t>(p.d_q_sums) % ptx::kLineBytes;
    return p.d_q_sums + slack / 4 + (entry * kBackwardConsumers + consumer) * kElements;
  }
};

TREADLE_DEVICE void wait_for_turn(const int* counter, int turn) {
  while (ptx::load_acquire(counter) < turn) {
  }
}

/// Straight from a consumer's registers, for head sizes that leave no shared memory for query_senders.cuh.
template <class Config, class Walk>
TREADLE_DEVICE void add_query_sums(const BackwardLaunch& p, const typename Walk::Tile& tile, const Walk& walk,
                                   int consumer, const typename QueryPart<Config>::Sums& sums) {
  using Part = QueryPart<Config>;
  const int64_t entry = walk.entry(p, tile);
  int* counter = p.turns + entry * kTurnsPerEntry + consumer * kWarpgroupWarps + warp_in_warpgroup();
  const int turn = Config::kIsOrdered ? walk.template turn<Config::kQueries>(p, tile).earlier : 0;
  auto* quads = reinterpret_cast<typename Part::Quad*>(Part::sums_of(p, entry, consumer)) + Part::place_of(0);
  if (Config::kIsOrdered && turn == 0) {
#pragma unroll
    for (int quad = 0; quad < Part::kQuads; ++quad)
      ptx::store_global(quads + quad * kWarpThreads, Part::quad_of(sums, quad));
  } else {
    if constexpr (Config::kIsOrdered) wait_for_turn(counter, turn);
#pragma unroll
    for (int quad = 0; quad < Part::kQuads; ++quad) {
      const auto values = Part::quad_of(sums, quad);
      ptx::reduce_add(reinterpret_cast<float*>(quads + quad * kWarpThreads), values[0], values[1], values[2],
                      values[3]);
    }
  }
  if constexpr (Config::kIsOrdered) {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::store_release(counter, turn + 1);
    ptx::sync_warp();
  }
}

}  // namespace treadle::kernels::attention::hopper
