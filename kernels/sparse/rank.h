// The order of top_k, which the host and the kernel share.
#pragma once

#include "types.h"

namespace treadle::kernels {

/// That of -inf, which is never chosen.
inline constexpr uint32_t kMaskedRank = 0x007FFFFF;

/// An integer that orders as the value does. The two zeros are equal, and every NaN is the largest.
TREADLE_HOST_DEVICE uint32_t rank_of_value(float value) {
  constexpr uint32_t kSign = 0x80000000;
  const auto bits = bit_cast<uint32_t>(value);
  if (value != value) return ~0U;
  return bits > kSign ? ~bits : bits | kSign;
}

/// The first and the last columns of a row, which are chosen before any number, and the later before the earlier.
struct ForcedColumns {
  int first, last;

  TREADLE_HOST_DEVICE uint32_t rank_of(int column, int columns, uint32_t rank) const {
    constexpr uint32_t kInfiniteRank = 0xFF800000, kSpare = ~kInfiniteRank - 1;
    const uint32_t forced = kInfiniteRank + 1 + min(uint32_t(column), kSpare);
    return ((column < first) | (column >= columns - last)) ? forced : rank;
  }
};

}  // namespace treadle::kernels
