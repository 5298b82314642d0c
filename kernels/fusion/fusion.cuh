// Everything that a generated Fusion struct needs, and an Io that serves any operand an element at a time.
//
// Fusion::run(io) evaluates an expression at the N points that `io` stands for. It calls, with Vecs of N values or of
// 1:
//   read<operand>(), store<operand>(value), gather<operand>(offset, mask), scatter<operand>(value, offset, mask),
//   anchor<index>(), yield<index>(value), row_reduce<Reducer>(value), block_reduce<Reducer>(value),
//   block_hadamard(value) and block_scatter<operand>(value, offset, mask).
// GeneralIo has the first four. A kernel derives from it, adds those of the rest that its steps use, and hides `read`
// and `store` with versions that take its fast paths and leave the other operands to GeneralIo.
#pragma once

#include "fusion/cast.cuh"
#include "fusion/functions.cuh"
#include "fusion/memory.cuh"
#include "fusion/operands.cuh"
#include "fusion/reducers.cuh"

namespace treadle::kernels {

/// A place in an expression's box. One that is not `inside` touches no memory, and reads as zero bits.
template <int kRank, class Coordinate = int, class Offset = int64_t>
struct Point {
  Coordinate coordinates[max(kRank, 1)];
  bool inside;

  TREADLE_DEVICE Offset offset_in(const OperandArgument<kRank>& operand) const {
    Offset offset = 0;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) offset += coordinates[axis] * Offset(operand.strides[axis]);
    return offset;
  }

  /// Of the points that share an element of a broadcast operand, the first writes it.
  TREADLE_DEVICE bool writes(const OperandArgument<kRank>& operand) const {
    bool is_first = inside;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) is_first &= coordinates[axis] == 0 || operand.strides[axis] != 0;
    return is_first;
  }
};

/// An operand's value at one point.
template <int kIndex, class Fusion, class AnyPoint>
TREADLE_DEVICE ElementAt<Fusion, kIndex> read_at(const Operands<Fusion>& operands, const AnyPoint& point) {
  using T = ElementAt<Fusion, kIndex>;
  constexpr Role kRole = OperandAt<Fusion, kIndex>::kRole;
  const auto& operand = operands[kIndex];
  if constexpr (kRole == Role::kValue)
    return operand.template value<T>();
  else if constexpr (kRole == Role::kIndex)
    return T(operand.base + point.offset_in(operand));
  else
    return point.inside ? load_element<T>(operand.pointer(), point.offset_in(operand)) : T{};
}

template <int kIndex, class Fusion, class AnyPoint>
TREADLE_DEVICE void store_at(const Operands<Fusion>& operands, const AnyPoint& point, ElementAt<Fusion, kIndex> value) {
  if (point.writes(operands[kIndex]))
    store_element(operands[kIndex].pointer(), point.offset_in(operands[kIndex]), value);
}

/// `Points` has `kCount`, and an `operator[](i)` that gives a Point. `i` is a constant once loops are unrolled.
template <class Fusion, class Points>
struct GeneralIo {
  static constexpr int kCount = Points::kCount;

  const Operands<Fusion>& operands;
  Points points;

  template <int kIndex>
  TREADLE_DEVICE auto read() const {
    constexpr int kDistinct = OperandAt<Fusion, kIndex>::kRole == Role::kValue ? 1 : kCount;
    return make_vec<kDistinct>([&](int i) { return read_at<kIndex>(operands, points[i]); });
  }

  template <int kIndex, class Values>
  TREADLE_DEVICE void store(const Values& values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) store_at<kIndex>(operands, points[i], values[i]);
  }

  template <int kIndex, class Offsets, class Mask>
  TREADLE_DEVICE auto gather(const Offsets& offsets, const Mask& mask) const {
    using T = ElementAt<Fusion, kIndex>;
    return make_vec<kCount>([&](int i) {
      return points[i].inside && mask[i] ? load_element<T>(operands[kIndex].pointer(), offsets[i]) : T{};
    });
  }

  template <int kIndex, class Values, class Offsets, class Mask>
  TREADLE_DEVICE void scatter(const Values& values, const Offsets& offsets, const Mask& mask) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (points[i].inside && mask[i]) store_element(operands[kIndex].pointer(), offsets[i], values[i]);
    }
  }
};

/// The Points of a kernel that evaluates one at a time.
template <class AnyPoint>
struct OnePoint {
  static constexpr int kCount = 1;

  AnyPoint point;

  TREADLE_DEVICE AnyPoint operator[](int) const { return point; }
};

}  // namespace treadle::kernels
