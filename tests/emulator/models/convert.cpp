#include "ptx/convert.cuh"

#include <cmath>
#include <limits>

#include "models/formats.h"
#include "ptx/math.cuh"

namespace treadle::kernels::ptx {

using emulator::Format;

namespace {

// A double holds the exact product of two 16-bit floats, and rounds their sum too finely to matter.
template <class T, class Operation, class... Pairs>
uint32_t on_both_halves(Operation operation, Pairs... pairs) {
  const auto half = [&](int shift) {
    return Format<T>::encode(operation(double(Format<T>::decode(pairs >> shift & 0xFFFF))...)) << shift;
  };
  return half(0) | half(16);
}

template <class Integer>
Integer saturate(double x) {
  using Limits = std::numeric_limits<Integer>;
  return x >= double(Limits::max()) ? Limits::max() : x > double(Limits::min()) ? Integer(std::rint(x)) : Limits::min();
}

}  // namespace

float to_float(Float16 x) { return Format<Float16>::decode(x.bits); }

template <class T>
uint32_t pack(float low, float high) {
  return Format<T>::encode(low) | Format<T>::encode(high) << kBits<T>;
}

template <class T>
uint32_t unpack_to_half2(uint16_t pair) {
  return pack<Float16>(Format<T>::decode(pair & 0xFF), Format<T>::decode(pair >> 8));
}

float round_to_tf32(float x) {
  return bit_cast<float>((bit_cast<uint32_t>(x) + (std::isfinite(x) ? 0x1000 : 0)) & ~0x1FFFu);
}

int32_t to_int32(float x) { return x != x ? 0 : saturate<int32_t>(x); }
int64_t to_int64(double x) { return saturate<int64_t>(x); }

template <class T>
uint32_t add_packed(uint32_t x, uint32_t y) {
  return on_both_halves<T>([](double a, double b) { return a + b; }, x, y);
}

template <class T>
uint32_t mul_packed(uint32_t x, uint32_t y) {
  return on_both_halves<T>([](double a, double b) { return a * b; }, x, y);
}

template <class T>
uint32_t max_packed(uint32_t x, uint32_t y) {
  return on_both_halves<T>([](double a, double b) { return max(a, b); }, x, y);
}

template <class T>
uint32_t fma_packed(uint32_t x, uint32_t y, uint32_t z) {
  return on_both_halves<T>([](double a, double b, double c) { return a * b + c; }, x, y, z);
}

#define TREADLE_INSTANTIATE(Wide, Narrow)                 \
  template uint32_t pack<Wide>(float, float);             \
  template uint32_t pack<Narrow>(float, float);           \
  template uint32_t unpack_to_half2<Narrow>(uint16_t);    \
  template uint32_t add_packed<Wide>(uint32_t, uint32_t); \
  template uint32_t mul_packed<Wide>(uint32_t, uint32_t); \
  template uint32_t max_packed<Wide>(uint32_t, uint32_t); \
  template uint32_t fma_packed<Wide>(uint32_t, uint32_t, uint32_t);
TREADLE_INSTANTIATE(Float16, Float8E4M3)
TREADLE_INSTANTIATE(BFloat16, Float8E5M2)
#undef TREADLE_INSTANTIATE

uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = (uint64_t(high) << 32 | low) >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

}  // namespace treadle::kernels::ptx
