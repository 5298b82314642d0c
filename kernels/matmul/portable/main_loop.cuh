// The portable matmul's main loop. Data passes through two pipelines: kStages blocks of depth in shared memory, and two
// steps of fragments in registers, so that neither cp.async nor ldmatrix keeps the tensor cores waiting.
#pragma once

#include "matmul/portable/loader.cuh"

namespace treadle::kernels::matmul::portable {

/// What follows from a Config. Each warp has kBands bands of 16 rows, by kTileColumns columns of each product.
template <class Config>
struct Tiling : Config {
  static constexpr int kThreads = Config::kRowWarps * Config::kColumnWarps * kWarpThreads;
  static constexpr int kWarpRows = Config::kBands * kChunkRows;
  static constexpr int kBlockRows = Config::kRowWarps * kWarpRows;
  static constexpr int kBlockDepth = Config::kStageDepthBytes / sizeof(typename Config::Element);

  // The names under which the scheduler, the epilogue and PartTree know these.
  static constexpr int kTileColumns = kChunkColumns;
  static constexpr int kBandStride = kChunkRows;
  static constexpr int kTileWarps = Config::kRowWarps;
  static constexpr int kCluster = Config::kColumnWarps;
  static constexpr int kStoreBuffers = 1;
  static constexpr bool kDefersStores = false;
  static constexpr bool kHasTma = false;
  static constexpr bool kUnrollsEpilogue = true;
  using Band = Accumulator<kTileColumns * Config::kProducts, typename Config::Sum>;
  using Sums = Band[Config::kBands];
};

template <class T>
class MainLoop {
  using Element = typename T::Element;
  using LoaderA = FactorLoader<Element, T::kBlockRows, T::kBlockDepth, T::kIsKMajorA, T::kThreads>;
  using LoaderB = FactorLoader<Element, T::kColumnWarps * T::kTileColumns, T::kBlockDepth, T::kIsKMajorB, T::kThreads>;
  static constexpr int kSteps = LoaderA::Operand::kSteps;
  static_assert(kSteps % 2 == 0 && T::kStages >= 2);

 public:
  /// `work` is this warp's, whose place in the tile is given.
  TREADLE_DEVICE MainLoop(const PortableParams& p, const Work& work, int first_row, int first_column, int plane_of_a,
                          int plane_of_b)
      : work_(work),
        first_row_(first_row),
        first_column_(first_column),
        a_(p.factors[0], work, plane_of_a, work.row, work.row_end) {
#pragma unroll
    for (int product = 0; product < T::kProducts; ++product)
      b_[product] = {p.factors[1 + product], work, plane_of_b, work.column - first_column, p.common.schedule.columns};
  }

  /// Tensor cores truncate as they add. With kPromotes they sum only one block, and that is added in true fp32. Shared
  /// memory is free when this returns.
  template <bool kPromotes>
  TREADLE_DEVICE void accumulate(typename T::Sums& sums) {
    if (work_.blocks == 0) return;
    fill_pipeline();
    Fragments fragments[2];
    wait_for_stage();
    fragments[0] = load(0, 0);
    int stage = 0, free_stage = T::kStages - 1;
#pragma unroll 1
    for (int block = 0; block < work_.blocks; ++block) {
      typename T::Sums partial = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {  // Past this barrier, no warp reads the stage any more.
          ptx::copy_async_commit();
          wait_for_stage();
          free_stage = stage;
          stage = stage + 1 == T::kStages ? 0 : stage + 1;
        }
        fragments[(step + 1) % 2] = load(stage, (step + 1) % kSteps);
        if (step < kSteps - 1) copy<kSteps - 1>(free_stage, block + T::kStages - 1, step);
        multiply(kPromotes ? partial : sums, fragments[step % 2]);
      }
      if constexpr (kPromotes) {
#pragma unroll
        for (int i = 0; i < T::kBands * T::Band::kRegisters; ++i)
          sums[i / T::Band::kRegisters][i % T::Band::kRegisters] +=
              partial[i / T::Band::kRegisters][i % T::Band::kRegisters];
      }
    }
    ptx::copy_async_wait<0>();
    ptx::sync_block();
  }

