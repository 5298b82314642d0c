// Matrices of 64 rows spread over a warpgroup's registers, as wgmma wants them. Each warp has 16 rows, each thread
// parts of two, and a row lies in four neighbouring lanes. Index registers by constants only, or they move to local
// memory.
#pragma once

#include "primitives/shared.cuh"
#include "primitives/threads.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels {

inline constexpr int kFragmentRows = 64;
inline constexpr int kLanesPerRow = 4;

template <int kColumns_, class T = float>
struct Accumulator {
  static constexpr int kColumns = kColumns_;
  static constexpr int kRegisters = kColumns / 2;

  T values[kRegisters];

  TREADLE_DEVICE T& operator[](int i) { return values[i]; }
  TREADLE_DEVICE const T& operator[](int i) const { return values[i]; }

  // Which of the thread's two rows register i is in.
  static TREADLE_DEVICE constexpr int row_half(int i) { return i / 2 % 2; }
  // The part of a register's column that is the same in all threads.
  static TREADLE_DEVICE constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }

  static TREADLE_DEVICE int row(int i) {
    return 16 * warp_in_warpgroup() + ptx::lane_index() / kLanesPerRow + 8 * row_half(i);
  }
  static TREADLE_DEVICE int column(int i) { return 2 * (ptx::lane_index() % kLanesPerRow) + column_offset(i); }
};

// The A operand of a product: four registers for each step of 32 bytes along K.
template <class T, int kDepth_>
struct RegisterOperand {
  using Element = T;
  static constexpr int kExtent = kFragmentRows;
  static constexpr int kDepth = kDepth_;
  static constexpr int kStepDepth = 32 / sizeof(T);
  static constexpr int kSteps = kDepth / kStepDepth;
  static_assert(kDepth % kStepDepth == 0);

  uint32_t steps[kSteps][4];
};

// Rounds an accumulator to a 16-bit type. The two layouts agree, so no data moves between threads.
template <class T, int kColumns>
TREADLE_DEVICE RegisterOperand<T, kColumns> to_operand(const Accumulator<kColumns>& accumulator) {
  static_assert(sizeof(T) == 2);
  RegisterOperand<T, kColumns> operand;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i)
    operand.steps[i / 4][i % 4] = ptx::pack<T>(accumulator[2 * i], accumulator[2 * i + 1]);
  return operand;
}

namespace detail {

// The row of an 8 x 8 matrix that this lane names to ldmatrix or stmatrix for one step of an operand.
template <class Tile>
TREADLE_DEVICE uint32_t step_address(Tile tile, int step) {
  static_assert(Tile::kRows == kFragmentRows);
  constexpr int kChunkColumns = 16 / sizeof(typename Tile::Element);
  const int lane = ptx::lane_index();
  return tile.address_of(16 * warp_in_warpgroup() + lane % 16, (2 * step + lane / 16) * kChunkColumns);
}

template <class Tile>
TREADLE_DEVICE uint32_t transposed_step_address(Tile tile, int step) {
  static_assert(Tile::kColumns == kFragmentRows && sizeof(typename Tile::Element) == 2);
  const int lane = ptx::lane_index();
  return tile.address_of(16 * step + lane / 16 * 8 + lane % 8, 16 * warp_in_warpgroup() + lane / 8 % 2 * 8);
}

}  // namespace detail

// From a tile of 64 x K.
template <class Tile>
TREADLE_DEVICE auto load_operand(Tile tile) {
  RegisterOperand<typename Tile::Element, Tile::kColumns> operand;
#pragma unroll
  for (int step = 0; step < operand.kSteps; ++step)
    ptx::load_matrices(operand.steps[step], detail::step_address(tile, step));
  return operand;
}

// From a 16-bit tile of K x 64.
template <class Tile>
TREADLE_DEVICE auto load_operand_transposed(Tile tile) {
  RegisterOperand<typename Tile::Element, Tile::kRows> operand;
#pragma unroll
  for (int step = 0; step < operand.kSteps; ++step)
    ptx::load_matrices_transposed(operand.steps[step], detail::transposed_step_address(tile, step));
  return operand;
}

// The stores fill the tile from the fragment's columns that start at `first_column`, which must fold to a constant.
// Before wgmma or TMA reads the tile, each thread calls ptx::fence_proxy_async and all meet at a barrier.
template <class Tile, int kDepth>
TREADLE_DEVICE void store_fragment(Tile tile, const RegisterOperand<typename Tile::Element, kDepth>& operand,
                                   int first_column = 0) {
  constexpr int kStepDepth = RegisterOperand<typename Tile::Element, kDepth>::kStepDepth;
  static_assert(Tile::kColumns % kStepDepth == 0);
#pragma unroll
  for (int step = 0; step < Tile::kColumns / kStepDepth; ++step)
    ptx::store_matrices(detail::step_address(tile, step), operand.steps[first_column / kStepDepth + step]);
}

template <class Tile, int kDepth>
TREADLE_DEVICE void store_fragment_transposed(Tile tile, const RegisterOperand<typename Tile::Element, kDepth>& operand,
                                              int first_column = 0) {
  static_assert(Tile::kRows % 16 == 0);
#pragma unroll
  for (int step = 0; step < Tile::kRows / 16; ++step)
    ptx::store_matrices_transposed(detail::transposed_step_address(tile, step),
                                   operand.steps[first_column / 16 + step]);
}

// Rounds to the tile's type: a 16-bit float, fp8, or the accumulator's own.
template <class Tile, int kColumns, class Sum>
TREADLE_DEVICE void store_fragment(Tile tile, const Accumulator<kColumns, Sum>& accumulator, int first_column = 0) {
  using T = typename Tile::Element;
  static_assert(Tile::kRows == kFragmentRows);
  if constexpr (sizeof(T) == 2 && kColumns % 16 == 0 && Tile::kColumns % 16 == 0) {
    store_fragment(tile, to_operand<T>(accumulator), first_column);
  } else {
    struct Pair {
      Sum low, high;
    };
#pragma unroll
    for (int i = 0; i < Tile::kColumns / 2; i += 2) {
      const uint32_t address = tile.address_of(accumulator.row(i), accumulator.column(i));
      const Pair pair{accumulator[first_column / 2 + i], accumulator[first_column / 2 + i + 1]};
      if constexpr (kIsSame<T, Sum>)
        ptx::store_shared(address, pair);
      else
        ptx::store_shared(address, Conditional<sizeof(T) == 2, uint32_t, uint16_t>(ptx::pack<T>(pair.low, pair.high)));
    }
  }
}

}  // namespace treadle::kernels
