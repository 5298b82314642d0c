// Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), on the host and the device.
#pragma once

#include "types.h"

namespace treadle::kernels {

struct RandomWords {
  uint32_t word[4];
};

/// `index` and `offset` are the low and high halves of the counter. Seven rounds are the fewest that pass BigCrush.
template <uint32_t kRounds = 10>
TREADLE_HOST_DEVICE RandomWords philox(uint64_t seed, uint64_t offset, uint64_t index) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  const auto high = [](uint64_t value) { return static_cast<uint32_t>(value >> 32); };
  RandomWords state{{low(index), high(index), low(offset), high(offset)}};
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint64_t first = uint64_t{0xd2511f53} * state.word[0];
    const uint64_t second = uint64_t{0xcd9e8d57} * state.word[2];
    state = {{high(second) ^ state.word[1] ^ (low(seed) + round * 0x9e3779b9), low(second),
              high(first) ^ state.word[3] ^ (high(seed) + round * 0xbb67ae85), low(first)}};
  }
  return state;
}

/// Uniform in the open interval (0, 1).
TREADLE_HOST_DEVICE float random_uniform(uint64_t seed, uint64_t offset, uint64_t index) {
  return static_cast<float>(philox(seed, offset, index).word[0] >> 8 | 1) * 0x1p-24F;
}

}  // namespace treadle::kernels
