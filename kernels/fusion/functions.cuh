// A functor for each Function of graph/expression.h, on single values of widened types. On fp32 none of them compiles
// to a call, which would serialise the wgmma of a kernel around it.
#pragma once

#include "fusion/vec.cuh"
#include "numeric/philox.h"
#include "ptx/math.cuh"

namespace treadle::kernels::function {

/// Integers are added and multiplied as unsigned ones, for which wrapping is defined.
template <class T>
using Wrapping = Conditional<kIsSame<T, int32_t>, uint32_t, Conditional<kIsSame<T, int64_t>, uint64_t, T>>;

inline constexpr float kSmallestNormal = 0x1p-126F;

#define TREADLE_FUNCTION(Name, parameters, ...)       \
  struct Name {                                       \
    template <class T>                                \
    TREADLE_DEVICE auto operator() parameters const { \
      return __VA_ARGS__;                             \
    }                                                 \
  };

struct Add {
  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsComplex<T>)
      return {a.real + b.real, a.imag + b.imag};
    else
      return T(Wrapping<T>(a) + Wrapping<T>(b));
  }
};

struct Neg {
  template <class T>
  TREADLE_DEVICE T operator()(T a) const {
    if constexpr (kIsComplex<T>)
      return {-a.real, -a.imag};
    else
      return T(-Wrapping<T>(a));
  }
};

TREADLE_FUNCTION(Sub, (T a, T b), Add{}(a, Neg{}(b)))

struct Mul {
  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsComplex<T>)
      return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    else
      return T(Wrapping<T>(a) * Wrapping<T>(b));
  }
};

struct Div {
  /// One Newton step on the quotient makes it exact whenever it can be. The work on `b` is shared if that is broadcast.
  TREADLE_DEVICE float operator()(float a, float b) const {
    const float scale = ptx::abs(b) > 0x1p126F ? 0.25F : ptx::abs(b) < kSmallestNormal ? 0x1p24F : 1.0F;
    a *= scale;
    b *= scale;
    const float reciprocal = ptx::rcp_approx(b);
    const float estimate = a * reciprocal;
    const float refined = ptx::fma(ptx::fma(-b, estimate, a), reciprocal, estimate);
    return ptx::abs(refined) > 0 ? refined : estimate;  // The step turns infinities into NaN, and loses a zero's sign.
  }

  /// Smith's method, which does not square the divisor.
  template <class T>
  TREADLE_DEVICE Complex<T> operator()(Complex<T> a, Complex<T> b) const {
    if (ptx::abs(b.real) < ptx::abs(b.imag)) {
      a = {a.imag, -a.real};
      b = {b.imag, -b.real};
    }
    const T ratio = b.imag == 0 ? T{} : Div{}(b.imag, b.real);
    const T divisor = b.real + b.imag * ratio;
    return {Div{}(a.real + a.imag * ratio, divisor), Div{}(a.imag - a.real * ratio, divisor)};
  }

  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsInteger<T>)
      return b == 0 ? 0 : b == -1 ? Neg{}(a) : a / b;
    else
      return a / b;
  }
};

struct Mod {
  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsInteger<T>)
      return b == 0 || b == -1 ? 0 : a % b;
    else
      return ptx::fmod(a, b);
  }
};

struct Min {
  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsInteger<T>)
      return min(a, b);
    else
      return ptx::min_nan(a, b);
  }
};

struct Max {
  template <class T>
  TREADLE_DEVICE T operator()(T a, T b) const {
    if constexpr (kIsInteger<T>)
      return max(a, b);
    else
      return ptx::max_nan(a, b);
  }
};

struct Abs {
  template <class T>
  TREADLE_DEVICE T operator()(T a) const {
    if constexpr (kIsInteger<T>)
      return a < 0 ? Neg{}(a) : a;
    else
      return ptx::abs(a);
  }
};

struct Sqrt {
  TREADLE_DEVICE double operator()(double a) const { return ptx::sqrt(a); }

  TREADLE_DEVICE float operator()(float a) const {
    const bool is_tiny = a < 0x1p-64F;  // The remainder below would underflow.
    const float scaled = is_tiny ? a * 0x1p64F : a;
    const float reciprocal = ptx::rsqrt_approx(scaled);
    const float estimate = scaled * reciprocal;
    const float root = ptx::fma(ptx::fma(-estimate, estimate, scaled), 0.5F * reciprocal, estimate);
    return a == 0 || reciprocal == 0 ? a : is_tiny ? root * 0x1p-32F : root;
  }
};

struct Sigmoid {
  TREADLE_DEVICE double operator()(double a) const { return 1 / (1 + ptx::exp(-a)); }
  TREADLE_DEVICE float operator()(float a) const { return ptx::rcp_approx(1 + ptx::exp2_approx(a * -1.44269504F)); }
};

TREADLE_FUNCTION(Pow, (T a, T b), ptx::pow(a, b))
TREADLE_FUNCTION(Floor, (T a), ptx::floor(a))
TREADLE_FUNCTION(Ceil, (T a), ptx::ceil(a))
TREADLE_FUNCTION(Exp, (T a), ptx::exp(a))
TREADLE_FUNCTION(Expm1, (T a), ptx::expm1(a))
TREADLE_FUNCTION(Log, (T a), ptx::log(a))
TREADLE_FUNCTION(Log1p, (T a), ptx::log1p(a))
TREADLE_FUNCTION(Rsqrt, (T a), ptx::rsqrt(a))
TREADLE_FUNCTION(Sin, (T a), ptx::sin(a))
TREADLE_FUNCTION(Cos, (T a), ptx::cos(a))
TREADLE_FUNCTION(Tan, (T a), ptx::tan(a))
TREADLE_FUNCTION(Tanh, (T a), ptx::tanh(a))
TREADLE_FUNCTION(Erf, (T a), ptx::erf(a))

TREADLE_FUNCTION(BitAnd, (T a, T b), T(a& b))
TREADLE_FUNCTION(ShiftRight, (T a, T b), T(a >> (b & (kBits<T> - 1))))

TREADLE_FUNCTION(Equal, (T a, T b), a == b)
TREADLE_FUNCTION(NotEqual, (T a, T b), a != b)
TREADLE_FUNCTION(Less, (T a, T b), a < b)
TREADLE_FUNCTION(LessEqual, (T a, T b), a <= b)
TREADLE_FUNCTION(And, (T a, T b), a&& b)
TREADLE_FUNCTION(Or, (T a, T b), a || b)
TREADLE_FUNCTION(Not, (T a), !a)

TREADLE_FUNCTION(Select, (bool condition, T a, T b), condition ? a : b)
TREADLE_FUNCTION(Random, (T seed, T offset, T index), random_uniform(seed, offset, index))
TREADLE_FUNCTION(Imag, (T a), a.imag)
TREADLE_FUNCTION(Pair, (T real, T imag), Complex<T>{real, imag})

#undef TREADLE_FUNCTION

}  // namespace treadle::kernels::function
