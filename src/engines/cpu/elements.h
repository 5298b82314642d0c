// Run-time types as C++ types, and conversions between them with the rules of Term::Kind::kCast.
#pragma once

#include <cmath>
#include <complex>
#include <limits>

#include "support/dtype.h"

namespace treadle::cpu {

template <class T>
inline constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<std::complex<T>> = true;

template <class T>
concept Real = std::is_floating_point_v<T>;
template <class T>
concept Integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

/// Calls `visit(T{})` with the C++ type in which values of `dtype` are held.
template <class Visit>
decltype(auto) with_widened_type(Dtype dtype, Visit visit) {
  switch (widened(dtype)) {
    case Dtype::kFloat32: return visit(float{});
    case Dtype::kFloat64: return visit(double{});
    case Dtype::kInt32: return visit(int32_t{});
    case Dtype::kInt64: return visit(int64_t{});
    case Dtype::kBool: return visit(bool{});
    case Dtype::kComplex64: return visit(std::complex<float>{});
    default: return visit(std::complex<double>{});
  }
}

template <class T>
T times(T a, T b) {
  // The library's product mends infinities, which keeps a loop scalar. The GPU's does not either.
  if constexpr (kIsComplex<T>)
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  else
    return a * b;
}

template <class To, class From>
To convert(From from) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_same_v<To, bool>) {
    return from != From{};
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return convert<To>(from.real());
  } else if constexpr (Integer<To> && Real<From>) {
    if (std::isnan(from)) return 0;
    if (from >= -static_cast<From>(Limits::min())) return Limits::max();
    return from <= static_cast<From>(Limits::min()) ? Limits::min() : static_cast<To>(std::nearbyint(from));
  } else if constexpr (Integer<To> && sizeof(To) < sizeof(From)) {
    return static_cast<To>(std::min<From>(std::max<From>(from, Limits::min()), Limits::max()));
  } else {
    return static_cast<To>(from);
  }
}

}  // namespace treadle::cpu
