// The product of two small matrices on one thread, for matmuls and convolutions.
#pragma once

#include <Eigen/Core>
#include <complex>

#include "engines/cpu/evaluator.h"

namespace treadle::cpu {

/// Eigen's order of additions depends on addresses unless they are aligned.
template <class T>
using Aligned = std::vector<T, Eigen::aligned_allocator<T>>;

template <class T>
struct MatrixView {
  const T* data = nullptr;
  int64_t rows = 0, columns = 0, pitch = 0;
  bool is_row_major = true;

  T at(int64_t row, int64_t column) const { return data[is_row_major ? row * pitch + column : column * pitch + row]; }
  MatrixView transposed() const { return {data, columns, rows, pitch, !is_row_major}; }
};

/// `sums` are row-major, with rows `pitch` apart.
template <class T>
void add_product(const MatrixView<T>& a, const MatrixView<T>& b, T* sums, int64_t pitch);

/// Calls `visit(T{})` with the type in which such sums are added. Integers are unsigned, so that they wrap.
template <class Visit>
auto with_sum_type(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat32: return visit(float{});
    case Dtype::kFloat64: return visit(double{});
    case Dtype::kInt32: return visit(uint32_t{});
    case Dtype::kInt64: return visit(uint64_t{});
    case Dtype::kComplex64: return visit(std::complex<float>{});
    default: return visit(std::complex<double>{});
  }
}

/// As read_widened, for the factor of such a sum: one in fp32 takes small integers too.
template <class T>
void read_factor(Dtype dtype, const std::byte* base, int64_t first, int64_t stride, int64_t count, T* to) {
  read_widened(dtype, base, first, stride, count, to);
  if constexpr (std::is_same_v<T, float>) {
    if (!is_integer(dtype)) return;
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(std::bit_cast<int32_t>(to[i]));
  }
}

}  // namespace treadle::cpu
