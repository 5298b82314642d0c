// Narrow floating-point formats, in integer arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "types.h"

namespace treadle::emulator {

// Codes above kLargest are NaN, except the first, which is infinity where the format has one.
template <int kExponentBits, int kMantissaBits, uint32_t kLargest, bool kHasInfinity, bool kSaturates>
struct MiniFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr uint32_t kMagnitudeMask = (1u << kSignShift) - 1;

  // Free of branches, so that loops over it vectorise.
  static float decode(uint32_t code) {
    const uint32_t magnitude = code & kMagnitudeMask;
    uint32_t bits = (magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23);
    if constexpr (kExponentBits < 8) {
      constexpr float kSmallest = std::bit_cast<float>((128 - kBias - kMantissaBits) << 23);
      const uint32_t subnormal = std::bit_cast<uint32_t>(float(int32_t(magnitude)) * kSmallest);
      const uint32_t special = kHasInfinity && magnitude == kLargest + 1 ? 0x7F800000 : 0x7FFFFFFF;
      bits = magnitude < 1u << kMantissaBits ? subnormal : bits;
      bits = magnitude > kLargest ? special : bits;
    }
    return std::bit_cast<float>(bits | code >> kSignShift << 31);
  }

  // Rounds to nearest, ties to even.
  static uint32_t encode(double value) {
    if (value != value) return kMagnitudeMask;
    const auto bits = std::bit_cast<uint64_t>(value);
    const int exponent = int(bits >> 52 & 0x7FF) - 1023;
    const int kept_exponent = std::max(exponent, 1 - kBias);
    const int dropped = std::min(52 - kMantissaBits + kept_exponent - exponent, 63);
    const uint64_t mantissa = bits % (1ul << 52) + (1ul << 52);
    const uint64_t rounded = (mantissa + (1ul << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped;
    const uint64_t magnitude = (uint64_t(kept_exponent + kBias - 1) << kMantissaBits) + rounded;
    return std::min<uint64_t>(magnitude, kSaturates ? kLargest : kLargest + 1) | bits >> 63 << kSignShift;
  }
};

template <class T>
struct Format;
template <>
struct Format<kernels::Float16> : MiniFloat<5, 10, 0x7BFF, true, false> {};
template <>
struct Format<kernels::BFloat16> : MiniFloat<8, 7, 0x7F7F, true, false> {};
template <>
struct Format<kernels::Float8E4M3> : MiniFloat<4, 3, 0x7E, false, true> {};
template <>
struct Format<kernels::Float8E5M2> : MiniFloat<5, 2, 0x7B, true, true> {};

}  // namespace treadle::emulator