 private:
  static constexpr int kProductFragments = T::kTileColumns / mma::kLines;
  static constexpr int kStageBytes = LoaderA::Tile::kBytes + T::kProducts * LoaderB::Tile::kBytes;

  struct Fragments {
    mma::Fragment a[T::kBands], b[T::kProducts * kProductFragments];
  };

  static TREADLE_DEVICE typename LoaderA::Tile tile_a(int stage) { return {ptx::shared_base() + stage * kStageBytes}; }
  static TREADLE_DEVICE typename LoaderB::Tile tile_b(int stage, int product) {
    return {tile_a(stage).address + LoaderA::Tile::kBytes + product * LoaderB::Tile::kBytes};
  }

  static TREADLE_DEVICE void wait_for_stage() {
    ptx::copy_async_wait<T::kStages - 2>();
    ptx::sync_block();
  }

  template <class Visit>
  TREADLE_DEVICE void for_each_factor(int stage, Visit visit) {
    visit(a_, tile_a(stage));
#pragma unroll
    for (int product = 0; product < T::kProducts; ++product) visit(b_[product], tile_b(stage, product));
  }

  /// The block that may be short is taken first, so that the loop copies only whole ones. It is the first of a run of
  /// depth, and otherwise the last.
  TREADLE_DEVICE void fill_pipeline() {
    constexpr bool kIsRun = T::kGrouping == Grouping::kDepth;
    for_each_factor(0, [&](auto& loader, auto tile) {
      loader.copy_clipped(tile, work_.first_depth + (kIsRun ? 0 : work_.blocks - 1) * T::kBlockDepth, work_.depth_end);
      loader.seek(work_.first_depth + (kIsRun ? T::kBlockDepth : 0));
    });
    ptx::copy_async_commit();
#pragma unroll 1
    for (int stage = 1; stage < T::kStages - 1; ++stage) {
      copy<1>(stage, stage, 0);
      ptx::copy_async_commit();
    }
  }

  template <int kParts>
  TREADLE_DEVICE void copy(int stage, int block, int part) {
    for_each_factor(
        stage, [&](auto& loader, auto tile) { loader.template copy_whole<kParts>(tile, part, block < work_.blocks); });
  }

  TREADLE_DEVICE Fragments load(int stage, int step) const {
    Fragments fragments;
#pragma unroll
    for (int band = 0; band < T::kBands; ++band)
      fragments.a[band] = typename LoaderA::Operand{tile_a(stage)}.left(first_row_ + band * T::kBandStride, step);
#pragma unroll
    for (int i = 0; i < T::kProducts * kProductFragments; ++i) {
      const typename LoaderB::Operand b{tile_b(stage, i / kProductFragments)};
      fragments.b[i] = b.right(first_column_ + i % kProductFragments * mma::kLines, step);
    }
    return fragments;
  }

  static TREADLE_DEVICE mma::Fragment rounded(mma::Fragment fragment) {
    if constexpr (kIsSame<Element, float>) {
#pragma unroll
      for (uint32_t& word : fragment.registers) word = bit_cast<uint32_t>(ptx::round_to_tf32(bit_cast<float>(word)));
    }
    return fragment;
  }

  static TREADLE_DEVICE void multiply(typename T::Sums& sums, const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < T::kProducts * kProductFragments; ++i) {
#pragma unroll
      for (int band = 0; band < T::kBands; ++band)
        mma::add_step<Element>(sums[band], i * mma::kLines, rounded(fragments.a[band]).registers,
                               rounded(fragments.b[i]));
    }
  }

  Work work_;
  int first_row_, first_column_;
  LoaderA a_;
  LoaderB b_[T::kProducts];
};

}  // namespace treadle::kernels::matmul::portable
