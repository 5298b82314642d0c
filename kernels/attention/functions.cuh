// Evaluates the expressions that the JIT compiles into an attention kernel: Scalars, Score, Weight, ScoreGradient and
// Mask.
#pragma once

#include "attention/problem.cuh"

namespace treadle::kernels::attention {

/// Stands for an expression that the problem lacks.
struct NoFunction {
  static constexpr int kRank = 0;
  using OperandSpecs = TypeList<>;
};

template <class Function>
inline constexpr bool kIsGiven = !kIsSame<Function, NoFunction>;

/// The parameter of a kernel whose fixed part is `Fixed`.
template <class Fixed, class Config>
struct WithFunctions {
  Fixed fixed;
  Operands<typename Config::Scalars> scalars;
  Operands<typename Config::Score> score;
  Operands<typename Config::Weight> weight;
  Operands<typename Config::ScoreGradient> score_gradient;
  Operands<typename Config::Mask> mask;
};

enum class ScoreAccess {
  kUniform,   ///< The same for all the scores of a batch entry.
  kKeyPairs,  ///< Points 2i and 2i + 1 are an aligned pair in memory.
  kEarly,     ///< Rows of whole aligned vectors of a 16-bit type, which the kernel fetches itself. At most one operand.
  kOfQuery,   ///< The same for all keys. Points that share a query then share their read.
  kOfKey,     ///< The same for all queries and heads.
  kOfQueryInPairs,  ///< kOfQuery, and the queries are consecutive in memory, in aligned pairs.
  kOfKeyInPairs,    ///< Likewise.
};

template <class T, class Points>
TREADLE_DEVICE Vec<T, Points::kCount> read_key_pairs(const OperandArgument<4>& operand, const Points& points) {
  Vec<T, Points::kCount> values{};
#pragma unroll
  for (int i = 0; i < Points::kCount; i += 2) {
    Point<4> row = points[i];
    const int key = row.coordinates[3];
    row.coordinates[3] = 0;
    if (row.inside) insert(values, i, load_vector<T, 2>(operand.pointer(), row.offset_in(operand) + key));
  }
  return values;
}

/// The bits of the kEarly operand at kCount points.
template <int kCount>
using EarlyValues = Vec<Float16, kCount>;

namespace detail {

template <class Function>
struct ScalarIo : GeneralIo<Function, OnePoint<Point<1>>> {
  Scalars result;

  template <int kIndex, class Value>
  TREADLE_DEVICE void yield(const Value& value) {
    if constexpr (kIndex == 0) result.score_scale = value[0];
    if constexpr (kIndex == 1) result.kept_scale = value[0];
    if constexpr (kIndex == 2) result.output_scale = value[0];
    if constexpr (kIndex == 3) result.seed = value[0];
    if constexpr (kIndex == 4) result.offset = value[0];
    if constexpr (kIndex == 5) result.probability_scale = value[0];
    if constexpr (kIndex == 6) result.gradient_scale = value[0];
  }
};

template <class Function, class Points, class First>
struct ScoreIo : GeneralIo<Function, Points> {
  using Base = GeneralIo<Function, Points>;
  using Values = Vec<float, Points::kCount>;

  First first;
  Values second;
  EarlyValues<Points::kCount> early;
  Values result;

  template <int kIndex>
  TREADLE_DEVICE auto anchor() const {
    if constexpr (kIndex == 0)
      return first;
    else
      return second;
  }

  template <int kIndex, class Value>
  TREADLE_DEVICE void yield(const Value& value) {
    result = broadcast<Points::kCount>(value);
  }

  template <int kIndex>
  TREADLE_DEVICE auto read() const {
    using T = ElementAt<Function, kIndex>;
    const auto& operand = this->operands[kIndex];
    if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kUniform>) {
      return splat(load_element<T>(operand.pointer(), this->points[0].coordinates[0] * operand.strides[0]));
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kKeyPairs>) {
      return read_key_pairs<T>(operand, this->points);
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kEarly>) {
      return bit_cast<Vec<T, Points::kCount>>(early);
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kOfQuery>) {
      return read_shared<kIndex, 2>();
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kOfKey>) {
      return read_shared<kIndex, 3>();
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kOfQueryInPairs>) {
      return read_shared_pairs<kIndex, 2>();
    } else if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kOfKeyInPairs>) {
      return read_shared_pairs<kIndex, 3>();
    } else {
      return Base::template read<kIndex>();
    }
  }

