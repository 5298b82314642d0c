// Turns a word of 4-bit or 8-bit values into pairs of 16-bit floats, exactly, in a few instructions for each pair.
#pragma once

#include "fusion/cast.cuh"

namespace treadle::kernels::matmul {

template <class Narrow, class T>
struct Expansion {
  static constexpr int kValues = 32 / kBits<Narrow>;
  static constexpr bool kIsFp8 = kIsSame<Narrow, Float8E4M3> || kIsSame<Narrow, Float8E5M2>;

  /// Which of the word's values is in a half of a pair. Masks find those that are 16 bits apart.
  static TREADLE_DEVICE constexpr int position(int pair, int half) {
    return kIsFp8 ? 2 * pair + half : pair + half * kValues / 2;
  }

  static TREADLE_DEVICE uint32_t pair(uint32_t word, int pair) {
    if constexpr (kIsFp8) {
      return cast<T>(cast<float>(slice<2>(Vec<Narrow, kValues>{{word}}, 2 * pair))).words[0];
    } else {
      const uint32_t fields = word >> pair * kBits<Narrow>;
      if constexpr (kIsSame<Narrow, Float4E2M1>) {
        // The fields make a tiny T, subnormal where the E2M1 value is.
        const uint32_t tiny =
            ptx::and_xor(fields << (kMantissaBits - 1), both(7 << (kMantissaBits - 1)), fields << 12 & both(kSign));
        return times(tiny, both((2 * kBias - 1) << kMantissaBits));
      } else if constexpr (kIsSame<Narrow, Int4>) {
        return difference(ptx::and_xor(fields, both(15), both(kUnitSteps | 8)), both(kUnitSteps | 8));
      } else {
        // The top bit counts -128. In bf16 it doubles kUnitSteps, which there is 128.
        static_assert(kIsSame<Narrow, int8_t>);
        return difference((fields & both(127)) | both(kUnitSteps), (fields & both(128)) | both(kUnitSteps));
      }
    }
  }

  static TREADLE_DEVICE uint32_t times(uint32_t a, uint32_t b) { return ptx::fma_packed<T>(a, b, both(kSign)); }

 private:
  static constexpr int kMantissaBits = kIsSame<T, Float16> ? 10 : 7;
  static constexpr uint32_t kBias = kIsSame<T, Float16> ? 15 : 127;
  static constexpr uint32_t kSign = 0x8000;
  /// The power of two from which consecutive values differ by 1.
  static constexpr uint32_t kUnitSteps = (kBias + kMantissaBits) << kMantissaBits;

  static TREADLE_DEVICE constexpr uint32_t both(uint32_t bits) { return bits * 0x10001; }
  static TREADLE_DEVICE uint32_t difference(uint32_t a, uint32_t b) {
    return ptx::fma_packed<T>(b, both(kSign | kBias << kMantissaBits), a);
  }
};

}  // namespace treadle::kernels::matmul
