// Conversions between all element types, as Term::Kind::kCast defines them.
#pragma once

#include "fusion/vec.cuh"
#include "numeric/minifloat.h"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace treadle::kernels {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kHasFp8Instructions = false;
#else
inline constexpr bool kHasFp8Instructions = true;
#endif

/// Whether one instruction converts two values of T.
template <class T>
inline constexpr bool kConvertsInPairs = kIsSame<T, Float16> || kIsSame<T, BFloat16> ||
                                         (kHasFp8Instructions && (kIsSame<T, Float8E4M3> || kIsSame<T, Float8E5M2>));

template <class T>
inline constexpr int64_t kLargestInteger = kIsSame<T, uint8_t> ? 255 : int64_t(~uint64_t{0} >> (65 - kBits<T>));
template <class T>
inline constexpr int64_t kLowestInteger = kIsSame<T, uint8_t> ? 0 : -kLargestInteger<T> - 1;

/// Exact.
template <class T>
TREADLE_DEVICE Widened<T> widen(T value) {
  if constexpr (kIsWidened<T> || kIsSame<T, int8_t> || kIsSame<T, uint8_t>)
    return value;
  else if constexpr (kIsSame<T, Bit>)
    return value.bits != 0;
  else if constexpr (kIsSame<T, Int4>)
    return (value.bits & 7) - (value.bits & 8);
  else if constexpr (sizeof(T) == 2)
    return ptx::to_float(value);
  else if constexpr (kConvertsInPairs<T>)
    return ptx::to_float(Float16{uint16_t(ptx::unpack_to_half2<T>(value.bits))});
  else
    return decode_minifloat(value);
}

template <class To, class From>
TREADLE_DEVICE To to_integer(From value) {
  if constexpr (kIsSame<From, bool>) {
    return to_integer<To>(int32_t{value});
  } else if constexpr (kIsSame<From, float> && !kIsSame<To, int64_t>) {
    return to_integer<To>(ptx::to_int32(value));
  } else if constexpr (!kIsInteger<From>) {
    return to_integer<To>(value != value ? int64_t{0} : ptx::to_int64(value));
  } else if constexpr (kBits<To> >= kBits<From>) {
    return value;
  } else {
    const From clamped = min(max(value, From(kLowestInteger<To>)), From(kLargestInteger<To>));
    if constexpr (kIsSame<To, Int4>)
      return {uint8_t(clamped & 15)};
    else
      return To(clamped);
  }
}

template <class To, class From>
TREADLE_DEVICE To convert(From value) {
  if constexpr (kIsSame<To, From>) {
    return value;
  } else if constexpr (!kIsWidened<From>) {
    return convert<To>(widen(value));
  } else if constexpr (kIsComplex<To>) {
    using Real = decltype(To::real);
    if constexpr (kIsComplex<From>)
      return {Real(value.real), Real(value.imag)};
    else
      return {Real(value), 0};
  } else if constexpr (kIsComplex<From>) {
    return convert<To>(value.real);
  } else if constexpr (kIsSame<Widened<To>, bool>) {
    return To{value != From{}};
  } else if constexpr (kIsInteger<To>) {
    return to_integer<To>(value);
  } else if constexpr (kIsWidened<To>) {
    return To(value);
  } else if constexpr (kConvertsInPairs<To>) {
    return {decltype(To::bits)(ptx::pack<To>(float(value), 0))};
  } else {
    return encode_minifloat<To>(float(value));
  }
}

/// Values 2 * pair and 2 * pair + 1.
template <class T, int N>
TREADLE_DEVICE Vec<float, 2> widen_pair(const Vec<T, N>& from, int pair) {
  if constexpr (kIsSame<T, BFloat16>) {
    return {{bit_cast<float>(from.words[pair] << 16), bit_cast<float>(from.words[pair] & 0xffff0000)}};
  } else {
    uint32_t halves;
    if constexpr (kIsSame<T, Float16>)
      halves = from.words[pair];
    else
      halves = ptx::unpack_to_half2<T>(uint16_t(from.words[pair / 2] >> pair % 2 * 16));
    return {{ptx::to_float(Float16{uint16_t(halves)}), ptx::to_float(Float16{uint16_t(halves >> 16)})}};
  }
}

/// Eight values as E2M1, for which Hopper has no instruction. Unlike encode_minifloat, this leaves about half of the
/// work to the floating-point pipe; with integers alone, quantisation cannot keep up with memory.
template <int N>
TREADLE_DEVICE uint32_t pack_e2m1(const Vec<float, N>& from, int first) {
  // In a sum with this, the last place is 1: the addition rounds, and the low bits are the result.
  constexpr float kShifter = 0x1p23F;
  uint32_t codes = 0, signs = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float value = ptx::min(from[first + i], 6.0F), size = ptx::abs(value);  // NaN becomes 6.
    // The code is a concave function of the size, with a line for each spacing of the format's values.
    const float code = ptx::min(ptx::min(ptx::fma(size, 2.0F, kShifter), size + (kShifter + 2)),
                                ptx::min(ptx::fma(size, 0.5F, kShifter + 4), kShifter + 7));
    codes = codes * 16 + bit_cast<uint32_t>(code);
    signs = signs << 4 | bit_cast<uint32_t>(value) >> 28;
  }
  return codes - bit_cast<uint32_t>(float{kShifter}) * 0x11111111U + (signs & 0x88888888U);
}

template <class To, class From, int N>
TREADLE_DEVICE Vec<To, N> cast(const Vec<From, N>& from) {
  Vec<To, N> result{};
  if constexpr (kIsSame<To, From>) {
    result = from;
  } else if constexpr (kIsSame<To, float> && kConvertsInPairs<From> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) insert(result, i, widen_pair(from, i / 2));
  } else if constexpr (kIsSame<From, float> && kConvertsInPairs<To> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      result.words[i / result.kPerWord] |= ptx::pack<To>(from[i], from[i + 1]) << i % result.kPerWord * kBits<To>;
    }
  } else if constexpr (kIsSame<From, float> && kIsSame<To, Float4E2M1> && N % 8 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 8) result.words[i / 8] = pack_e2m1(from, i);
  } else {
    result = make_vec<N>([&](int i) { return convert<To>(from[i]); });
  }
  return result;
}

template <class To, class From, int N, int kDistinct, int kSpan>
TREADLE_DEVICE Repeated<To, N, kDistinct, kSpan> cast(const Repeated<From, N, kDistinct, kSpan>& from) {
  return {cast<To>(from.distinct)};
}

}  // namespace treadle::kernels
