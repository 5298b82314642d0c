// The value of a tensor that carries its own.
#pragma once

#include <type_traits>

#include "treadle/enums.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names, declared here so that its headers are not needed.
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier)

namespace treadle::detail {

template <class T>
inline constexpr DataType_t kScalarType = std::is_same_v<T, float>           ? DataType_t::FLOAT
                                          : std::is_same_v<T, double>        ? DataType_t::DOUBLE
                                          : std::is_same_v<T, __half>        ? DataType_t::HALF
                                          : std::is_same_v<T, __nv_bfloat16> ? DataType_t::BFLOAT16
                                          : !std::is_integral_v<T>           ? DataType_t::NOT_SET
                                          : sizeof(T) > sizeof(int32_t)      ? DataType_t::INT64
                                                                             : DataType_t::INT32;

template <class T>
using IfScalar = std::enable_if_t<kScalarType<T> != DataType_t::NOT_SET>;

struct Scalar {
  DataType_t type = DataType_t::NOT_SET;
  double real = 0;
  int64_t integer = 0;

  Scalar() = default;
  template <class T, class = IfScalar<T>>
  Scalar(const T& value) : type(kScalarType<T>) {  // NOLINT(google-explicit-constructor)
    if constexpr (std::is_integral_v<T>) integer = static_cast<int64_t>(value);
    real = static_cast<std::conditional_t<std::is_arithmetic_v<T>, double, float>>(value);
  }

  bool is_set() const { return type != DataType_t::NOT_SET; }
  template <class Variant>
  Variant as() const {
    if (type == DataType_t::INT64) return integer;
    if (type == DataType_t::INT32) return static_cast<int32_t>(integer);
    if (type == DataType_t::DOUBLE) return real;
    return static_cast<float>(real);
  }
};

}  // namespace treadle::detail
