// What every rung is given: a [m, k] and b [k, n], and the graph's work on their product, such as alpha and beta.
#pragma once

#include "fusion/fusion.cuh"
#include "ladder/params.h"
#include "primitives/fragment.cuh"

namespace treadle::kernels::ladder {

using Quad = Vec<float, 4>;

/// Elements beyond its edges read as zeros, which is what makes every rung right for every size.
template <class T>
struct Matrix : MatrixParams {
  TREADLE_DEVICE const T* address_of(int row, int column) const {
    return static_cast<const T*>(data) + row * stride + column;
  }

  TREADLE_DEVICE T at(int row, int column) const {
    return row < rows && column < columns ? ptx::load_global(address_of(row, column)) : T{};
  }

  /// `column` is a multiple of 4. One instruction, except at an edge.
  TREADLE_DEVICE Quad quad_at(int row, int column) const {
    const T* first = address_of(row, column);
    const int left = row < rows ? columns - column : 0;
    if (is_aligned && left >= 4) return load_vector<T, 4>(first, 0);
    return make_vec<4>([&](int i) { return i < left ? ptx::load_global(first + i) : T{}; });
  }
};

struct Position {
  int row, column;
};

template <class T, class Body>
struct Gemm {
  Matrix<T> a, b;
  Operands<Body> operands;

  TREADLE_DEVICE int depth() const { return a.columns; }

  /// The first element of this block's tile of the result.
  template <int kRows, int kColumns>
  TREADLE_DEVICE Position tile() const {
    const int tiles_in_row = ceil_div(b.columns, kColumns);
    return {ptx::block_index() / tiles_in_row * kRows, ptx::block_index() % tiles_in_row * kColumns};
  }

  /// Runs the graph's work on one element of the product, which ends by storing it. There may be no such element.
  TREADLE_DEVICE void finish(int row, int column, float sum) const {
    Io io{{operands, {{{row, column}, row < a.rows && column < b.columns}}}, sum};
    Body::run(io);
  }

  /// The same for a warpgroup's 64 rows of sums from the tensor cores.
  template <int kColumns>
  TREADLE_DEVICE void finish(Position first, const Accumulator<kColumns>& sums) const {
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) finish(first.row + sums.row(i), first.column + sums.column(i), sums[i]);
  }

 private:
  struct Io : GeneralIo<Body, OnePoint<Point<2>>> {
    float sum;

    template <int>
    TREADLE_DEVICE auto anchor() const {
      return splat(sum);
    }
  };
};

}  // namespace treadle::kernels::ladder
