// The producer's side of the main loop: it fills the ring with the blocks of depth of one tile after another.
#pragma once

#include "matmul/gather.cuh"
#include "primitives/tma.cuh"

namespace treadle::kernels::matmul {

/// Factors arrive by TMA, but for one that is gathered. The blocks of a cluster each load half of the factor that they
/// share, for both.
template <class T>
class Loader {
 public:
  static constexpr int kWarps = T::kGathers ? kWarpgroupWarps : 1;
  static constexpr int kArrivals = T::kGathers ? 1 + kWarpgroupThreads : 1;

  TREADLE_DEVICE Loader(const HopperParams& params, int rank) : p_(params), rank_(rank) {}

  TREADLE_DEVICE void prefetch_maps() const {
    if constexpr (kMapsA) ptx::prefetch_tensor_map(p_.a.map);
#pragma unroll
    for (int product = 0; product < kMapsOfB; ++product) ptx::prefetch_tensor_map(p_.b[product].map);
  }

  /// The loader's warps call it.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) const {
    if (T::kGathers || ptx::elect_one()) {
#pragma unroll 1
      for (int level = T::kLevels - 1; level >= 0; --level) {
#pragma unroll 1
        for (int pair = 0; pair < T::pairs_at(level); ++pair) {
          const int plane_of_a = T::first_plane_of_a(level) + pair;
          load_planes(ring, work, plane_of_a, level - plane_of_a, warp);
        }
      }
    }
    ptx::sync_warp();
  }

 private:
  static constexpr bool kMapsA = T::kGathered != Gathered::kA;
  static constexpr int kMapsOfB = T::kGathered == Gathered::kB ? 0 : T::kProducts;
  static constexpr int kMappedBytes =
      (kMapsA ? T::TileA::Shared::kBytes : 0) + (kMapsOfB > 0 ? T::TileB::Shared::kBytes : 0);

  struct Source {
    int line;
    int batch[kMapBatchRank];
    int plane;
    bool is_shared;
  };

  static TREADLE_DEVICE Source source_of(const FactorMap& factor, const Work& work, int line, int plane, int sharers) {
    const bool is_shared = T::kCluster > 1 && sharers > 1;
    // A run of depth is reached through a batch axis that has the stride of depth.
    if constexpr (T::kGrouping == Grouping::kDepth) return {line, {work.origin, 0}, plane, is_shared};
    return {line,
            {factor.batch_axes[0].coordinate(work.batch), factor.batch_axes[1].coordinate(work.batch)},
            plane,
            is_shared};
  }

  template <Major kMajor, class Tile>
  TREADLE_DEVICE void copy(Tile tile, const TensorMap& map, const Source& source, int depth, uint32_t barrier) const {
    const int inner = kMajor == Major::kK ? depth : source.line;
    const int outer = kMajor == Major::kK ? source.line : depth;
    if (source.is_shared) {
      constexpr int kShare = Tile::kRows / T::kCluster;
      tma::load_multicast(tile.template rows<kShare>(rank_ * kShare), map,
                          {inner, outer + rank_ * kShare, source.batch[0], source.batch[1], source.plane}, barrier,
                          (1 << T::kCluster) - 1);
    } else {
      tma::load(tile, map, {inner, outer, source.batch[0], source.batch[1], source.plane}, barrier);
    }
  }

  TREADLE_DEVICE auto start_gather(const Work& work) const {
    if constexpr (T::kGathered == Gathered::kA)
      return RowGather<typename T::TileA>(p_.gather, work, work.row, work.row_end);
    else if constexpr (T::kGathered == Gathered::kB)
      return RowGather<typename T::TileB>(p_.gather, work, work.column, p_.schedule.columns);
    else
      return false;
  }

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b, int warp) const {
    const Source a = source_of(p_.a, work, work.row, plane_of_a, p_.schedule.cluster_columns);
    Source b[T::kProducts];
#pragma unroll
    for (int product = 0; product < kMapsOfB; ++product) {
      b[product] = source_of(p_.b[product], work, work.column, plane_of_b, p_.schedule.cluster_rows);
    }
    [[maybe_unused]] auto gather = start_gather(work);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const int depth = work.first_depth + block * T::kBlockDepth;
      const Stage stage = ring.pipeline.acquire();
      if (!T::kGathers || (warp == 0 && ptx::elect_one())) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, kMappedBytes);
        if constexpr (kMapsA) copy<T::kMajorA>(ring.a[stage], p_.a.map, a, depth, stage.full);
#pragma unroll
        for (int product = 0; product < kMapsOfB; ++product) {
          const auto part = T::TileB::template lines<T::kTileColumns>(ring.b[stage], product * T::kTileColumns);
          copy<T::kMajorB>(part, p_.b[product].map, b[product], depth, stage.full);
        }
      }
      if constexpr (T::kGathered == Gathered::kA) gather.copy(ring.a[stage], depth, stage.full);
      if constexpr (T::kGathered == Gathered::kB) gather.copy(ring.b[stage], depth, stage.full);
    }
  }

  const HopperParams& p_;
  int rank_;
};

}  // namespace treadle::kernels::matmul
