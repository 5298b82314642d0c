// The consumer's side of the main loop: ways of turning a tile's stages into sums.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/scales.cuh"

namespace treadle::kernels::matmul {

/// One consumer's view of one tile, of which it computes the first kWidth columns.
template <class T, int kWidth, class Meanwhile>
struct MainLoop {
  Ring<T>& ring;
  int first_row;        ///< Within the tile.
  Meanwhile meanwhile;  ///< Work to do while the tensor cores have a stage. Only the full width does it.

  /// One stage's product for kColumns of the kSpan columns from `first`, into the first registers of `sums`.
  template <int kColumns, int kSpan, class Sums>
  TREADLE_DEVICE void issue(Sums& sums, int stage, int band, int first, bool accumulates) const {
    const auto a = T::TileA::template operand<kFragmentRows>(ring.rows_of_a(stage), first_row + band * kFragmentRows);
    const auto b = T::TileB::template operand<kSpan>(ring.b[stage], first);
    auto& used = reinterpret_cast<typename T::Sum(&)[kColumns / 2]>(sums.values);
#pragma unroll
    for (int step = 0; step < b.kSteps; ++step) {
      ptx::wgmma<typename T::ElementA, typename T::ElementB, T::kMajorA, T::kMajorB>(
          used, a.descriptor(step), b.descriptor(step), accumulates || step > 0);
    }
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
    // Two consumers with wide tiles keep the tensor cores busy between them, so each gives a stage back as soon as it
    // has been read. Otherwise one batch still reads its stage, and only the one before may be released.
    constexpr int kPending = !T::kIsPingPong && T::kSumColumns > 128 ? 0 : 1;
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      const Stage stage = ring.wait();
      wgmma::fence(sums);
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) issue<kWidth, T::kSumColumns>(sums[band], stage, band, 0, true);
      wgmma::commit();
      if constexpr (kWidth == T::kSumColumns) meanwhile();
      wgmma::wait<kPending>();
      if (i >= kPending) ring.pipeline.release_oldest();
    }
    all_issued();
    wgmma::wait<0>(sums);
    if (kPending > 0 && stages > 0) ring.pipeline.release_oldest();
  }

  /// Promotion covers this many columns at a time, which leaves registers for the sums.
  static constexpr int kPassColumns = T::kBands * T::kSumColumns <= 192 ? T::kSumColumns : 128;

  /// Tensor cores truncate as they add, and for fp8 keep only 14 bits. Here they sum one stage, and that is added in
  /// true fp32, times a weight.
  template <class Weights>
  TREADLE_DEVICE void promote(typename T::Sums& sums, int stages) {
    constexpr int kPasses = T::kSumColumns / kPassColumns;
    // If ptxas could tell that a pass overwrites these, it would start the next early in other registers, and spill.
    Accumulator<kPassColumns> partial = {};
    const bool never = T::kHasScales && T::kBands * kPasses > 1 && stages == kLargestInteger<int>;
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      const Stage stage = ring.wait();
      const Weights weights(ring, stage, first_row);
      for_each_index<T::kBands * kPasses>([&](auto step) {
        constexpr int kBand = decltype(step)::kValue / kPasses;
        constexpr int kFirst = decltype(step)::kValue % kPasses * kPassColumns;
        constexpr int kColumns = kWidth - kFirst < kPassColumns ? kWidth - kFirst : kPassColumns;
        wgmma::fence(partial);
        issue<kColumns, kPassColumns>(partial, stage, kBand, kFirst, never);
        wgmma::commit();
        wgmma::wait<0>(partial);
        if (step.kValue + 1 == T::kBands * kPasses) ring.pipeline.release_oldest();
#pragma unroll
        for (int j = 0; j < kColumns / 2; ++j) {
          const float weight = weights.at(kBand, partial.row_half(j), kFirst + partial.column_offset(j));
          sums[kBand][kFirst / 2 + j] += weight * partial[j];
        }
      });
    }
  }
};

struct UnitWeights {
  template <class T>
  TREADLE_DEVICE UnitWeights(const Ring<T>&, int, int) {}
  TREADLE_DEVICE float at(int, int, int) const { return 1; }
};

// A summation adds one tile's products to `sums`, and calls `all_issued` once it needs the tensor cores no more.

struct DirectSummation {
  template <class T, int kWidth, class Meanwhile, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T, kWidth, Meanwhile> loop, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.accumulate(sums, work.blocks, all_issued);
  }
};

struct PromotedSummation {
  template <class T, int kWidth, class Meanwhile, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T, kWidth, Meanwhile> loop, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.template promote<UnitWeights>(sums, work.blocks);
    all_issued();
  }
};

struct ScaledSummation {
  template <class T, int kWidth, class Meanwhile, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T, kWidth, Meanwhile> loop, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
    loop.template promote<BlockWeights<T>>(sums, work.blocks);
    all_issued();
  }
};

/// fp32 accuracy from bf16 planes, by Horner's rule: the small corrections first, and then the leading planes' product,
/// which alone needs promotion.
struct PlaneSummation {
  template <class T, int kWidth, class Meanwhile, class AllIssued>
  static TREADLE_DEVICE void run(MainLoop<T, kWidth, Meanwhile> loop, const Work& work, typename T::Sums& sums,
                                 AllIssued all_issued) {
#pragma unroll
    for (int level = T::kLevels - 1; level > 0; --level) {
      loop.accumulate(sums, T::pairs_at(level) * work.blocks, [] {});
      loop.transform(sums, [](float sum) { return carried_to_next_level(sum); });
    }
    loop.template promote<UnitWeights>(sums, work.blocks);
    all_issued();
  }
};

/// wgmma's width is part of the instruction, so each width that a launch may choose has its own loop.
template <int kNarrowing = 0, class T, class AllIssued, class Meanwhile>
TREADLE_DEVICE void sum_tile(Ring<T>& ring, int first_row, const HopperParams& p, const Work& work,
                             typename T::Sums& sums, AllIssued all_issued, Meanwhile meanwhile) {
  constexpr int kWidth = T::kSumColumns - kNarrowing * kWidthStep;
  if constexpr (kNarrowing + 1 < T::kWidths) {
    if (p.schedule.tile_columns < kWidth)
      return sum_tile<kNarrowing + 1>(ring, first_row, p, work, sums, all_issued, meanwhile);
  }
  T::Summation::run(MainLoop<T, kWidth, Meanwhile>{ring, first_row, meanwhile}, work, sums, all_issued);
}

/// For a consumer whose rows all lie beyond the product.
template <class T>
TREADLE_DEVICE void pass_over(Ring<T>& ring, int stages) {
#pragma unroll 1
  for (int i = 0; i < stages; ++i) {
    ring.pipeline.wait();
    ring.pipeline.release_oldest();
  }
}

}  // namespace treadle::kernels::matmul
