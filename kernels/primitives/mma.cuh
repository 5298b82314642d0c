// A warp's products by mma.sync, on every GPU from Ampere on: accumulator[16 x N] += a[16 x K] * b[N x K]^T. The
// accumulators and register operands are one warp's part of those in fragment.cuh.
#pragma once

#include "primitives/fragment.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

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
  uint32_t lane = ptx::lane_index();  ///< Only its low five bits count.

  // A fragment is four matrices of eight lines by half a step, which the two sides of a product want in other orders.
  TREADLE_DEVICE Fragment left(int line, int step) const { return load(line, step, lane / 8 % 2, lane / 16 % 2); }
  TREADLE_DEVICE Fragment right(int line, int step) const { return load(line, step, lane / 16 % 2, lane / 8 % 2); }

 private:
  /// The swizzle is an exclusive or, so the lane's part of an address and the fragment's part can be found apart.
  TREADLE_DEVICE Fragment load(int line, int step, uint32_t line_half, uint32_t depth_half) const {
    const uint32_t row = kIsTransposed ? step * kStepDepth : line;
    const uint32_t byte = kIsTransposed ? line * sizeof(Element) : step * 32;
    const uint32_t own = Tile{0}.address_of(8 * (kIsTransposed ? depth_half : line_half) + lane % 8,
                                            (kIsTransposed ? line_half : depth_half) * (kStepDepth / 2));
    const uint32_t address =
        tile.address + row * Tile::kSwizzle + byte / Tile::kSwizzle * Tile::kPanelBytes + (own ^ byte % Tile::kSwizzle);
    Fragment fragment;
    if constexpr (kIsTransposed)
      ptx::load_matrices_transposed(fragment.registers, address);
    else
      ptx::load_matrices(fragment.registers, address);
    return fragment;
  }
};

/// Addresses that are made from this are made again for each product, and not kept in registers across a whole loop.
TREADLE_DEVICE uint32_t fresh_thread_index() {
  uint32_t thread = ptx::thread_index();
  ptx::pin(thread);
  return thread;
}

template <class Tile>
TREADLE_DEVICE SharedOperand<Tile, false> plain(Tile tile) {
  return {tile, fresh_thread_index()};
}

template <class Tile>
TREADLE_DEVICE SharedOperand<Tile, true> transposed(Tile tile) {
  return {tile, fresh_thread_index()};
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

/// Over all of K, for some bands of 16 rows, which share each fragment of `b`. `sums(band)` is an Accumulator, whose
/// columns are the lines of `b` from `first_line`, and `a(band, step)` is a Fragment.
template <int kBands, class Sums, class A, class B>
TREADLE_DEVICE void accumulate(Sums sums, A a, const B& b, int first_line = 0) {
#pragma unroll
  for (int step = 0; step < B::kSteps; ++step) {
    Fragment left[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) left[band] = a(band, step);
#pragma unroll
    for (int column = 0; column < sums(0).kColumns; column += kLines) {
      const Fragment right = b.right(first_line + column, step);
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        add_step<typename B::Element>(sums(band), column, left[band].registers, right);
    }
  }
}

template <int kColumns, class A, class B>
TREADLE_DEVICE void accumulate(Accumulator<kColumns>& sums, A a, const B& b, int first_line = 0) {
  accumulate<1>([&](int) -> auto& { return sums; }, a, b, first_line);
}

template <class T, int kDepth>
TREADLE_DEVICE Fragment fragment_of(const RegisterOperand<T, kDepth>& operand, int step) {
  return bit_cast<Fragment>(operand.steps[step]);
}

/// An `a` in shared memory. Its bands are kFragmentRows apart, as those of a warpgroup's accumulators are.
template <class Operand>
TREADLE_DEVICE auto lines_from(Operand operand, int first_line) {
  return [=](int band, int step) { return operand.left(first_line + band * kFragmentRows, step); };
}

}  // namespace treadle::kernels::mma
