// Running reductions on the CPU, and the arithmetic that they share with the pointwise functions.
#pragma once

#include <memory>

#include "engines/cpu/elements.h"
#include "graph/expression.h"

namespace treadle::cpu {

/// Signed overflow is undefined in C++, but expressions wrap.
template <class T>
auto wrapping(T value) {
  if constexpr (Integer<T>) {
    return static_cast<std::make_unsigned_t<T>>(value);
  } else {
    return value;
  }
}

template <class T>
T add(T a, T b) {
  return static_cast<T>(wrapping(a) + wrapping(b));
}
template <class T>
T subtract(T a, T b) {
  return static_cast<T>(wrapping(a) - wrapping(b));
}
template <class T>
T multiply(T a, T b) {
  return static_cast<T>(wrapping(a) * wrapping(b));
}
// These pass NaN on.
template <class T>
T smaller(T a, T b) {
  return a < b || std::isnan(a) ? a : b;
}
template <class T>
T larger(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

/// An array of running reductions of one widened type. Floating-point totals are kept in double precision.
class Totals {
 public:
  static std::unique_ptr<Totals> make(Reducer reducer, Dtype dtype);
  virtual ~Totals() = default;

  virtual void reset(int64_t count) = 0;
  /// All the values into one total.
  virtual void add_run(int64_t total, const void* values, int64_t count) = 0;
  /// One value into each total from `first`.
  virtual void add_each(int64_t first, const void* values, int64_t count) = 0;
  /// `other` came from the same call to `make`, and has as many totals.
  virtual void merge(const Totals& other) = 0;
  virtual void read(int64_t first, int64_t count, void* results) const = 0;
};

}  // namespace treadle::cpu
