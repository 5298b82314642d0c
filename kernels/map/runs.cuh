// What all map kernels share: a thread evaluates a few runs, each of kWidth neighbours along the last axis.
#pragma once

#include "fusion/fusion.cuh"
#include "map/params.h"
#include "primitives/threads.cuh"

namespace treadle::kernels::map {

/// Operands that fit none of these have GeneralAccess::kElements.
enum class Access {
  kScalar,            ///< One element serves all of a thread's points.
  kUniform,           ///< One element serves a run.
  kVector,            ///< A run is one aligned vector.
  kRepeatedVector,    ///< The same, and the thread's first run serves its others.
  kRepeatedElements,  ///< The first run serves the others, but is no vector.
  kShifted,           ///< A run is cut out of the aligned vectors that it lies across: see skew.cuh.
  kTransposed,        ///< It comes through shared memory: see transpose.cuh.
};

template <class Offset>
TREADLE_DEVICE Offset quotient(Offset dividend, const WideDivisor& divisor) {
  using Unsigned = function::Wrapping<Offset>;
  return (ptx::mul_high(Unsigned(dividend), Unsigned(divisor.multiplier)) + Unsigned(dividend)) >> divisor.shift;
}

/// Leaves the quotient in `index` and returns the remainder.
template <class Offset>
TREADLE_DEVICE Offset peel(Offset& index, const WideDivisor& divisor) {
  const Offset whole = index;
  index = quotient(whole, divisor);
  return whole - index * Offset(divisor.value);
}

template <int kRank>
struct Box {
  WideDivisor extents[kRank];

  /// Sets the coordinates on axes [kFirst, kEnd) from an index that counts their points in row-major order.
  template <int kFirst = 0, int kEnd = kRank, class Offset>
  TREADLE_DEVICE void locate(Point<kRank, Offset, Offset>& point, Offset index) const {
#pragma unroll
    for (int axis = kEnd - 1; axis > kFirst; --axis) point.coordinates[axis] = peel(index, extents[axis]);
    point.coordinates[kFirst] = index;
  }
};

/// A run that is not `inside` still has the coordinates of one that is, so that loads need no predicates.
template <int kRank, class Offset, int kWidth_, int kRuns_>
struct Runs {
  using Place = Point<kRank, Offset, Offset>;
  static constexpr int kWidth = kWidth_, kRuns = kRuns_, kCount = kWidth * kRuns;
  static constexpr bool kStraddles = false;

  Place first[kRuns];

  TREADLE_DEVICE Place operator[](int i) const {
    Place point = first[i / kWidth];
    point.coordinates[kRank - 1] += i % kWidth;
    return point;
  }
};

/// Runs that may pass the end of a row, once, and go on at the start of the next.
template <int kRank, class Offset, int kWidth, int kRuns>
struct StraddlingRuns : Runs<kRank, Offset, kWidth, kRuns> {
  using Place = Point<kRank, Offset, Offset>;
  static constexpr bool kStraddles = true;

  Place last[kRuns];

  TREADLE_DEVICE bool is_in_last_row(int i) const {
    return last[i / kWidth].coordinates[kRank - 1] >= kWidth - 1 - i % kWidth;
  }

  TREADLE_DEVICE Place operator[](int i) const {
    Place from_end = last[i / kWidth];
    from_end.coordinates[kRank - 1] -= kWidth - 1 - i % kWidth;
    Place point = Runs<kRank, Offset, kWidth, kRuns>::operator[](i);
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      point.coordinates[axis] = is_in_last_row(i) ? from_end.coordinates[axis] : point.coordinates[axis];
    }
    return point;
  }
};

/// These take any state of a reducer.
template <class T, class Shuffle>
TREADLE_DEVICE T map_words(const T& value, Shuffle shuffle) {
  auto words = bit_cast<Vec<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < words.kCount; ++i) words.values[i] = shuffle(words.values[i]);
  return bit_cast<T>(words);
}

template <class T>
TREADLE_DEVICE T shuffle_words(const T& value, int lane) {
  return map_words(value, [&](uint32_t word) { return ptx::shuffle(word, lane); });
}

template <class T>
TREADLE_DEVICE T shuffle_words_xor(const T& value, int distance) {
  return map_words(value, [&](uint32_t word) { return ptx::shuffle_xor(word, distance); });
}

