// The producer's side of the main loop: it fills the ring with the blocks of depth of one tile after another.
#pragma once

#include "matmul/gather.cuh"
#include "matmul/scales.cuh"
#include "primitives/tma.cuh"

namespace treadle::kernels::matmul {

/// Factors arrive by TMA, unless `a` is gathered. The blocks of a cluster each load half of the factor that they share,
/// for both.
template <class T>
class Loader {
 public:
  static constexpr int kWarps = T::kGathers ? kWarpgroupWarps : 1;
  /// Threads that copy, and arrive on each stage's barrier, beside the one that issues TMA.
  static constexpr int kCopiers = T::kGathers || T::kHasScales ? kWarps * kWarpThreads : 0;

  TREADLE_DEVICE Loader(const HopperParams& params, int rank) : p_(params), rank_(rank) {}

  TREADLE_DEVICE void prefetch_maps() const {
#pragma unroll
    for (int factor = kFirstMapped; factor < kFactors; ++factor) ptx::prefetch_tensor_map(p_.factor_maps[factor][0]);
#pragma unroll
    for (int factor = kFirstMapped; factor < kFactors; ++factor) {
      if (side_of(factor).edge_lines > 0) ptx::prefetch_tensor_map(p_.factor_maps[factor][1]);
    }
  }

  /// The loader's warps call it. They stay together, so that what TMA is given lives in uniform registers.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) const {
#pragma unroll 1
    for (int level = T::kLevels - 1; level >= 0; --level) {
#pragma unroll 1
      for (int pair = 0; pair < T::pairs_at(level); ++pair) {
        const int plane_of_a = T::first_plane_of_a(level) + pair;
        load_planes(ring, work, plane_of_a, level - plane_of_a, warp);
      }
    }
  }

 private:
  static constexpr int kFirstMapped = T::kGathers ? 1 : 0;
  static constexpr int kFactors = 1 + T::kProducts;

  struct Source {
    const TensorMap* map;
    int line, lines;
    int batch[kMapBatchRank];
    int plane;
    bool is_shared;
  };

  TREADLE_DEVICE const SideParams& side_of(int factor) const { return p_.sides[min(factor, 1)]; }

  TREADLE_DEVICE Source source_of(int factor, const Work& work, int plane) const {
    const SideParams& side = side_of(factor);
    const int line = factor == 0 ? work.row : work.column;
    const bool is_edge = side.edge_lines > 0 && line >= side.first_edge_line;
    const BatchAxis* axes = p_.factor_batch_axes[factor];
    // A run of depth is reached through a batch axis that has the stride of depth.
    constexpr bool kIsRun = T::kGrouping == Grouping::kDepth;
    return {&p_.factor_maps[factor][is_edge],
            line,
            is_edge ? side.edge_lines : side.lines,
            {kIsRun ? work.origin : axes[0].coordinate(work.batch), kIsRun ? 0 : axes[1].coordinate(work.batch)},
            plane,
            T::kCluster > 1 && (factor == 0 ? p_.schedule.cluster_columns : p_.schedule.cluster_rows) > 1};
  }

  template <Major kMajor, class Tile>
  TREADLE_DEVICE void copy(Tile tile, const Source& source, int depth, uint32_t barrier) const {
    constexpr bool kIsKMajor = kMajor == Major::kK;
    const int first = source.is_shared ? rank_ * (kIsKMajor ? source.lines : Tile::kRows) / T::kCluster : 0;
    const int at[] = {kIsKMajor ? depth : source.line, (kIsKMajor ? source.line : depth) + first, source.batch[0],
                      source.batch[1], source.plane};
    if (source.is_shared)
      tma::load_multicast(Tile{tile.address + first * Tile::kSwizzle}, *source.map, at, barrier,
                          (1 << T::kCluster) - 1);
    else
      tma::load(tile, *source.map, at, barrier);
  }

  TREADLE_DEVICE auto start_copies(const Work& work) const {
    if constexpr (T::kGathers)
      return RowGather<typename T::TileA::Shared>(p_.gather, work);
    else if constexpr (T::kHasScales)
      return ScaleLoader<T>(p_, work);
    else
      return false;
  }

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b, int warp) const {
    Source sources[kFactors];
    int bytes = 0;
#pragma unroll
    for (int factor = kFirstMapped; factor < kFactors; ++factor) {
      sources[factor] = source_of(factor, work, factor == 0 ? plane_of_a : plane_of_b);
      bytes += sources[factor].lines * kDepthBytes;
    }
    [[maybe_unused]] const auto copies = start_copies(work);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const int depth = work.first_depth + block * T::kBlockDepth;
      const Stage stage = ring.pipeline.acquire();
      if ((kWarps == 1 || warp == 0) && ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, bytes);
        if constexpr (!T::kGathers) copy<T::kMajorA>(ring.a[stage], sources[0], depth, stage.full);
#pragma unroll
        for (int product = 0; product < T::kProducts; ++product) {
          const auto part = T::TileB::template lines<T::kTileColumns>(ring.b[stage], product * T::kTileColumns);
          copy<T::kMajorB>(part, sources[1 + product], depth, stage.full);
        }
      }
      if constexpr (T::kGathers) copies.copy(ring.a[stage], depth, stage.full);
      if constexpr (T::kHasScales) copies.copy(ring.scales[stage], depth, stage.full);
    }
  }

  const HopperParams& p_;
  int rank_;
};

}  // namespace treadle::kernels::matmul
