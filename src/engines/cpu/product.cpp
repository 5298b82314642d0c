#include "engines/cpu/product.h"

#include "engines/cpu/elements.h"

namespace treadle::cpu {
namespace {

/// Adds multiples of the rows of `b`.
template <class T>
void add_rows(const MatrixView<T>& a, const MatrixView<T>& b, T* sums, int64_t pitch) {
  const int64_t columns = b.columns;
  std::vector<T> gathered(b.is_row_major ? 0 : columns);
  for (int64_t k = 0; k < b.rows; ++k) {
    for (int64_t n = 0; n < std::ssize(gathered); ++n) gathered[n] = b.at(k, n);
    const T* row = b.is_row_major ? b.data + k * b.pitch : gathered.data();
    for (int64_t m = 0; m < a.rows; ++m) {
      const T left = a.at(m, k);
      for (int64_t n = 0; n < columns; ++n) sums[m * pitch + n] += times(left, row[n]);
    }
  }
}

template <int kOrder, class T>
auto mapped(T* data, int64_t rows, int64_t columns, int64_t pitch) {
  using Matrix = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
  using Mapped = std::conditional_t<std::is_const_v<T>, const Matrix, Matrix>;
  return Eigen::Map<Mapped, Eigen::Unaligned, Eigen::OuterStride<>>(data, rows, columns, pitch);
}

template <class T, class Visit>
void with_mapped(const MatrixView<T>& view, Visit visit) {
  view.is_row_major ? visit(mapped<Eigen::RowMajor>(view.data, view.rows, view.columns, view.pitch))
                    : visit(mapped<Eigen::ColMajor>(view.data, view.rows, view.columns, view.pitch));
}

}  // namespace

template <class T>
void add_product(const MatrixView<T>& a, const MatrixView<T>& b, T* sums, int64_t pitch) {
  // Each further type would cost seconds of compiling Eigen, which is also slow at outer products.
  if constexpr (std::is_floating_point_v<T>) {
    if (a.columns > 1) {
      auto result = mapped<Eigen::RowMajor>(sums, a.rows, b.columns, pitch);
      return with_mapped(
          a, [&](const auto& left) { with_mapped(b, [&](const auto& right) { result.noalias() += left * right; }); });
    }
  }
  add_rows(a, b, sums, pitch);
}

#define TREADLE_PRODUCT_OF(T) \
  template void add_product(const MatrixView<T>&, const MatrixView<T>&, std::add_pointer_t<T>, int64_t);
TREADLE_PRODUCT_OF(float)
TREADLE_PRODUCT_OF(double)
TREADLE_PRODUCT_OF(uint32_t)
TREADLE_PRODUCT_OF(uint64_t)
TREADLE_PRODUCT_OF(std::complex<float>)
TREADLE_PRODUCT_OF(std::complex<double>)

}  // namespace treadle::cpu
