#pragma once

#include "ptx/atomic.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

#define TREADLE_UNARY(name, library_name)                               \
  inline float name(float x) { return __builtin_##library_name##f(x); } \
  inline double name(double x) { return __builtin_##library_name(x); }
#define TREADLE_BINARY(name, library_name)                                          \
  inline float name(float x, float y) { return __builtin_##library_name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##library_name(x, y); }
// +0 is greater than -0.
#define TREADLE_EXTREMES(T)                                                                      \
  inline T min(T x, T y) { return y != y || x < y || (x == y && __builtin_signbit(x)) ? x : y; } \
  inline T max(T x, T y) { return y != y || x > y || (x == y && __builtin_signbit(y)) ? x : y; }

TREADLE_UNARY(exp, exp)
TREADLE_UNARY(expm1, expm1)
TREADLE_UNARY(log, log)
TREADLE_UNARY(log1p, log1p)
TREADLE_UNARY(sqrt, sqrt)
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
TREADLE_EXTREMES(float)
TREADLE_EXTREMES(double)

#undef TREADLE_EXTREMES
#undef TREADLE_BINARY
#undef TREADLE_UNARY

inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline float exp2_approx(float x) { return model::flush(__builtin_exp2f(x)); }
inline float log2_approx(float x) { return __builtin_log2f(model::flush(x)); }
inline float rcp_approx(float x) { return model::flush(1 / model::flush(x)); }
inline float rsqrt_approx(float x) { return rsqrt(model::flush(x)); }
inline float tanh_approx(float x) { return tanh(x); }

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

inline float min_nan(float x, float y) { return x != x || y != y ? bit_cast<float>(0x7FFFFFFF) : min(x, y); }
inline float max_nan(float x, float y) { return x != x || y != y ? bit_cast<float>(0x7FFFFFFF) : max(x, y); }
inline double min_nan(double x, double y) { return x != x || x < y ? x : y; }
inline double max_nan(double x, double y) { return x != x || x > y ? x : y; }

inline uint32_t mul_high(uint32_t x, uint32_t y) { return uint64_t(x) * y >> 32; }
inline uint64_t mul_high(uint64_t x, uint64_t y) { return __uint128_t(x) * y >> 64; }

uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector);
inline uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t flips) { return (x & mask) ^ flips; }

inline int clz(uint32_t x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int popc(uint32_t x) { return __builtin_popcount(x); }

}  // namespace treadle::kernels::ptx
