// How the Hopper kernel cuts a product into tiles, and where those lie in shared memory.
#pragma once

#include "matmul/planes.cuh"
#include "matmul/scheduler.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::matmul {

using ptx::Major;

enum class Schedule {
  kCooperative,  ///< The consumers share each tile, half of its rows for each.
  kPingPong,     ///< They take tiles in turn, so that one's epilogue runs beside the other's products.
};

/// kLines lines of a factor by one block of depth. With kPanelRows, the panels of an MN-major one overlap.
template <class T, int kLines, Major kMajor, int kPanelRows = 0>
struct FactorTile {
  static constexpr int kDepth = kDepthBytes / sizeof(T);
  static constexpr bool kIsKMajor = kMajor == Major::kK;
  using Shared = Conditional<
      kIsKMajor, SharedTile<T, kLines, kDepth>,
      SharedTile<T, kDepth, kLines, widest_swizzle(kLines * sizeof(T)), (kPanelRows > 0 ? kPanelRows : kDepth)>>;

  template <int kCount>
  static TREADLE_DEVICE auto lines(Shared tile, int first) {
    if constexpr (kIsKMajor)
      return tile.template rows<kCount>(first);
    else
      return tile.template columns<kCount>(first);
  }

  template <int kCount>
  static TREADLE_DEVICE auto operand(Shared tile, int first) {
    const auto part = lines<kCount>(tile, first);
    return wgmma::SharedOperand<decltype(lines<kCount>(tile, first)), kMajor>{part};
  }
};

struct ScaledSummation;

/// What follows from a Config.
template <class Config, int kPanelRowsOfB = 0>
struct Tiling : Config {
  static constexpr bool kIsPingPong = Config::kSchedule == Schedule::kPingPong;
  static constexpr int kTileWarps = kIsPingPong ? kWarpgroupWarps : kConsumerWarps;
  static constexpr int kConsumerRows = kIsPingPong ? Config::kTileRows : Config::kTileRows / kConsumers;
  /// A band is the rows of one wgmma.
  static constexpr int kBands = kConsumerRows / kFragmentRows;
  static constexpr int kBandStride = kFragmentRows;
  static constexpr bool kHasTma = true;
  static constexpr bool kGathers = Config::kGathered >= 0;
  /// Two products of one `a` are computed as one of twice the width.
  static constexpr int kSumColumns = Config::kTileColumns * Config::kProducts;

  using TileA = FactorTile<typename Config::ElementA, Config::kTileRows, Config::kMajorA>;
  using TileB = FactorTile<typename Config::ElementB, kSumColumns, Config::kMajorB, kPanelRowsOfB>;
  static constexpr int kBlockDepth = TileA::kDepth;

  static constexpr bool kHasScales = kIsSame<typename Config::Summation, ScaledSummation>;
  using StageScales = SharedArray<float, kHasScales ? Config::kTileRows + kMaxChunks : 0>;

  using Band = Accumulator<kSumColumns, typename Config::Sum>;
  using Sums = Band[kBands];
  using Tiles = Scheduler<Config::kTileRows, kBlockDepth, Config::kGrouping>;

  static constexpr int kLevels = kPlaneLevels<Config>;
  static TREADLE_DEVICE constexpr int first_plane_of_a(int level) { return max(0, level - Config::kPlanesB + 1); }
  static TREADLE_DEVICE constexpr int pairs_at(int level) {
    return min(level + 1, int{Config::kPlanesA}) - first_plane_of_a(level);
  }
  /// Calls visit(plane of a, plane of b), the deepest level first.
  template <class Visit>
  static TREADLE_DEVICE void for_each_pair(Visit visit) {
#pragma unroll 1
    for (int level = kLevels - 1; level >= 0; --level) {
#pragma unroll 1
      for (int pair = 0; pair < pairs_at(level); ++pair) {
        const int plane_of_a = first_plane_of_a(level) + pair;
        visit(plane_of_a, level - plane_of_a);
      }
    }
  }
  static TREADLE_DEVICE int stages_of(const Work& work) {
    int pairs = 0;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) pairs += pairs_at(level);
    return pairs * work.blocks;
  }
};

/// The stages between the producer and the consumers.
template <class T>
struct Ring {
  Staged<typename T::TileA::Shared, T::kStages> a;
  Staged<typename T::TileB::Shared, T::kStages> b;
  Staged<typename T::StageScales, T::kStages> scales;
  Pipeline<T::kStages, T::kTileWarps, T::kCluster> pipeline;
  uint32_t loader_storage;
  uint32_t moved_a = 0;

  /// Consumer: the next stage, ready for wgmma.
  TREADLE_DEVICE Stage wait() {
    const Stage stage = pipeline.wait();
    if constexpr (T::kGathers) ptx::fence_proxy_async();
    if constexpr (T::Form::kMovesA) moved_a = uniform(places_of_a().load(stage));
    return stage;
  }

  /// Where the stages share their rows of `a`, the loader's storage starts with the address of each one's.
  TREADLE_DEVICE SharedArray<uint32_t, T::kStages> places_of_a() const { return {loader_storage}; }
  /// Of the stage that was waited for last.
  TREADLE_DEVICE auto rows_of_a(int stage) const { return T::Form::kMovesA ? decltype(a[0]){moved_a} : a[stage]; }
};

}  // namespace treadle::kernels::matmul