/// N neighbours at any address. It reads up to N elements before them or after them.
template <class T, int N>
TREADLE_DEVICE Vec<T, N> load_shifted(const void* address) {
  using Run = Pieces<T, N>;
  constexpr int kPieceWords = Run::kBytes / 4, kWords = Run::kCount * kPieceWords;
  const uint32_t shift = reinterpret_cast<uint64_t>(address) % Run::kBytes;
  const auto* pieces = reinterpret_cast<const typename Run::Type*>(static_cast<const uint8_t*>(address) - shift);
  Vec<uint32_t, kWords + kPieceWords> words;
#pragma unroll
  for (int i = 0; i <= Run::kCount; ++i) insert(words, i * kPieceWords, ptx::load_global(pieces + i));
#pragma unroll
  for (int distance = kPieceWords / 2; distance * 4 >= int{max(sizeof(T), sizeof(uint32_t))}; distance /= 2) {
#pragma unroll
    for (int i = 0; i + distance < words.kCount; ++i) {
      const uint32_t near = words[i], far = words[i + distance];
      words[i] = (shift & distance * 4) != 0 ? far : near;
    }
  }
  const uint32_t bits = sizeof(T) < 4 ? shift % 4 * 8 : 0;
  const auto cut = [&](int i) { return uint32_t((uint64_t{words[i + 1]} << 32 | words[i]) >> bits); };
  return bit_cast<Run>(make_vec<kWords>(cut)).values();
}

/// A block of the step, if it has one, lies along the last axis in the runs of kBlockSize / kWidth neighbouring lanes.
template <class Fusion, class Points, int kBlockSize = 0>
struct RunIo : GeneralIo<Fusion, Points> {
  using General = GeneralIo<Fusion, Points>;
  using General::operands;
  using General::points;
  static constexpr int kWidth = Points::kWidth, kRuns = Points::kRuns, kCount = Points::kCount;
  template <int kIndex, Access kAccess>
  static constexpr bool kIs = kHasAccess<Fusion, kIndex, kAccess>;
  template <int kIndex>
  static constexpr bool kIsVector = kIs<kIndex, Access::kVector> || kIs<kIndex, Access::kRepeatedVector>;
  template <int kIndex>
  static constexpr bool kIsRepeated = kIs<kIndex, Access::kRepeatedVector> || kIs<kIndex, Access::kRepeatedElements>;

  TREADLE_DEVICE RunIo(const Operands<Fusion>& operands, const Points& points) : General{operands, points} {}

  template <int kIndex>
  TREADLE_DEVICE auto read() const {
    if constexpr (OperandAt<Fusion, kIndex>::kRole == Role::kValue || kIs<kIndex, Access::kScalar>) {
      return splat(element<kIndex>(points.first[0]));
    } else if constexpr (kIsRepeated<kIndex>) {
      return repeat<kCount, 1>(read_run<kIndex>(0));
    } else if constexpr (kIs<kIndex, Access::kUniform> && !Points::kStraddles) {
      return repeat<kCount, kWidth>(make_vec<kRuns>([&](int run) { return element<kIndex>(points.first[run]); }));
    } else {
      Vec<ElementAt<Fusion, kIndex>, kCount> values{};
#pragma unroll
      for (int run = 0; run < kRuns; ++run) insert(values, run * kWidth, read_run<kIndex>(run));
      read_edges<kIndex>(values);
      return values;
    }
  }

  /// The points after the runs: see skew.cuh.
  template <int kIndex, class Values>
  TREADLE_DEVICE void read_edges(Values& values) const {
#pragma unroll
    for (int i = kWidth * kRuns; i < kCount; ++i) values.set(i, element<kIndex>(points[i]));
  }

  template <int kIndex, class Values>
  TREADLE_DEVICE void store(const Values& values) const {
    constexpr int kDistinctRuns = kIs<kIndex, Access::kScalar> || kIsRepeated<kIndex> ? 1 : kRuns;
    constexpr int kDistinctInRun = kIs<kIndex, Access::kScalar> || kIs<kIndex, Access::kUniform> ? 1 : kWidth;
    const auto& operand = operands[kIndex];
#pragma unroll
    for (int run = 0; run < kDistinctRuns; ++run) {
      if constexpr (kIsVector<kIndex>) {
        const auto& first = points.first[run];
        if (kIsRepeated<kIndex> ? first.writes(operand) : first.inside) {
          store_vector(vector_address<kIndex>(run), 0, slice<kWidth>(values, run * kWidth));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kDistinctInRun; ++i) {
          store_at<kIndex>(operands, points[run * kWidth + i], values[run * kWidth + i]);
        }
      }
    }
#pragma unroll
    for (int i = kWidth * kRuns; i < kCount; ++i) store_at<kIndex>(operands, points[i], values[i]);
  }

