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

  template <int kFirst = 0, int kEnd = 1 + T::kProducts>
  static TREADLE_DEVICE void prefetch_maps(const HopperParams& p) {
#pragma unroll
    for (int factor = kFirst; factor < kEnd; ++factor) ptx::prefetch_tensor_map(p.factor_maps[factor][0]);
#pragma unroll
    for (int factor = kFirst; factor < kEnd; ++factor) {
      if (p.sides[min(factor, 1)].edge_lines > 0 || p.schedule.stacks_pairs)
        ptx::prefetch_tensor_map(p.factor_maps[factor][1]);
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
    return {&p_.factor_maps[factor][is_edge || work.is_stacked],
            line,
            is_edge ? side.edge_lines : side.lines,
            {kIsRun ? work.origin : axes[0].coordinate(work.batch), kIsRun ? 0 : axes[1].coordinate(work.batch)},
            plane,
            work.is_stacked ? T::kCluster > 1 && factor > 0 : is_shared(factor)};
  }

  template <Major kMajor, class Tile>
  TREADLE_DEVICE void copy(Tile tile, const Source& source, int depth, uint32_t barrier) const {
    constexpr bool kIsKMajor = kMajor == Major::kK;
    const int first = source.is_shared ? rank_ * (kIsKMajor ? source.lines : Tile::kRows) / T::kCluster : 0;
    int at[] = {kIsKMajor ? depth : source.line, (kIsKMajor ? source.line : depth) + first, source.batch[0],
                source.batch[1], source.plane};
    if constexpr (kIsKMajor) {
      if (source.lines > 0) copy_rows(tile, first, *source.map, at, source.is_shared, barrier);
    } else {
#pragma unroll
      for (int line = 0; line < Tile::kColumns; line += Tile::kPanelColumns, at[0] += Tile::kPanelColumns) {
        const auto panel = tile.template columns<Tile::kPanelColumns>(line);
        if (line < source.lines) copy_rows(panel, first, *source.map, at, source.is_shared, barrier);
      }
    }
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

/// Factors arrive by TMA.
template <class T>
class MatrixLoader : public TmaLoader<T> {
 public:
  static constexpr int kCopiers = T::kHasScales ? kWarpThreads : 0;

  using TmaLoader<T>::TmaLoader;

  /// The loader's warps call it. They stay together, so that what TMA is given lives in uniform registers.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) {
      const auto scales = start_scales(work);
      load_planes<0, TmaLoader<T>::kFactors>(
          ring, work, plane_of_a, plane_of_b, true, [](int) {},
          [&](Stage stage, int depth) { copy_scales(scales, ring, stage, depth); });
    });
  }

  /// For grouped products a further warp calls these, ahead of `load`: one for each work item, and then the other.
  TREADLE_DEVICE void look_ahead(const Work&) {}
  TREADLE_DEVICE void drain() {}

 protected:
  TREADLE_DEVICE auto start_scales(const Work& work) const {
    if constexpr (T::kHasScales)
      return ScaleLoader<T>(this->p_, work);
    else
      return false;
  }

  template <class Scales>
  static TREADLE_DEVICE void copy_scales(const Scales& scales, Ring<T>& ring, Stage stage, int depth) {
    if constexpr (T::kHasScales) scales.copy(ring.scales[stage], depth, stage.full);
  }

  /// The warp that `issues` loads the factors from kFirst to kEnd. For each block, prepare(block) comes before the wait
  /// for a stage, and copy_rest(stage, depth) last.
  template <int kFirst, int kEnd, class Prepare, class CopyRest>
  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b, bool issues,
                                  Prepare prepare, CopyRest copy_rest) const {
    typename TmaLoader<T>::Source sources[kEnd];
    int bytes = 0;
#pragma unroll
    for (int factor = kFirst; factor < kEnd; ++factor) {
      sources[factor] = this->source_of(factor, work, factor == 0 ? plane_of_a : plane_of_b);
      // Boxes that lie wholly beyond the factor are left out.
      const int inside = max((factor == 0 ? work.row_end : this->p_.schedule.columns) - sources[factor].line, 0);
      if ((factor == 0 ? T::kMajorA : T::kMajorB) == Major::kMN || inside == 0)
        sources[factor].lines = min(sources[factor].lines, round_up(inside, int{T::kBlockDepth}));
      bytes += sources[factor].lines * kDepthBytes;
    }
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const int depth = work.first_depth + block * T::kBlockDepth;
      prepare(block);
      const Stage stage = ring.pipeline.acquire();
      if (issues && ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, bytes);
        if constexpr (kFirst == 0) this->template copy<T::kMajorA>(ring.a[stage], sources[0], depth, stage.full);
#pragma unroll
        for (int product = 0; product < kEnd - 1; ++product) {
          const auto part = T::TileB::template lines<T::kTileColumns>(ring.b[stage], product * T::kTileColumns);
          this->template copy<T::kMajorB>(part, sources[1 + product], depth, stage.full);
        }
      }
      copy_rest(stage, depth);
    }
  }
};

/// One factor is gathered: `a`, or else the only `b`.
template <class T>
class GatheringLoader : public MatrixLoader<T> {
  static constexpr bool kGathersA = T::kGathered == 0;
  static constexpr bool kPicksLines = T::kGrouping == Grouping::kRows;
  static constexpr int kFirstMapped = kGathersA ? 1 : 0, kMappedEnd = kGathersA ? 1 + T::kProducts : 1;
  using Rows = Gather<typename Conditional<kGathersA, typename T::TileA, typename T::TileB>::Shared, kPicksLines>;

 public:
  static constexpr int kWarps = Rows::kWarps;
  static constexpr int kCopiers = kWarps * kWarpThreads;
  static constexpr int kRegisters = 56;
  using Storage = typename Rows::Storage;

  TREADLE_DEVICE GatheringLoader(const HopperParams& params, int rank, Storage storage)
      : MatrixLoader<T>(params, rank), rows_(params.gather, storage) {}

  static TREADLE_DEVICE void prefetch_maps(const HopperParams& p) {
    TmaLoader<T>::template prefetch_maps<kFirstMapped, kMappedEnd>(p);
  }

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) {
      if (kPicksLines) rows_.look_up(work, 0, warp);
      this->template load_planes<kFirstMapped, kMappedEnd>(
          ring, work, plane_of_a, plane_of_b, warp == kWarps - 1,
          [&](int block) {
            if (!kPicksLines) rows_.look_up(work, block, warp);
          },
          [&](Stage stage, int depth) {
            if constexpr (kGathersA)
              rows_.copy(ring.a[stage], kPicksLines ? depth : work.row, warp, stage.full);
            else
              rows_.copy(ring.b[stage], work.column, warp, stage.full);
          });
    });
  }

  TREADLE_DEVICE void look_ahead(const Work& work) {
    T::for_each_pair([&](int, int) { rows_.fetch_indices(work); });
  }
  TREADLE_DEVICE void drain() { rows_.drain(); }

 private:
  Rows rows_;
};

/// A form says where a product's factors come from and where its rows go. Convolutions have forms of their own.
struct MatrixForm {
  using Params = HopperParams;
  template <class T>
  using Loader = Conditional<T::kGathers, GatheringLoader<T>, MatrixLoader<T>>;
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
