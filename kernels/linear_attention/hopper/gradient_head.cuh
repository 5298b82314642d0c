// What a warpgroup has of one head, for the gradients of 64 columns of a chunk's queries and keys, and of its gates.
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

/// A stage: all that belongs to 64 rows of one head's state.
template <class Config>
struct StateRows {
  using Tile = SharedTile<typename Config::T, kChunkTokens, kSlice>;
  using StateTile = PlainTile<typename Config::T, Config::kColumns>;
  static constexpr int kBytes = kShapeOf<Config>.gradient_stage_bytes();
  static constexpr int kAlignment = Tile::kAlignment;

  uint32_t address;

  TREADLE_DEVICE Tile written() const { return {address}; }
  /// dO for the queries, which are reader 0, and dV for the keys.
  TREADLE_DEVICE Tile gradient_for(int reader) const { return {address + (1 + reader) * Tile::kBytes}; }
  TREADLE_DEVICE StateTile state() const { return {gradient_for(1 + Config::kErases).address}; }
  TREADLE_DEVICE StateTile d_state() const { return {state().address + StateTile::kBytes}; }
  TREADLE_DEVICE Record<Config> gates() const { return {d_state().address + StateTile::kBytes}; }
};

/// Sums for each token or column that the warpgroups, or their warps, find separately.
template <int kWarpgroups>
struct PartialSums {
  enum Kind { kOfStrength, kOfDecay, kOfQueryLength, kOfKeyLength, kOfLastToken };
  using Arrays = Staged<SharedArray<float, kSlice>, (kOfLastToken + kWarpgroupWarps) * kWarpgroups>;
  static constexpr int kBytes = Arrays::kBytes, kAlignment = Arrays::kAlignment;

  uint32_t address;

  TREADLE_DEVICE auto of(int kind, int warpgroup) const { return Arrays{address}[kind * kWarpgroups + warpgroup]; }

  TREADLE_DEVICE void share_rows(Kind kind, int warpgroup, Pair parts) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_of_row(parts[half]);
      if (leads_rows()) of(kind, warpgroup).store(own_row(half), sum);
    }
  }

  TREADLE_DEVICE float total(int kind, int index) const {
    float sum = 0;
#pragma unroll
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) sum += of(kind, warpgroup).load(index);
    return sum;
  }
};

/// The thread's part of the product of each of its rows of `a` with the same row of a tile.
template <class Tile>
TREADLE_DEVICE Pair own_products(const Square& a, Tile tile) {
  const Square b = to_floats(load_operand(tile));
  Pair sums{};
#pragma unroll
  for (int i = 0; i < Square::kRegisters; ++i) sums[Square::row_half(i)] += a[i] * b[i];
  return sums;
}

TREADLE_DEVICE void store_gate(const Tokens& tensor, const Chunk& chunk, int head, int token, int feature,
                               float value) {
  if (token < chunk.tokens() && feature < tensor.features)
    store_element(tensor.data, tensor.offset_of(chunk.first_token() + token, head) + feature, value);
}

template <class Config>
struct GradientHead {
  static constexpr int kWarpgroups = Config::kColumns / kSlice, kReaders = 1 + Config::kErases;
  /// Each warpgroup finds so many columns of M and N.
  static constexpr int kPairColumns = kChunkTokens / kWarpgroups;
  using T = typename Config::T;
  using Rows = StateRows<Config>;
  using KeyTile = SharedTile<T, kChunkTokens, Config::kColumns>;
  using PairTiles = Staged<SharedTile<T, kChunkTokens, kChunkTokens, 2 * kPairColumns>, kReaders>;
  using Parts = PartialSums<kWarpgroups>;
  using Operand = RegisterOperand<T, kChunkTokens>;
  using Pairs = Accumulator<kPairColumns>[kReaders];

  KeyTile q, k;
  PairTiles pairs;
  Parts parts;
  int warpgroup;
  Square d_q{}, d_k{};  ///< Over all the heads that share them.

  Rows rows[Config::kSlices];
  Pair query_norms, key_norms;
  SplitStrength strengths[2];
  Pair d_strengths;  ///< Times the mantissas.

  /// Once `rows` have arrived.
  TREADLE_DEVICE void start() {
    query_norms = own_factors(Factor::kQueryNorm);
    key_norms = own_factors(Factor::kKeyNorm);
    const Pair both = own_factors(Factor::kStrength);
    strengths[0] = SplitStrength::of(both[0]);
    strengths[1] = SplitStrength::of(both[1]);
    d_strengths = {};
  }

