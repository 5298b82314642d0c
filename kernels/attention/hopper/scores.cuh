// Masks and functions on a warpgroup's accumulator of scores. Its rows are queries in the forward pass, and keys in the
// backward pass.
#pragma once

#include "attention/functions.cuh"
#include "primitives/fragment.cuh"

namespace treadle::kernels::attention::hopper {

/// The functions as expressions in this namespace see them. The result is about to be rounded to 16 bits.
namespace function {

using namespace kernels::function;

struct Tanh {
  TREADLE_DEVICE float operator()(float x) const { return ptx::tanh_approx(x); }
  TREADLE_DEVICE double operator()(double x) const { return ptx::tanh(x); }
};

}  // namespace function

/// This thread's first column in each group of eight.
TREADLE_DEVICE int lane_column() { return 2 * (ptx::lane_index() % kLanesPerRow); }

/// Which elements of the thread's two rows are kept, given a range of the accumulator's columns for each. Testing bits
/// takes about half the instructions of comparing columns.
template <int kColumns>
class Mask {
 public:
  /// Keeps everything.
  TREADLE_DEVICE Mask() {
#pragma unroll
    for (int word = 0; word < kWords; ++word) bits_[0][word] = bits_[1][word] = ~0U;
  }

  TREADLE_DEVICE Mask(Range first_row, Range second_row) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      bits_[0][word] = bits_before(first_row.end, word) & ~bits_before(first_row.begin, word);
      bits_[1][word] = bits_before(second_row.end, word) & ~bits_before(second_row.begin, word);
    }
  }

  static TREADLE_DEVICE Mask of_bits(uint32_t first_row, uint32_t second_row) {
    static_assert(kWords == 1);
    Mask mask;
    mask.bits_[0][0] = first_row;
    mask.bits_[1][0] = second_row;
    return mask;
  }
  TREADLE_DEVICE uint32_t bits(int half) const { return bits_[half][0]; }

  static TREADLE_DEVICE Mask of_nothing() {
    return Mask{} ^ Mask {};
  }

  TREADLE_DEVICE bool keeps(int i) const {
    return bits_[Accumulator<kColumns>::row_half(i)][place_of(i) / 32] & 1U << place_of(i) % 32;
  }

  TREADLE_DEVICE void keep_if(int i, bool is_kept) {
    bits_[Accumulator<kColumns>::row_half(i)][place_of(i) / 32] |= uint32_t(is_kept) << place_of(i) % 32;
  }

  /// Adds what `part` keeps as columns kWidth * index and on. The index need not be a constant.
  template <int kWidth>
  TREADLE_DEVICE void insert(int index, const Mask<kWidth>& part) {
    constexpr int kBits = kWidth / kLanesPerRow, kPerWord = 32 / kBits;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      bits_[i % 2][i / 2] |=
          kWords == 1 || index / kPerWord == i / 2 ? part.bits_[i % 2][0] << index % kPerWord * kBits : 0;
    }
  }

  TREADLE_DEVICE void flip_before(int half, int column) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) bits_[half][word] ^= bits_before(column, word);
  }

  TREADLE_DEVICE Mask operator&(const Mask& other) const {
    return combined(other, [](uint32_t a, uint32_t b) { return a & b; });
  }
  TREADLE_DEVICE Mask operator^(const Mask& other) const {
    return combined(other, [](uint32_t a, uint32_t b) { return a ^ b; });
  }

  TREADLE_DEVICE void apply(Accumulator<kColumns>& values, float fill) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < values.kRegisters; ++i) {
        if (values.row_half(i) == half) values[i] = keeps(i) ? values[i] : fill;
      }
    }
  }

 private:
  template <int>
  friend class Mask;

  static constexpr int kWords = ceil_div(kColumns / kLanesPerRow, 32);

  static TREADLE_DEVICE constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }

  template <class Combine>
  TREADLE_DEVICE Mask combined(Mask other, Combine combine) const {
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i)
      other.bits_[i % 2][i / 2] = combine(bits_[i % 2][i / 2], other.bits_[i % 2][i / 2]);
    return other;
  }

  static TREADLE_DEVICE uint32_t bits_before(int column, int word) {
    const int shifted = column - lane_column();
    const int count = 2 * (shifted >> 3) + min(shifted & 7, 2) - 32 * word;
    return uint32_t((uint64_t{1} << min(max(count, 0), 32)) - 1);
  }

  uint32_t bits_[2][kWords];
};

/// Functions are evaluated on a thread's part of 16 columns at a time.
inline constexpr int kPatchColumns = 16;
using Patch = Vec<float, kPatchColumns / 2>;

/// Products times their scale. A function that begins by scaling them again, as a soft cap does, multiplies only once.
struct Scaled : Patch {
  Patch products;
  float scale;

  TREADLE_DEVICE Scaled(const Patch& given, float factor)
      : Patch(kernels::apply<function::Mul>(given, splat(factor))), products(given), scale(factor) {}
};

using kernels::apply;

