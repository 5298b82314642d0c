// Software conversions for the 8-bit and 4-bit floating-point formats, on the host and the device.
#pragma once

#include "types.h"

namespace treadle::kernels {

template <class T>
struct Minifloat;
template <>
struct Minifloat<Float8E4M3> {
  static constexpr int kMantissaBits = 3, kBias = 7;
  static constexpr uint32_t kLargestCode = 0x7e, kNanCode = 0x7f;
};
template <>
struct Minifloat<Float8E5M2> {
  static constexpr int kMantissaBits = 2, kBias = 15;
  static constexpr uint32_t kLargestCode = 0x7b, kNanCode = 0x7f;
};
template <>
struct Minifloat<Float4E2M1> {
  static constexpr int kMantissaBits = 1, kBias = 1;
  static constexpr uint32_t kLargestCode = 7, kNanCode = 7;  // It has no NaN; hardware gives the largest value too.
};

inline constexpr uint32_t kFloatInfinityBits = 0x7f800000, kFloatNanBits = 0x7fc00000;

// Device code cannot refer to the constants, so these pass copies.
TREADLE_HOST_DEVICE float float_infinity() { return bit_cast<float>(uint32_t{kFloatInfinityBits}); }
TREADLE_HOST_DEVICE float float_nan() { return bit_cast<float>(uint32_t{kFloatNanBits}); }

template <class T>
TREADLE_HOST_DEVICE float decode_minifloat(T value) {
  using Format = Minifloat<T>;
  constexpr uint32_t kSign = 1U << (kBits<T> - 1);
  const uint32_t code = value.bits & (kSign - 1);
  // Shifted into place, the code is an fp32 number (subnormals included) with the wrong bias.
  const float rebias = bit_cast<float>(uint32_t{254 - Format::kBias} << 23);
  uint32_t bits = bit_cast<uint32_t>(bit_cast<float>(code << (23 - Format::kMantissaBits)) * rebias);
  if (code > Format::kLargestCode) {
    bits = kIsSame<T, Float8E5M2> && code == Format::kLargestCode + 1 ? kFloatInfinityBits : kFloatNanBits;
  }
  return bit_cast<float>(bits | (value.bits & kSign) << (32 - kBits<T>));
}

/// Rounds to nearest even and saturates. The encoders have no branches, which would keep a compiler from sharing the
/// work on equal values.
template <class T>
TREADLE_HOST_DEVICE T encode_minifloat(float value) {
  using Format = Minifloat<T>;
  constexpr int kDropped = 23 - Format::kMantissaBits;
  constexpr uint32_t kSmallestNormal = uint32_t{128 - Format::kBias} << 23;
  constexpr uint32_t kLargest = (Format::kLargestCode << kDropped) + kSmallestNormal - (1U << 23);
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t clamped = min(magnitude, kLargest);
  const uint32_t power = max(clamped & kFloatInfinityBits, kSmallestNormal);
  // In this sum, one unit of the last place is one step of the format, so the addition does the rounding.
  const uint32_t shifter = power + (kDropped << 23);
  const uint32_t steps = bit_cast<uint32_t>(bit_cast<float>(clamped) + bit_cast<float>(shifter)) - shifter;
  const uint32_t code = (steps + ((power - kSmallestNormal) >> kDropped)) | bits >> 31 << (kBits<T> - 1);
  return {static_cast<uint8_t>(magnitude > kFloatInfinityBits ? Format::kNanCode : code)};
}

template <>
TREADLE_HOST_DEVICE float decode_minifloat(Float8E8M0 value) {
  // The top bit of the mantissa makes 2^-127 of zero, and NaN of infinity.
  const bool is_extreme = static_cast<uint8_t>(value.bits + 1) < 2;
  return bit_cast<float>(uint32_t{value.bits} << 23 | uint32_t{is_extreme} << 22);
}

/// E8M0 holds scales, so it rounds the magnitude up: what is divided by the result cannot overflow.
template <>
TREADLE_HOST_DEVICE Float8E8M0 encode_minifloat(float value) {
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffff;
  const uint32_t code = min((magnitude + 0x7fffff) >> 23, 0xfeU) + (magnitude > kFloatInfinityBits);
  return {static_cast<uint8_t>(magnitude > 1U << 22 ? code : 0)};
}

}  // namespace treadle::kernels