  /// Once for all the points that have the same coordinate on kAxis.
  template <int kIndex, int kAxis>
  TREADLE_DEVICE auto read_shared() const {
    using T = ElementAt<Function, kIndex>;
    constexpr bool kSteps =
        OperandAt<Function, kIndex>::kRole == Role::kIndex && kIsSame<T, int32_t> && !Points::template kIsOfRows<kAxis>;
    T values[Points::kCount];
#pragma unroll
    for (int i = 0; i < Points::kCount; ++i) {
      const int like = Points::template first_like<kAxis>(i);
      values[i] = like < i ? values[like] : read_at<kIndex>(this->operands, this->points.template along<kAxis>(i));
      if constexpr (kSteps)
        values[i] = values[0] + Points::Layout::column_offset(i) * uint32_t(this->operands[kIndex].strides[kAxis]);
    }
    return make_vec<Points::kCount>([&](int i) { return values[i]; });
  }

  /// Columns beyond the end read the last pair, since reads that have a condition would wait for one another.
  template <int kIndex, int kAxis>
  TREADLE_DEVICE auto read_shared_pairs() const {
    if constexpr (Points::template kIsOfRows<kAxis>) {
      return read_shared<kIndex, kAxis>();
    } else {
      using T = ElementAt<Function, kIndex>;
      const auto& operand = this->operands[kIndex];
      Point<4> origin = this->points.template along<kAxis>(0);
      const uint32_t own = origin.coordinates[kAxis], last = max(this->points.column_count - 1, 0) & ~1;
      origin.coordinates[kAxis] = 0;
      const T* start = static_cast<const T*>(operand.pointer()) + origin.offset_in(operand);
      Vec<T, 2> pairs[Points::kCount / 4];
#pragma unroll
      for (int i = 0; i < Points::kCount / 4; ++i)
        pairs[i] = load_vector<T, 2>(start, min(own + Points::Layout::column_offset(4 * i), last));
      return make_vec<Points::kCount>([&](int i) { return pairs[i / 4][i % 2]; });
    }
  }
};

}  // namespace detail

/// Whether some operand may need a read and an address of its own for each score.
template <class Function, int kIndex = 0>
TREADLE_DEVICE constexpr bool reads_each_score() {
  if constexpr (kIndex == Function::OperandSpecs::kSize) {
    return false;
  } else {
    constexpr Role kRole = OperandAt<Function, kIndex>::kRole;
    constexpr bool kIsUnshared =
        kHasAccess<Function, kIndex, GeneralAccess::kElements> || kHasAccess<Function, kIndex, ScoreAccess::kKeyPairs>;
    return (kIsUnshared && (kRole == Role::kLoad || kRole == Role::kGather)) ||
           reads_each_score<Function, kIndex + 1>();
  }
}

template <class Function>
TREADLE_DEVICE Scalars evaluate_scalars(const Operands<Function>& operands) {
  detail::ScalarIo<Function> io{{operands, {{{0}, true}}}, {}};
  Function::run(io);
  return io.result;
}

/// What is left of `values` once they have been stored as T, times `scale`.
template <class T, int kCount>
TREADLE_DEVICE Vec<float, kCount> rounded_through(const Vec<float, kCount>& values, float scale) {
  if constexpr (kIsSame<T, float>) {
    return values;
  } else {
    const auto stored = cast<float>(cast<T>(apply<function::Mul>(values, splat(scale))));
    return apply<function::Mul>(stored, splat(scale == 0 ? 0.0F : ptx::rcp_approx(scale)));
  }
}

/// `points` have the coordinates batch, head, query and key.
template <class Function, class Points, class First = Vec<float, Points::kCount>>
TREADLE_DEVICE Vec<float, Points::kCount> evaluate(const Operands<Function>& operands, const Points& points,
                                                   const First& first = {},
                                                   const Vec<float, Points::kCount>& second = {},
                                                   const EarlyValues<Points::kCount>& early = {}) {
  detail::ScoreIo<Function, Points, First> io{{operands, points}, first, second, early, {}};
  Function::run(io);
  return io.result;
}

}  // namespace treadle::kernels::attention
