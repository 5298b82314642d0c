// Exchanges within a warp. Every lane that has not exited must take part.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

namespace detail {
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;
}

TREADLE_DEVICE void sync_warp() { __syncwarp(); }

// T has 4 or 8 bytes. A lane whose source is beyond the warp keeps its own value.
#define TREADLE_SHUFFLE(name, intrinsic)                                           \
  template <class T>                                                               \
  TREADLE_DEVICE T name(T value, int lane) {                                       \
    using Bits = Conditional<sizeof(T) == 8, uint64_t, uint32_t>;                  \
    return bit_cast<T>(intrinsic(detail::kAllLanes, bit_cast<Bits>(value), lane)); \
  }

TREADLE_SHUFFLE(shuffle, __shfl_sync)
TREADLE_SHUFFLE(shuffle_xor, __shfl_xor_sync)
TREADLE_SHUFFLE(shuffle_up, __shfl_up_sync)
TREADLE_SHUFFLE(shuffle_down, __shfl_down_sync)

#undef TREADLE_SHUFFLE

TREADLE_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(detail::kAllLanes, predicate); }
TREADLE_DEVICE bool vote_any(bool predicate) { return __any_sync(detail::kAllLanes, predicate); }
TREADLE_DEVICE bool vote_all(bool predicate) { return __all_sync(detail::kAllLanes, predicate); }

// The lanes that hold the same value as this one.
TREADLE_DEVICE uint32_t match_any(uint32_t value) { return __match_any_sync(detail::kAllLanes, value); }

// One-instruction reductions; T is uint32_t or int32_t.
template <class T>
TREADLE_DEVICE T redux_add(T value) {
  return __reduce_add_sync(detail::kAllLanes, value);
}

template <class T>
TREADLE_DEVICE T redux_min(T value) {
  return __reduce_min_sync(detail::kAllLanes, value);
}

template <class T>
TREADLE_DEVICE T redux_max(T value) {
  return __reduce_max_sync(detail::kAllLanes, value);
}

// True in one lane, the same each time. The compiler then knows that the branch has one thread, and issues TMA from
// uniform registers without a loop over lanes. Hopper and later.
TREADLE_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mov.u32 %0, 1; }" : "+r"(elected));
  return elected;
}

}  // namespace treadle::kernels::ptx
