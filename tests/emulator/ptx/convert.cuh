#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

float to_float(Float16 x);
inline float to_float(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

template <class T>
uint32_t pack(float low, float high);

template <class T>
uint32_t unpack_to_half2(uint16_t pair);

float round_to_tf32(float x);
int32_t to_int32(float x);
int64_t to_int64(double x);

template <class T>
uint32_t add_packed(uint32_t x, uint32_t y);

template <class T>
uint32_t mul_packed(uint32_t x, uint32_t y);

template <class T>
uint32_t max_packed(uint32_t x, uint32_t y);

template <class T>
uint32_t fma_packed(uint32_t x, uint32_t y, uint32_t z);

}  // namespace treadle::kernels::ptx
