// Scalar arithmetic: the math library, the special function unit, and bit manipulation.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

#define TREADLE_UNARY(name, library_name)                             \
  TREADLE_DEVICE float name(float x) { return ::library_name##f(x); } \
  TREADLE_DEVICE double name(double x) { return ::library_name(x); }
#define TREADLE_BINARY(name, library_name)                                        \
  TREADLE_DEVICE float name(float x, float y) { return ::library_name##f(x, y); } \
  TREADLE_DEVICE double name(double x, double y) { return ::library_name(x, y); }
// Subnormal arguments and results are flushed to zero, except by tanh.
#define TREADLE_APPROXIMATE(name, instruction) \
  TREADLE_DEVICE float name(float x) {         \
    asm(instruction " %0, %0;" : "+f"(x));     \
    return x;                                  \
  }

TREADLE_UNARY(exp, exp)
TREADLE_UNARY(expm1, expm1)
TREADLE_UNARY(log, log)
TREADLE_UNARY(log1p, log1p)
TREADLE_UNARY(sqrt, sqrt)
TREADLE_UNARY(rsqrt, rsqrt)
TREADLE_UNARY(sin, sin)
TREADLE_UNARY(cos, cos)
TREADLE_UNARY(tan, tan)
TREADLE_UNARY(tanh, tanh)
TREADLE_UNARY(erf, erf)
TREADLE_UNARY(floor, floor)
TREADLE_UNARY(ceil, ceil)
TREADLE_UNARY(rint, rint)
TREADLE_UNARY(abs, fabs)
TREADLE_BINARY(pow, pow)
TREADLE_BINARY(fmod, fmod)
TREADLE_BINARY(min, fmin)  // min and max ignore a NaN.
TREADLE_BINARY(max, fmax)
TREADLE_APPROXIMATE(exp2_approx, "ex2.approx.ftz.f32")
TREADLE_APPROXIMATE(log2_approx, "lg2.approx.ftz.f32")
TREADLE_APPROXIMATE(rcp_approx, "rcp.approx.ftz.f32")
TREADLE_APPROXIMATE(rsqrt_approx, "rsqrt.approx.ftz.f32")
TREADLE_APPROXIMATE(tanh_approx, "tanh.approx.f32")  // Relative error 2^-11.

#undef TREADLE_APPROXIMATE
#undef TREADLE_BINARY
#undef TREADLE_UNARY

TREADLE_DEVICE float fma(float x, float y, float z) { return ::fmaf(x, y, z); }
TREADLE_DEVICE double fma(double x, double y, double z) { return ::fma(x, y, z); }

// These pass a NaN on.
TREADLE_DEVICE float min_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

TREADLE_DEVICE float max_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

TREADLE_DEVICE double min_nan(double x, double y) { return x != x || x < y ? x : y; }
TREADLE_DEVICE double max_nan(double x, double y) { return x != x || x > y ? x : y; }

TREADLE_DEVICE uint32_t mul_high(uint32_t x, uint32_t y) { return __umulhi(x, y); }
TREADLE_DEVICE uint64_t mul_high(uint64_t x, uint64_t y) { return __umul64hi(x, y); }

// Nibble i of `selector` picks result byte i from the eight bytes of high:low; its top bit spreads that byte's sign.
TREADLE_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (x & mask) ^ flips in one instruction. Given two constants, the compiler would make two.
TREADLE_DEVICE uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(x), "r"(mask), "r"(flips));
  return result;
}

TREADLE_DEVICE int clz(uint32_t x) { return __clz(x); }
TREADLE_DEVICE int popc(uint32_t x) { return __popc(x); }

}  // namespace treadle::kernels::ptx
