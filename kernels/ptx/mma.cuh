// mma.sync: one warp's d[16 x 8] += a[16 x K] * b[K x 8], K being 32 bytes. With E elements in a register, lane 4g + t
// has
//   a[r]: row g + 8 * (r % 2), k from E * (t + 4 * (r / 2))
//   b[r]: column g,            k from E * (t + 4 * r)
//   d[i]: row g + 8 * (i / 2), column 2t + i % 2
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

#define TREADLE_MMA(shape_and_types, constraint)                                                             \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// T is Float16, BFloat16, float (read as tf32), or int8_t with int32_t sums.
template <class T, class Sum>
TREADLE_DEVICE void mma(Sum (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (kIsSame<T, Float16>) {
    TREADLE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kIsSame<T, BFloat16>) {
    TREADLE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kIsSame<T, float>) {
    TREADLE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(kIsSame<T, int8_t>);
    TREADLE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  }
}

#undef TREADLE_MMA

}  // namespace treadle::kernels::ptx
