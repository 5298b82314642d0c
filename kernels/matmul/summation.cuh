// The consumer's side of the main loop: ways of turning a tile's stages into sums.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

/// One consumer's view of one tile.
template <class T>
struct MainLoop {
  Ring<T>& ring;
  int first_row;  ///< Within the tile.

  TREADLE_DEVICE auto band_of_a(int stage, int band) const {
    return T::TileA::template operand<kFragmentRows>(ring.a[stage], first_row + band * kFragmentRows);
  }

  template <class Function>
  static TREADLE_DEVICE void transform(typename T::Sums& sums, Function function) {
#pragma unroll
    for (int band = 0; band < T::kBands; ++band) {
#pragma unroll
      for (int i = 0; i < T::Band::kRegisters; ++i) sums[band][i] = function(sums[band][i]);
    }
  }

  /// The tensor cores add to the sums. `all_issued` is called while the last products still run.
  template <class AllIssued>
  TREADLE_DEVICE void accumulate(typename T::Sums& sums, int stages, AllIssued all_issued) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      const Stage stage = ring.wait();
      const auto b = T::TileB::template operand<T::kSumColumns>(ring.b[stage], 0);
      wgmma::fence(sums);
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) wgmma::issue(sums[band], band_of_a(stage, band), b);
      wgmma::commit();
      wgmma::wait<1>();  // This batch still reads its stage, so only the one before may be released.
      if (i > 0) ring.pipeline.release_oldest();
    }
    all_issued();
    wgmma::wait<0>(sums);
    if (stages > 0) ring.pipeline.release_oldest();
  }

  /// Promotion covers this many columns at a time, which leaves registers for the sums.
  static constexpr int kPassColumns = T::kBands * T::kSumColumns <= 192 ? T::kSumColumns
                                      : T::kSumColumns % 128 == 0       ? 128
                                                                        : T::kSumColumns / 2;

  /// Tensor cores truncate as they add, and for fp8 keep only 14 bits. Here they sum one stage, and that is added in
  /// true fp32, times a weight.
  template <class Weights>
  TREADLE_DEVICE void promote(typename T::Sums& sums, int stages, Weights weights) {
    constexpr int kPasses = T::kSumColumns / kPassColumns;
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      weights.advance();
      const Stage stage = ring.wait();
#pragma unroll
      for (int step = 0; step < T::kBands * kPasses; ++step) {
        const int band = step / kPasses;
        const int first = step % kPasses * kPassColumns;
        Accumulator<kPassColumns> partial;
        wgmma::multiply(partial, band_of_a(stage, band),
                        T::TileB::template operand<kPassColumns>(ring.b[stage], first));
        wgmma::wait<0>(partial);
        if (step + 1 == T::kBands * kPasses) ring.pipeline.release_oldest();
#pragma unroll
        for (int j = 0; j < partial.kRegisters; ++j) {
          const float weight = weights.at(band, partial.row_half(j), first + partial.column_offset(j));
          sums[band][first / 2 + j] += weight * partial[j];
        }
      }
    }
  }

  /// For a consumer whose rows all lie beyond the product.
  TREADLE_DEVICE void pass_over(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      ring.pipeline.wait();
      ring.pipeline.release_oldest();
    }
  }
};

struct UnitWeights {
  TREADLE_DEVICE void advance() {}
  TREADLE_DEVICE float at(int, int, int) const { return 1; }
};

/// The product of the scales of `a` and `b` for each stage. They are fetched a stage ahead.
template <class T>
class BlockWeights {
 public:
  TREADLE_DEVICE BlockWeights(const HopperParams& p, const Work& work, int first_row)
      : p_(p), block_(work.first_depth / T::kBlockDepth), end_(block_ + work.blocks) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = work.row + first_row + i / 2 * kFragmentRows + T::Band::row(i % 2 * 2);
      offsets_[i] = line_offset(p.a_scales, work.batch, min(row, p.schedule.rows - 1));
    }
#pragma unroll
    for (int i = 0; i < kColumnBlocks; ++i) {
      const int column = work.column + i * kScaleColumns;
      offsets_[kRows + i] = line_offset(p.b_scales, work.batch, min(column, p.schedule.columns - 1));
    }
    fetch();
  }

  TREADLE_DEVICE void advance() {
#pragma unroll
    for (int i = 0; i < kRows * kColumnBlocks; ++i) weights_[i] = next_[i % kRows] * next_[kRows + i / kRows];
    fetch();
  }

  TREADLE_DEVICE float at(int band, int row_half, int column) const {
    return weights_[column / kScaleColumns * kRows + 2 * band + row_half];
  }

 private:
  static constexpr int kRows = 2 * T::kBands;
  /// No tile starts inside one of these, and no block of `b` ends inside one.
  static constexpr int kScaleColumns = T::kTileColumns % 128 == 0 ? 128 : 64;
  static constexpr int kColumnBlocks = T::kTileColumns / kScaleColumns;

  static TREADLE_DEVICE int line_offset(const ScaleParams& p, int batch, int line) {
    return int(batch_offset(p.scales, batch) + p.block_lines.quotient(line) * p.scales.strides[kLineAxis]);
  }

  TREADLE_DEVICE void fetch() {
    if (block_ >= end_) return;
#pragma unroll
    for (int i = 0; i < kRows + kColumnBlocks; ++i) {
      const StridedParams& scales = i < kRows ? p_.a_scales.scales : p_.b_scales.scales;
      next_[i] = load_element<float>(scales.data, offsets_[i] + block_ * int(scales.strides[kDepthAxis]));
    }
    ++block_;
  }

  const HopperParams& p_;
  int block_, end_;
  int offsets_[kRows + kColumnBlocks];
  float next_[kRows + kColumnBlocks] = {};
  float weights_[kRows * kColumnBlocks];
};

// A summation adds one tile's products to `sums`, and calls `all_issued` once it needs the tensor cores no more.

struct DirectSummation {
  template <class T, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T> loop, const HopperParams&, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.accumulate(sums, work.blocks, all_issued);
  }
};

struct PromotedSummation {
  template <class T, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T> loop, const HopperParams&, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.promote(sums, work.blocks, UnitWeights{});
    all_issued();
  }
};

struct ScaledSummation {
  template <class T, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T> loop, const HopperParams& p, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.promote(sums, work.blocks, BlockWeights<T>(p, work, loop.first_row));
    all_issued();
  }
};

/// fp32 accuracy from bf16 planes, by Horner's rule: the small corrections first, and then the leading planes' product,
/// which alone needs promotion.
struct PlaneSummation {
  template <class T, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T> loop, const HopperParams&, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
#pragma unroll 1
    for (int level = T::kLevels - 1; level > 0; --level) {
      loop.accumulate(sums, T::pairs_at(level) * work.blocks, [] {});
      // An infinite factor makes NaN of the corrections, so only the leading product may say what it leads to.
      loop.transform(sums, [](float sum) { return ptx::abs(sum) < float_infinity() ? sum * (1 / kPlaneRatio) : 0; });
    }
    loop.promote(sums, work.blocks, UnitWeights{});
    all_issued();
  }
};

}  // namespace treadle::kernels::matmul
