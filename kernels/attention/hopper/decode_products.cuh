// A decoding warp's two products for one step. An fp8 cache is widened in registers, and its features are taken in the
// order in which ldmatrix delivers them.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/hopper/widen.cuh"
#include "primitives/mma.cuh"

namespace treadle::kernels::attention::hopper {

template <class Queries, class Keys>
TREADLE_DEVICE Patch multiply_keys(Queries queries, Keys keys) {
  using Q = typename Queries::Element;
  using K = typename Keys::Element;
  Accumulator<Keys::kRows> halves[2] = {};  // Two chains of dependent products.
  const auto left = mma::plain(queries);
  const auto right = mma::plain(keys);
#pragma unroll
  for (int step = 0; step < right.kSteps; ++step) {
    const mma::Fragment stored = right.right(0, step);
    if constexpr (sizeof(K) == 2) {
      mma::add_step<Q>(halves[step % 2], 0, left.left(0, step).registers, stored);
    } else {  // Of every 16 features, a lane has four in a row.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int feature = 32 * step + 16 * half + 4 * (left.lane % kLanesPerRow);
        const int row = left.lane % kWarpThreads / kLanesPerRow;
        const auto upper = ptx::load_shared<Vec<Q, 4>>(queries.address_of(row, feature));
        const auto lower = ptx::load_shared<Vec<Q, 4>>(queries.address_of(row + 8, feature));
        mma::add_step<Q>(halves[0], 0, {upper.words[0], lower.words[0], upper.words[1], lower.words[1]},
                         bit_cast<mma::Fragment>(widened<Q, K>(stored.registers[half], stored.registers[2 + half])));
      }
    }
  }
  return apply<function::Add>(patch_of(halves[0], 0), patch_of(halves[1], 0));
}

/// The probabilities' type for values of type V.
template <class V>
using ProbabilityFor = Conditional<sizeof(V) == 2, V, Float16>;

template <class Values>
struct ValueSums {
  using V = typename Values::Element;
  using P = ProbabilityFor<V>;

  Accumulator<Values::kColumns> sums{};

  TREADLE_DEVICE void add(const RegisterOperand<P, Values::kRows>& probabilities, Values values) {
    if constexpr (sizeof(V) == 2) {
      mma::accumulate(sums, [&](int, int) { return mma::fragment_of(probabilities, 0); }, mma::transposed(values));
    } else {  // A word has two features of two keys. The even features of 16 take the first eight columns.
      const auto pairs =
          mma::transposed(SharedTile<uint16_t, Values::kRows, Values::kColumns / 2, Values::kSwizzle>{values.address});
#pragma unroll
      for (int column = 0; column < Values::kColumns; column += 32) {
        const mma::Fragment stored = pairs.right(column / 2, 0);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t early = stored.registers[2 * half], late = stored.registers[2 * half + 1];
          const auto wide = widened<P, V>(ptx::prmt(early, late, 0x6420), ptx::prmt(early, late, 0x7531));
          mma::add_step<P>(sums, column + 16 * half, probabilities.steps[0], bit_cast<mma::Fragment>(wide));
        }
      }
    }
  }

  /// Of one of the thread's two rows, into a SharedTile of floats.
  template <class Tile>
  TREADLE_DEVICE void store(Tile tile, int half, int row) const {
#pragma unroll
    for (int i = 2 * half; i < sums.kRegisters; i += 8) {
      const int first = sums.column_offset(i);
      if constexpr (sizeof(V) == 2) {
        ptx::store_shared(tile.address_of(row, first + lane_column()), Vec<float, 2>{{sums[i], sums[i + 1]}});
        ptx::store_shared(tile.address_of(row, first + lane_column() + 8), Vec<float, 2>{{sums[i + 4], sums[i + 5]}});
      } else {
        ptx::store_shared(tile.address_of(row, first + 2 * lane_column()),
                          Vec<float, 4>{{sums[i], sums[i + 4], sums[i + 1], sums[i + 5]}});
      }
    }
  }
};

}  // namespace treadle::kernels::attention::hopper
