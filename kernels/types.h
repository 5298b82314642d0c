// The types that host and device code share. NVRTC has no standard headers, so this file includes none.
#pragma once

#ifdef __CUDACC__
#define TREADLE_DEVICE __device__ __forceinline__
#define TREADLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TREADLE_DEVICE inline
#define TREADLE_HOST_DEVICE inline
#endif

namespace treadle::kernels {

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;

// Storage formats. They have no arithmetic: values are widened first.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
struct Float8E8M0 {
  uint8_t bits;
};
// These three take a byte each in registers and are packed in memory, lowest bits first.
struct Float4E2M1 {
  uint8_t bits;
};
struct Int4 {
  uint8_t bits;
};
struct Bit {
  uint8_t bits;
};

template <class T>
struct Complex {
  T real, imag;
};

/// Bits that one element takes in memory.
template <class T>
inline constexpr int kBits = 8 * sizeof(T);
template <>
inline constexpr int kBits<Float4E2M1> = 4;
template <>
inline constexpr int kBits<Int4> = 4;
template <>
inline constexpr int kBits<Bit> = 1;

/// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Conditional = typename Choice<kCondition, Then, Else>::Type;

template <class To, class From>
TREADLE_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

template <class A, class B>
TREADLE_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
TREADLE_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
TREADLE_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TREADLE_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace treadle::kernels
