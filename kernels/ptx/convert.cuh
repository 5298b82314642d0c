// Conversions between number formats, and arithmetic on pairs of 16-bit floats. All round to nearest, ties to even.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

TREADLE_DEVICE float to_float(Float16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

TREADLE_DEVICE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

// Two values of type T, `low` in the lower bits. An fp8 pair takes 16 bits and saturates; it needs Ada or later.
template <class T>
TREADLE_DEVICE uint32_t pack(float low, float high) {
  if constexpr (sizeof(T) == 2) {
    uint32_t pair;
    if constexpr (kIsSame<T, Float16>)
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    static_assert(kIsSame<T, Float8E4M3> || kIsSame<T, Float8E5M2>);
    uint16_t pair;
    if constexpr (kIsSame<T, Float8E4M3>)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
}

// A pair of fp8 values as a pair of Float16, exactly.
template <class T>
TREADLE_DEVICE uint32_t unpack_to_half2(uint16_t pair) {
  uint32_t halves;
  if constexpr (kIsSame<T, Float8E4M3>)
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  else
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Rounds to tf32, ties away from zero. Tensor cores would truncate.
TREADLE_DEVICE float round_to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bit_cast<float>(bits);
}

// These saturate. NaN gives 0 as an int32_t and the lowest value as an int64_t.
TREADLE_DEVICE int32_t to_int32(float x) { return __float2int_rn(x); }
TREADLE_DEVICE int64_t to_int64(double x) { return __double2ll_rn(x); }

// T is Float16 or BFloat16. Before Hopper, BFloat16 has only fma_packed and max_packed.
#define TREADLE_PACKED(name, instruction)                        \
  template <class T>                                             \
  TREADLE_DEVICE uint32_t name(uint32_t x, uint32_t y) {         \
    if constexpr (kIsSame<T, Float16>)                           \
      asm(instruction ".f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));  \
    else                                                         \
      asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y)); \
    return x;                                                    \
  }

TREADLE_PACKED(add_packed, "add.rn")
TREADLE_PACKED(mul_packed, "mul.rn")
TREADLE_PACKED(max_packed, "max")

#undef TREADLE_PACKED

template <class T>
TREADLE_DEVICE uint32_t fma_packed(uint32_t x, uint32_t y, uint32_t z) {
  if constexpr (kIsSame<T, Float16>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

}  // namespace treadle::kernels::ptx