template <class Function>
TREADLE_DEVICE auto apply(const Scaled& scores, const Vec<float, 1>& other) {
  if constexpr (kIsSame<Function, function::Mul>)
    return apply<Function>(scores.products, splat(scores.scale * other[0]));
  else
    return apply<Function>(static_cast<const Patch&>(scores), other);
}

template <int kColumns>
TREADLE_DEVICE Patch patch_of(const Accumulator<kColumns>& scores, int patch) {
  return make_vec<Patch::kCount>([&](int i) { return scores[patch * Patch::kCount + i]; });
}

template <int kColumns>
TREADLE_DEVICE void set_patch(Accumulator<kColumns>& scores, int patch, const Patch& values) {
#pragma unroll
  for (int i = 0; i < Patch::kCount; ++i) scores[patch * Patch::kCount + i] = values[i];
}

/// As to_operand, by way of Stored. See rounded_through.
template <class T, class Stored, int kColumns>
TREADLE_DEVICE RegisterOperand<T, kColumns> to_operand_through(Accumulator<kColumns> values, float scale) {
#pragma unroll
  for (int patch = 0; patch < kColumns / kPatchColumns; ++patch)
    set_patch(values, patch, rounded_through<Stored>(patch_of(values, patch), scale));
  return to_operand<T>(values);
}

enum class RowsAre { kQueries, kKeys };

/// Where the elements of a patch lie among all scores.
template <RowsAre kRowsAre, int kColumns = kPatchColumns>
struct PatchPoints {
  static constexpr int kCount = kColumns / 2;
  using Layout = Accumulator<kColumns>;
  using Drawn = Conditional<kRowsAre == RowsAre::kQueries, RandomWords, uint32_t>;

  int batch;
  int heads[2], rows[2];
  int first_column;
  int row_count, column_count;

  template <int kWidth = kPatchColumns>
  TREADLE_DEVICE PatchPoints<kRowsAre, kWidth> at(int patch) const {
    return {batch, {heads[0], heads[1]}, {rows[0], rows[1]}, first_column + patch * kWidth, row_count, column_count};
  }

  TREADLE_DEVICE Point<4> operator[](int i) const {
    const int half = Layout::row_half(i);
    const int row = rows[half];
    const int column = first_column + Layout::column(i);
    const bool inside = row < row_count && column < column_count;
    if constexpr (kRowsAre == RowsAre::kQueries)
      return {{batch, heads[half], row, column}, inside};
    else
      return {{batch, heads[half], column, row}, inside};
  }

  /// Whether the queries (axis 2) or the keys (axis 3) are the rows.
  template <int kAxis>
  static constexpr bool kIsOfRows = (kAxis == 2) == (kRowsAre == RowsAre::kQueries);

  /// The first point with the same query, or key, as point i.
  template <int kAxis>
  static TREADLE_DEVICE constexpr int first_like(int i) {
    return kIsOfRows<kAxis> ? i & 2 : i & ~2;
  }

  /// Point i, with only the coordinates that tell its query, or its key.
  template <int kAxis>
  TREADLE_DEVICE Point<4> along(int i) const {
    const Point<4> point = (*this)[i];
    const int token = point.coordinates[kAxis];
    const bool inside = token < (kIsOfRows<kAxis> ? row_count : column_count);
    return kAxis == 2 ? Point<4>{{batch, point.coordinates[1], token, 0}, inside}
                      : Point<4>{{batch, 0, 0, token}, inside};
  }

  /// The random bits for `drop`, where the rows are queries. The patch must be one of Dropout's tiles, in one head.
  TREADLE_DEVICE Drawn draw(const Dropout& dropout, const Scalars& scalars) const {
    return dropout.words(scalars, batch, heads[0], rows[0], first_column + lane_column());
  }

  /// Where the rows are keys, and the bits are those of a DropoutBits.
  static TREADLE_DEVICE bool keeps(uint32_t drawn, int i) {
    return drawn & 1U << (i % 2 + Dropout::place(Layout::column_offset(i), 8 * Layout::row_half(i)));
  }

  /// Zeroes the values that dropout removes.
  static TREADLE_DEVICE Patch drop(const Dropout& dropout, const Drawn& drawn, const Patch& values) {
    return make_vec<kCount>([&](int i) {
      if constexpr (kRowsAre == RowsAre::kQueries) {
        return dropout.is_kept(drawn, i) ? values[i] : 0.0F;
      } else {
        return keeps(drawn, i) ? values[i] : 0.0F;
      }
    });
  }
};

template <class Config>
inline constexpr bool kIsWeighted = Config::kHasDropout || kIsGiven<typename Config::Weight>;

/// Applies both kinds of dropout, leaving out Scalars::kept_scale.
template <class Config, class Params, class Points>
TREADLE_DEVICE Patch weighted(const Params& params, const Points& points, const typename Points::Drawn& drawn,
                              Patch values) {
  if constexpr (Config::kHasDropout) values = Points::drop(params.fixed.dropout, drawn, values);
  if constexpr (kIsGiven<typename Config::Weight>)
    values = apply<function::Mul>(values, evaluate(params.weight, points));
  return values;
}

}  // namespace treadle::kernels::attention::hopper
