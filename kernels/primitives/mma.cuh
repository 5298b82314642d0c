// A warp's products by mma.sync, on every GPU from Ampere on: accumulator[16 x N] += a[16 x K] * b[N x K]^T. The
// accumulators and register operands are one warp's part of those in fragment.cuh.
#pragma once

#include "primitives/fragment.cuh"
#include "ptx/mma.cuh"

namespace treadle::kernels::mma {

/// A line is a row of `a` or of `b`. This many are loaded together.
inline constexpr int kLines = 16;

/// kLines lines by one step of 32 bytes along K.
struct Fragment {
  uint32_t registers[4];
};

/// A SharedTile whose columns are K or, if kIsTransposed, whose rows are.
template <class Tile, bool kIsTransposed>
struct SharedOperand {
  using Element = typename Tile::Element;
  static constexpr int kStepDepth = 32 / sizeof(Element);
  static constexpr int kSteps = (kIsTransposed ? Tile::kRows : Tile::kColumns) / kStepDepth;
  static_assert(!kIsTransposed || sizeof(Element) == 2, "ldmatrix transposes only 16-bit types");

  Tile tile;

  // A fragment is four matrices of eight lines by half a step, which the two sides of a product want in other orders.
  TREADLE_DEVICE Fragment left(int line, int step) const { return load(line, step, matrix() % 2, matrix() / 2); }
  TREADLE_DEVICE Fragment right(int line, int step) const { return load(line, step, matrix() / 2, matrix() % 2); }

 private:
  static TREADLE_DEVICE int matrix() { return ptx::lane_index() / 8; }

  TREADLE_DEVICE Fragment load(int line, int step, int line_half, int depth_half) const {
    const int row = ptx::lane_index() % 8;
    Fragment fragment;
    if constexpr (kIsTransposed) {
      const auto rows = tile.template rows<kStepDepth>(step * kStepDepth);
      ptx::load_matrices_transposed(fragment.registers, rows.address_of(8 * depth_half + row, line + 8 * line_half));
    } else {
      const auto rows = tile.template rows<kLines>(line);
      ptx::load_matrices(fragment.registers,
                         rows.address_of(8 * line_half + row, (2 * step + depth_half) * (kStepDepth / 2)));
    }
    return fragment;
  }
};

template <class Tile>
TREADLE_DEVICE SharedOperand<Tile, false> plain(Tile tile) {
  return {tile};
}

template <class Tile>
TREADLE_DEVICE SharedOperand<Tile, true> transposed(Tile tile) {
  return {tile};
}

/// Adds one step's product to the kLines columns from `column`, which must fold to a constant.
template <class T, int kColumns, class Sum>
TREADLE_DEVICE void add_step(Accumulator<kColumns, Sum>& sums, int column, const uint32_t (&a)[4], const Fragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ptx::mma<T>(reinterpret_cast<Sum(&)[4]>(sums[column / 2 + 4 * half]), a,
                {b.registers[2 * half], b.registers[2 * half + 1]});
  }
}

/// Over all of K, for some bands of 16 rows, which share each fragment of `b`. `a(band, step)` gives a Fragment. The
/// accumulators' columns are the lines of `b` from `first_line`.
template <int kBands, int kColumns, class A, class B>
TREADLE_DEVICE void accumulate(Accumulator<kColumns> (&sums)[kBands], A a, const B& b, int first_line = 0) {
#pragma unroll
  for (int step = 0; step < B::kSteps; ++step) {
    Fragment left[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) left[band] = a(band, step);
#pragma unroll
    for (int column = 0; column < kColumns; column += kLines) {
      const Fragment right = b.right(first_line + column, step);
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        add_step<typename B::Element>(sums[band], column, left[band].registers, right);
    }
  }
}

// The two kinds of `a` for `accumulate`.

template <class T, int kDepth, int kBands>
TREADLE_DEVICE auto held(const RegisterOperand<T, kDepth> (&bands)[kBands]) {
  return [&bands](int band, int step) { return bit_cast<Fragment>(bands[band].steps[step]); };
}

/// The bands are kFragmentRows apart, as those of a warpgroup's accumulators are.
template <class Operand>
TREADLE_DEVICE auto lines_from(Operand operand, int first_line) {
  return [=](int band, int step) { return operand.left(first_line + band * kFragmentRows, step); };
}

}  // namespace treadle::kernels::mma
