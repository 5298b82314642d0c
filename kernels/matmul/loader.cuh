// The producer's side of the main loop: it fills the ring with the blocks of depth of one tile after another.
#pragma once

#include "matmul/gather.cuh"
#include "matmul/scales.cuh"
#include "primitives/tma.cuh"

namespace treadle::kernels::matmul {

/// What loaders have in common, and their defaults. The blocks of a cluster each load half of the factor that they
/// share, for both.
template <class T>
class TmaLoader {
 public:
  static constexpr int kWarps = 1;
  /// Arrivals on each stage's barrier, beside that of the thread that issues TMA.
  static constexpr int kCopiers = 0;
  static constexpr int kRegisters = 40;

  /// Shared memory of the loader's own. If it has any, one thread calls its `initialize`.
  struct Storage {
    static constexpr int kBytes = 0;
    static constexpr int kAlignment = 1;
    uint32_t address;
  };

  TREADLE_DEVICE TmaLoader(const HopperParams& params, int rank, Storage = {}) : p_(params), rank_(rank) {}

  template <int kFirst = 0>
  static TREADLE_DEVICE void prefetch_maps(const HopperParams& p) {
#pragma unroll
    for (int factor = kFirst; factor < kFactors; ++factor) ptx::prefetch_tensor_map(p.factor_maps[factor][0]);
#pragma unroll
    for (int factor = kFirst; factor < kFactors; ++factor) {
      if (p.sides[min(factor, 1)].edge_lines > 0) ptx::prefetch_tensor_map(p.factor_maps[factor][1]);
    }
  }

 protected:
  static constexpr int kFactors = 1 + T::kProducts;

  TREADLE_DEVICE bool is_shared(int factor) const {
    return T::kCluster > 1 && (factor == 0 ? p_.schedule.cluster_columns : p_.schedule.cluster_rows) > 1;
  }

  struct Source {
    const TensorMap* map;
    int line, lines;
    int batch[kMapBatchRank];
    int plane;
    bool is_shared;
  };

  TREADLE_DEVICE Source source_of(int factor, const Work& work, int plane) const {
    const SideParams& side = p_.sides[min(factor, 1)];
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
            is_shared(factor)};
  }

  template <Major kMajor, class Tile>
  TREADLE_DEVICE void copy(Tile tile, const Source& source, int depth, uint32_t barrier) const {
    constexpr bool kIsKMajor = kMajor == Major::kK;
    const int first = source.is_shared ? rank_ * (kIsKMajor ? source.lines : Tile::kRows) / T::kCluster : 0;
    const int at[] = {kIsKMajor ? depth : source.line, (kIsKMajor ? source.line : depth) + first, source.batch[0],
                      source.batch[1], source.plane};
    copy_rows(tile, first, *source.map, at, source.is_shared, barrier);
  }

  /// A factor that is shared goes to both blocks, from the tile's row `first` on.
  template <class Tile>
  static TREADLE_DEVICE void copy_rows(Tile tile, int first, const TensorMap& map, const int (&at)[kMapRank],
                                       bool is_shared, uint32_t barrier) {
    if (is_shared)
      tma::load_multicast(Tile{tile.address + first * Tile::kSwizzle}, map, at, barrier, (1 << T::kCluster) - 1);
    else
      tma::load(tile, map, at, barrier);
  }

  const HopperParams& p_;
  int rank_;
};

/// A whole warp has filled its part of a stage with ordinary stores. That is one arrival.
TREADLE_DEVICE void hand_over(Stage stage) {
  ptx::fence_proxy_async();
  ptx::sync_warp();
  if (ptx::lane_index() == 0) ptx::mbarrier_arrive(stage.full);
}

/// Factors arrive by TMA, unless `a` is gathered.
template <class T>
class MatrixLoader : public TmaLoader<T> {
  using Base = TmaLoader<T>;

 public:
  static constexpr int kWarps = T::kGathers ? kWarpgroupWarps : 1;
  static constexpr int kCopiers = T::kGathers || T::kHasScales ? kWarps * kWarpThreads : 0;
  static constexpr int kRegisters = T::kGathers ? 56 : Base::kRegisters;

  using Base::Base;

  static TREADLE_DEVICE void prefetch_maps(const HopperParams& p) { Base::template prefetch_maps<kFirstMapped>(p); }

  /// The loader's warps call it. They stay together, so that what TMA is given lives in uniform registers.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) const {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, plane_of_a, plane_of_b, warp); });
  }

 private:
  using Base::kFactors;
  using Base::p_;
  static constexpr int kFirstMapped = T::kGathers ? 1 : 0;

  TREADLE_DEVICE auto start_copies(const Work& work) const {
    if constexpr (T::kGathers)
      return RowGather<typename T::TileA::Shared>(p_.gather, work);
    else if constexpr (T::kHasScales)
      return ScaleLoader<T>(p_, work);
    else
      return false;
  }

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b, int warp) const {
    typename Base::Source sources[kFactors];
    int bytes = 0;
#pragma unroll
    for (int factor = kFirstMapped; factor < kFactors; ++factor) {
      sources[factor] = this->source_of(factor, work, factor == 0 ? plane_of_a : plane_of_b);
      bytes += sources[factor].lines * kDepthBytes;
    }
    [[maybe_unused]] const auto copies = start_copies(work);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const int depth = work.first_depth + block * T::kBlockDepth;
      const Stage stage = ring.pipeline.acquire();
      if ((kWarps == 1 || warp == 0) && ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, bytes);
        if constexpr (!T::kGathers) this->template copy<T::kMajorA>(ring.a[stage], sources[0], depth, stage.full);
#pragma unroll
        for (int product = 0; product < T::kProducts; ++product) {
          const auto part = T::TileB::template lines<T::kTileColumns>(ring.b[stage], product * T::kTileColumns);
          this->template copy<T::kMajorB>(part, sources[1 + product], depth, stage.full);
        }
      }
      if constexpr (T::kGathers) copies.copy(ring.a[stage], depth, stage.full);
      if constexpr (T::kHasScales) copies.copy(ring.scales[stage], depth, stage.full);
    }
  }
};

/// A form says where a product's factors come from and where its rows go. Convolutions have forms of their own.
struct MatrixForm {
  using Params = HopperParams;
  template <class T>
  using Loader = MatrixLoader<T>;
  static constexpr bool kMovesA = false;      ///< See Ring::places_of_a.
  static constexpr int kPanelRowsOfB = 0;     ///< See FactorTile.
  static constexpr bool kSumsItself = false;  ///< The consumers call the loader's `sum` in place of the summation.

  static TREADLE_DEVICE int depth_of(const Params&, const Work& work) { return work.depth_end; }
  /// Asked only if the product maps its rows.
  static TREADLE_DEVICE int result_row(const Params& p, int row, bool inside) {
    return looked_up(p.result.rows, row, inside);
  }
};

}  // namespace treadle::kernels::matmul