  template <class Reducer, class Values>
  TREADLE_DEVICE auto block_reduce(const Values& values) const {
    Vec<typename Reducer::Value, kRuns> results;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      auto state = Reducer::of(slice<kWidth>(values, run * kWidth));
#pragma unroll
      for (int distance = 1; distance < kBlockSize / kWidth; distance *= 2) {
        state = Reducer::combine(state, shuffle_words_xor(state, distance));
      }
      results[run] = Reducer::result(state);
    }
    return repeat<kCount, kWidth>(results);
  }

  /// Butterflies within each run, and then between the lanes of its block.
  template <class Values>
  TREADLE_DEVICE auto block_hadamard(const Values& values) const {
    auto result = make_vec<kCount>([&](int i) { return values[i]; });
#pragma unroll
    for (int distance = 1; distance < kBlockSize; distance *= 2) {
      const auto own = result;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool is_in_run = distance < kWidth;
        const auto other = is_in_run ? own[i ^ distance] : shuffle_words_xor(own[i], distance / kWidth);
        const bool is_second = is_in_run ? i & distance : ptx::lane_index() & (distance / kWidth);
        result[i] = other + (is_second ? -own[i] : own[i]);
      }
    }
    return result;
  }

  template <class Values>
  TREADLE_DEVICE auto block_swap(const Values& values) const {
    constexpr int kHalf = kBlockSize / 2;
    return make_vec<kCount>(
        [&](int i) { return kHalf < kWidth ? values[i ^ kHalf] : shuffle_words_xor(values[i], kHalf / kWidth); });
  }

  template <int kIndex, class Values, class Offsets, class Mask>
  TREADLE_DEVICE void block_scatter(const Values& values, const Offsets& offsets, const Mask& mask) const {
    this->template scatter<kIndex>(values, offsets, make_vec<kCount>([&](int i) {
                                     return i % kWidth == 0 && ptx::lane_index() % (kBlockSize / kWidth) == 0 &&
                                            mask[i];
                                   }));
  }

  template <int kIndex>
  TREADLE_DEVICE void* vector_address(int run) const {
    using T = ElementAt<Fusion, kIndex>;
    const auto offset = vector_offset<kIndex>(points.first[run]);
    // In a stretch the distances from the first run are constants, which become part of the instructions.
    const auto origin = kWidth == 1 && kRuns >= kStretchRuns ? vector_offset<kIndex>(points.first[0]) : 0;
    return byte_of<T>(byte_of<T>(operands[kIndex].pointer(), origin), offset - origin);
  }

 private:
  template <int kIndex, class Place>
  TREADLE_DEVICE auto vector_offset(Place point) const {
    const auto along_row = point.coordinates[Fusion::kRank - 1];  // Its stride is known to be 1.
    point.coordinates[Fusion::kRank - 1] = 0;
    return point.offset_in(operands[kIndex]) + along_row;
  }

  template <int kIndex, class Place>
  TREADLE_DEVICE auto element(Place point) const {
    point.inside = true;
    return read_at<kIndex>(operands, point);
  }

  template <int kIndex>
  TREADLE_DEVICE Vec<ElementAt<Fusion, kIndex>, kWidth> read_run(int run) const {
    const auto& first = points.first[run];
    if constexpr (kIsVector<kIndex>) {
      return load_vector<ElementAt<Fusion, kIndex>, kWidth>(vector_address<kIndex>(run), 0);
    } else if constexpr (kIs<kIndex, Access::kShifted>) {
      return load_shifted<ElementAt<Fusion, kIndex>, kWidth>(vector_address<kIndex>(run));
    } else if constexpr (!kIs<kIndex, Access::kUniform>) {
      return make_vec<kWidth>([&](int i) { return element<kIndex>(points[run * kWidth + i]); });
    } else {
      const auto before = element<kIndex>(first);
      const auto after = element<kIndex>(points.last[run]);
      return make_vec<kWidth>([&](int i) { return points.is_in_last_row(run * kWidth + i) ? after : before; });
    }
  }
};

}  // namespace treadle::kernels::map
