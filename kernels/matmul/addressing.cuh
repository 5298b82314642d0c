// From positions in a product to places in its factors and in its result.
#pragma once

#include "fusion/fusion.cuh"
#include "matmul/params.h"
#include "ptx/kernel.cuh"

namespace treadle::kernels::matmul {

inline constexpr int kNowhere = -1;

/// What `position` stands for; kNowhere if that is out of range, or the position is not `inside`.
TREADLE_DEVICE int looked_up(const IndexParams& index, int position, bool inside) {
  const int found = inside ? ptx::load_global(index.indices + position * index.stride) : kNowhere;
  return uint32_t(found) < uint32_t(index.limit) ? found : kNowhere;
}

/// The same where there may be no index.
TREADLE_DEVICE int selected(const IndexParams& index, int position, bool inside) {
  return index.indices != nullptr ? looked_up(index, position, inside) : inside ? position : kNowhere;
}

TREADLE_DEVICE int64_t batch_offset(const StridedParams& matrix, int batch) {
  int64_t offset = 0;
#pragma unroll 1
  for (int axis = 0; axis < matrix.batch_rank; ++axis) {
    offset += matrix.batch_axes[axis].coordinate(batch) * matrix.batch_strides[axis];
  }
  return offset;
}

/// Row 0 and column 0 of a batch entry of the result.
template <int kRank>
TREADLE_DEVICE Point<kRank> matrix_origin(const ResultParams& result, int batch) {
  Point<kRank> origin{};
#pragma unroll
  for (int axis = 0; axis < kRank - 2; ++axis) origin.coordinates[axis] = result.batch_axes[axis].coordinate(batch);
  return origin;
}

template <int kRank>
TREADLE_DEVICE Point<kRank> point_in(Point<kRank> origin, int row, int column, int columns) {
  origin.coordinates[kRank - 2] = row;
  origin.coordinates[kRank - 1] = column;
  origin.inside = row != kNowhere && column < columns;
  return origin;
}

}  // namespace treadle::kernels::matmul
