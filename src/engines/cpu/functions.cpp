#include "engines/cpu/functions.h"

#include <Eigen/Core>
#include <unsupported/Eigen/SpecialFunctions>

#include "engines/cpu/elements.h"
#include "engines/cpu/reducers.h"
#include "kernels/numeric/philox.h"

namespace treadle::cpu {
namespace {

using enum Function;

template <class... Arguments, class Scalar>
RunFunction each(Scalar /*captureless*/) {
  return [](void* result, const std::array<const void*, 3>& arguments, int64_t count) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      auto* __restrict out = static_cast<std::invoke_result_t<Scalar, Arguments...>*>(result);
      const std::tuple in{static_cast<const Arguments*>(arguments[kIndex])...};
      for (int64_t i = 0; i < count; ++i) out[i] = Scalar{}(std::get<kIndex>(in)[i]...);
    }(std::index_sequence_for<Arguments...>{});
  };
}

/// For the transcendentals of activations, which Eigen vectorises.
template <class T, class Formula>
RunFunction vectorised(Formula /*captureless*/) {
  return [](void* result, const std::array<const void*, 3>& arguments, int64_t count) {
    using Array = Eigen::Array<T, Eigen::Dynamic, 1>;
    Array::Map(static_cast<T*>(result), count) = Formula{}(Array::Map(static_cast<const T*>(arguments[0]), count));
  };
}

/// Eigen's stops at a tiny positive value, but a masked score must give exactly zero.
template <Real T>
void exponential(void* result, const std::array<const void*, 3>& arguments, int64_t count) {
  vectorised<T>([](const auto& a) { return a.exp(); })(result, arguments, count);
  const T lowest = std::log(std::numeric_limits<T>::min());
  auto* out = static_cast<T*>(result);
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<const T*>(arguments[0])[i] < lowest ? 0 : out[i];
}

template <Real T>
RunFunction of_reals(Function function) {
  switch (function) {
    case kMod: return each<T, T>([](T a, T b) { return std::fmod(a, b); });
    case kAbs: return each<T>([](T a) { return std::abs(a); });
    case kPow: return each<T, T>([](T a, T b) { return std::pow(a, b); });
    case kFloor: return each<T>([](T a) { return std::floor(a); });
    case kCeil: return each<T>([](T a) { return std::ceil(a); });
    case kExp: return exponential<T>;
    case kExpm1: return vectorised<T>([](const auto& a) { return a.expm1(); });
    case kLog: return each<T>([](T a) { return std::log(a); });
    case kLog1p: return vectorised<T>([](const auto& a) { return a.log1p(); });
    case kSqrt: return each<T>([](T a) { return std::sqrt(a); });
    case kRsqrt: return each<T>([](T a) { return 1 / std::sqrt(a); });
    case kSin: return each<T>([](T a) { return std::sin(a); });
    case kCos: return each<T>([](T a) { return std::cos(a); });
    case kTan: return each<T>([](T a) { return std::tan(a); });
    case kTanh: return vectorised<T>([](const auto& a) { return a.tanh(); });
    case kSigmoid: return vectorised<T>([](const auto& a) { return ((-a).exp() + 1).inverse(); });
    case kErf: return vectorised<T>([](const auto& a) { return a.erf(); });
    default: return each<T, T>([](T a, T b) { return std::complex<T>(a, b); });
  }
}

template <Integer T>
RunFunction of_integers(Function function) {
  constexpr int kShiftMask = 8 * sizeof(T) - 1;
  switch (function) {
    case kMod: return each<T, T>([](T a, T b) -> T { return b == 0 || b == -1 ? 0 : a % b; });
    case kAbs: return each<T>([](T a) { return a < 0 ? subtract<T>(0, a) : a; });
    case kBitAnd: return each<T, T>([](T a, T b) -> T { return a & b; });
    case kShiftRight: return each<T, T>([](T a, T b) -> T { return a >> (b & kShiftMask); });
    default:
      return each<T, T, T>([](T seed, T offset, T index) { return kernels::random_uniform(seed, offset, index); });
  }
}

template <class T>
RunFunction of_ordered(Function function) {
  switch (function) {
    case kMin: return each<T, T>([](T a, T b) { return smaller(a, b); });
    case kMax: return each<T, T>([](T a, T b) { return larger(a, b); });
    case kEqual: return each<T, T>([](T a, T b) { return a == b; });
    case kNotEqual: return each<T, T>([](T a, T b) { return a != b; });
    case kLess: return each<T, T>([](T a, T b) { return a < b; });
    case kLessEqual: return each<T, T>([](T a, T b) { return a <= b; });
    default:
      if constexpr (Real<T>) {
        return of_reals<T>(function);
      } else {
        return of_integers<T>(function);
      }
  }
}

template <class T>
T divide(T a, T b) {
  if constexpr (Integer<T>) {
    if (b == 0) return 0;
    if (b == -1) return subtract<T>(0, a);
  }
  return a / b;
}

template <class T>
RunFunction of_numbers(Function function) {
  switch (function) {
    case kAdd: return each<T, T>([](T a, T b) { return add(a, b); });
    case kSub: return each<T, T>([](T a, T b) { return subtract(a, b); });
    case kMul: return each<T, T>([](T a, T b) { return multiply(a, b); });
    case kDiv: return each<T, T>([](T a, T b) { return divide(a, b); });
    case kNeg: return each<T>([](T a) { return static_cast<T>(-wrapping(a)); });
    default:
      if constexpr (kIsComplex<T>) {
        return each<T>([](T a) { return a.imag(); });
      } else {
        return of_ordered<T>(function);
      }
  }
}

RunFunction of_bools(Function function) {
  switch (function) {
    case kAnd: return each<bool, bool>([](bool a, bool b) { return a && b; });
    case kOr: return each<bool, bool>([](bool a, bool b) { return a || b; });
    default: return each<bool>([](bool a) { return !a; });
  }
}

}  // namespace

RunFunction function_on_runs(Function function, Dtype argument) {
  return with_widened_type(argument, [&]<class T>(T) {
    if (function == kSelect) return each<uint8_t, T, T>([](uint8_t mask, T a, T b) { return mask != 0 ? a : b; });
    if constexpr (std::is_same_v<T, bool>) {
      return of_bools(function);
    } else {
      return of_numbers<T>(function);
    }
  });
}

RunFunction cast_on_runs(Dtype to, Dtype from) {
  return with_widened_type(to, [&]<class To>(To) {
    return with_widened_type(
        from, []<class From>(From) { return each<From>([](From value) { return convert<To>(value); }); });
  });
}

}  // namespace treadle::cpu
