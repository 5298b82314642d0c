// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include "types.h"

namespace treadle::kernels {

/// For dividends from 0 to 2^31 - 1.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1;
  int shift = 0;

  /// `value` is from 1 to 2^31 - 1.
  static TREADLE_HOST_DEVICE constexpr Divisor of(int64_t value) {
    int shift = 31;
    while (uint64_t{1} << (shift - 31) < uint64_t(value)) ++shift;
    return {int(value), uint32_t((uint64_t{1} << shift) / value + 1), shift};
  }

  TREADLE_HOST_DEVICE int quotient(int dividend) const {
    return int(uint64_t(uint32_t(dividend)) * multiplier >> shift);
  }
  TREADLE_HOST_DEVICE int remainder(int dividend) const { return dividend - quotient(dividend) * value; }
};

/// Leaves the quotient in `number` and returns the remainder.
TREADLE_HOST_DEVICE int take_digit(int& number, const Divisor& base) {
  const int digit = base.remainder(number);
  number = base.quotient(number);
  return digit;
}

}  // namespace treadle::kernels
