// A warpgroup's sums for the gradients of 64 columns of a chunk's queries and keys, and of its gates.
//
// A token's query reads the state, and its key both recalls from it and writes to it. Scaling a query or a recalling
// key by exp(x), or a writing key by exp(-x), is the same as adding x to the token's summed log decay. So the gradient
// of that sum is made of products of each token with its own gradients. Those of a pair of tokens must cancel before
// the earlier one, which they do to fp32 precision only if both come from the same rounded operands.
#pragma once

#include "linear_attention/hopper/decays.cuh"

namespace treadle::kernels::linear::hopper {

/// The gradient of a strength is that of the writing key with the strength left out, which may be zero. Leaving out
/// only its power of two changes no rounding.
struct SplitStrength {
  float mantissa, power;

  static TREADLE_DEVICE SplitStrength of(float strength) {
    constexpr uint32_t kExponent = 0x7F800000, kOne = 0x3F800000;
    const auto bits = bit_cast<uint32_t>(strength);
    return {bit_cast<float>((bits & ~kExponent) | kOne), bit_cast<float>(bits & kExponent)};
  }
};

template <class Config>
struct GradientSums {
  static constexpr int kChanges = Config::kDecaysColumns ? Square::kRegisters : 2;

  Square d_q{}, d_k{};  ///< Over all the heads that share them.
  SplitStrength strengths[2];
  Pair d_strengths;         ///< Times the mantissas.
  float changes[kChanges];  ///< The gradient of the summed log decay.

  TREADLE_DEVICE void start_head(Pair own_strengths) {
    strengths[0] = SplitStrength::of(own_strengths[0]);
    strengths[1] = SplitStrength::of(own_strengths[1]);
    d_strengths = {};
#pragma unroll
    for (int i = 0; i < kChanges; ++i) changes[i] = 0;
  }

  // `gradient` is that of the tile, whose elements are those of q or k times `factor(i)`.

  template <class Tile, class Scale>
  TREADLE_DEVICE void add_reader(Square& total, const Square& gradient, Tile tile, Scale factor) {
    const Square values = to_floats(load_operand(tile));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      total[i] += gradient[i] * factor(i);
      change(i) += gradient[i] * values[i];
    }
  }

  /// The gradient lacks the powers of two of the strengths.
  template <class Tile, class Scale>
  TREADLE_DEVICE void add_writer(const Square& gradient, Tile tile, Scale factor) {
    const Square values = to_floats(load_operand(tile));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      const float whole = gradient[i] * power(i);
      d_k[i] += whole * factor(i);
      change(i) -= whole * values[i];
      d_strengths[Square::row_half(i)] += gradient[i] * values[i];
    }
  }

  TREADLE_DEVICE float power(int i) const { return strengths[Square::row_half(i)].power; }

 private:
  TREADLE_DEVICE float& change(int i) { return changes[Config::kDecaysColumns ? i : Square::row_half(i)]; }
};

}  // namespace treadle::kernels::linear::hopper