  TREADLE_DEVICE int first_column() const { return warpgroup * kSlice; }
  template <class Tiled>
  TREADLE_DEVICE auto own(Tiled tile) const {
    return tile.template columns<kSlice>(first_column());
  }
  TREADLE_DEVICE auto own_reader(int reader) const { return own(reader == 0 ? q : k); }
  TREADLE_DEVICE Square& total_of(int reader) { return reader == 0 ? d_q : d_k; }
  TREADLE_DEVICE void sync_own_warpgroup() const { sync_warpgroup(1 + warpgroup); }

  TREADLE_DEVICE Pair own_factors(Factor factor) const {
    return make_vec<2>([&](int half) { return rows[0].gates()[factor].load(own_row(half)); });
  }
  /// Of one of the thread's rows of M or N, and of dO S or dV S.
  TREADLE_DEVICE float reader_factor(int reader, int half, float scale) const {
    return reader == 0 ? query_norms[half] * scale : -key_norms[half];
  }
  /// The same for W D.
  TREADLE_DEVICE float writer_factor(int half) const { return key_norms[half] * strengths[half].mantissa; }

  // The products that are summed over the slices. The caller fences and commits.

  TREADLE_DEVICE void issue_pairs(Pairs& products) const {
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      issue(
          products[reader], [&](Rows some) { return some.gradient_for(reader); },
          [&](Rows some) { return some.written().template rows<kPairColumns>(warpgroup * kPairColumns); });
    }
  }
  TREADLE_DEVICE void issue_reader(Square& product, int reader) const {
    issue(
        product, [&](Rows some) { return some.gradient_for(reader); },
        [&](Rows some) { return wgmma::transposed(own(some.state())); });
  }
  TREADLE_DEVICE void issue_writer(Square& product) const {
    issue(
        product, [](Rows some) { return some.written(); },
        [&](Rows some) { return wgmma::transposed(own(some.d_state())); });
  }

  /// M and N, with all factors but the strengths' powers of two, and G only if it is the same for all columns.
  TREADLE_DEVICE void store_pairs(Pairs& products, float scale) const {
    const int first = warpgroup * kPairColumns;
    const auto of_columns = [&](Factor factor) {
      return along_rows<kPairColumns>(SharedArray<float, kPairColumns>{rows[0].gates()[factor].address_of(first)});
    };
    const auto norms = of_columns(Factor::kKeyNorm), writers = of_columns(Factor::kStrength);
    auto weights =
        make_fragment<kPairColumns>([&](int i) { return norms[i] * SplitStrength::of(writers[i]).mantissa; });
    if constexpr (!Config::kDecaysColumns) {
      const Pair later = own_factors(Factor::kLogDecay);
      const auto earlier = of_columns(Factor::kLogDecay);
      weights = make_fragment<kPairColumns>(
          [&](int i) { return weights[i] * ptx::exp2_approx(later[Square::row_half(i)] - earlier[i]); });
    }
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      store_fragment(pairs[reader].template columns<kPairColumns>(first), make_fragment<kPairColumns>([&](int i) {
                       const float pair = products[reader][i] * reader_factor(reader, Square::row_half(i), scale);
                       return is_below_diagonal(i, reader + first) ? pair * weights[i] : 0;
                     }));
    }
  }

  /// The strengths' powers of two, in every row.
  TREADLE_DEVICE Operand powers() const {
    const Square all = along_rows(rows[0].gates()[Factor::kStrength]);
    return to_operand<T>(make_fragment([&](int i) { return SplitStrength::of(all[i]).power; }));
  }

  static TREADLE_DEVICE Operand times(Operand a, const Operand& b) {
#pragma unroll
    for (int i = 0; i < 4 * Operand::kSteps; ++i)
      a.steps[i / 4][i % 4] = ptx::mul_packed<T>(a.steps[i / 4][i % 4], b.steps[i / 4][i % 4]);
    return a;
  }

 private:
  template <class Product, class Left, class Right>
  TREADLE_DEVICE void issue(Product& product, Left left, Right right) const {
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice)
      wgmma::issue(product, left(rows[slice]), right(rows[slice]), slice > 0);
  }
};

}  // namespace treadle::kernels::linear::hopper
