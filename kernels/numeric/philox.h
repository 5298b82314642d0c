// Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), on the host and the device.
#pragma once

#include "types.h"
#ifdef __CUDA_ARCH__
#include "ptx/math.cuh"
#endif

namespace treadle::kernels {

struct RandomWords {
  uint32_t word[4];
};

/// From a 64-bit product, ptxas makes an addition of zero as well.
TREADLE_HOST_DEVICE uint32_t high_product(uint32_t x, uint32_t y) {
#ifdef __CUDA_ARCH__
  return ptx::mul_high(x, y);
#else
  return static_cast<uint32_t>(uint64_t{x} * y >> 32);
#endif
}

/// `index` and `offset` are the low and high halves of the counter. Seven rounds are the fewest that pass BigCrush.
template <uint32_t kRounds = 10>
TREADLE_HOST_DEVICE RandomWords philox(uint64_t seed, uint64_t offset, uint64_t index) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  RandomWords state{{low(index), high(index), low(offset), high(offset)}};
  for (uint32_t round = 0; round < kRounds; ++round) {
    constexpr uint32_t kFirst = 0xd2511f53, kSecond = 0xcd9e8d57;
    state = {{high_product(kSecond, state.word[2]) ^ state.word[1] ^ (low(seed) + round * 0x9e3779b9),
              kSecond * state.word[2],
              high_product(kFirst, state.word[0]) ^ state.word[3] ^ (high(seed) + round * 0xbb67ae85),
              kFirst * state.word[0]}};
  }
  return state;
}

/// Uniform in the open interval (0, 1).
TREADLE_HOST_DEVICE float random_uniform(uint64_t seed, uint64_t offset, uint64_t index) {
  return static_cast<float>(philox(seed, offset, index).word[0] >> 8 | 1) * 0x1p-24F;
}

}  // namespace treadle::kernels
