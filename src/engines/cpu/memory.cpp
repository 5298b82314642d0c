// Reading and writing elements of every type.
#include <Eigen/Core>
#include <algorithm>
#include <atomic>

#include "engines/cpu/evaluator.h"
#include "kernels/numeric/minifloat.h"

namespace treadle::cpu {
namespace {

using namespace kernels;

/// How one type lies in memory: `Wide` is what it is held in and `Stored` its bits.
template <class T, class Held = T>
struct Plain {
  using Wide = Held;
  using Stored = T;
  static constexpr int kWidth = 8 * sizeof(T);
  static Wide widen(T value) { return static_cast<Wide>(value); }
  static T narrow(Wide value) {
    if constexpr (std::is_integral_v<T> && sizeof(T) < sizeof(Wide)) {
      value = std::clamp<Wide>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
    }
    return static_cast<T>(value);
  }
};

// Eigen's conversion branches, which keeps the loop scalar.
struct Brain {
  using Wide = float;
  using Stored = uint16_t;
  static constexpr int kWidth = 16;
  static float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class T>
struct Mini {
  using Wide = float;
  using Stored = uint8_t;
  static constexpr int kWidth = kBits<T>;
  static float widen(uint8_t bits) { return decode_minifloat(T{bits}); }
  static uint8_t narrow(float value) { return encode_minifloat<T>(value).bits; }
};

struct Nibble {
  using Wide = int32_t;
  using Stored = uint8_t;
  static constexpr int kWidth = 4;
  static int32_t widen(uint8_t bits) { return (bits ^ 8) - 8; }
  static uint8_t narrow(int32_t value) { return std::clamp(value, -8, 7) & 15; }
};

template <int kBitCount>
struct Flag {
  using Wide = bool;
  using Stored = uint8_t;
  static constexpr int kWidth = kBitCount;
  static bool widen(uint8_t bits) { return bits != 0; }
  static uint8_t narrow(bool value) { return value ? 1 : 0; }
};

template <class Visit>
void with_format(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat64: return visit(Plain<double>{});
    case Dtype::kFloat32: return visit(Plain<float>{});
    case Dtype::kFloat16: return visit(Plain<Eigen::half, float>{});
    case Dtype::kBFloat16: return visit(Brain{});
    case Dtype::kE4M3: return visit(Mini<Float8E4M3>{});
    case Dtype::kE5M2: return visit(Mini<Float8E5M2>{});
    case Dtype::kE8M0: return visit(Mini<Float8E8M0>{});
    case Dtype::kE2M1: return visit(Mini<Float4E2M1>{});
    case Dtype::kInt64: return visit(Plain<int64_t>{});
    case Dtype::kInt32: return visit(Plain<int32_t>{});
    case Dtype::kInt8: return visit(Plain<int8_t, int32_t>{});
    case Dtype::kUint8: return visit(Plain<uint8_t, int32_t>{});
    case Dtype::kInt4: return visit(Nibble{});
    case Dtype::kBool: return visit(Flag<8>{});
    case Dtype::kBit: return visit(Flag<1>{});
    case Dtype::kComplex64: return visit(Plain<std::complex<float>>{});
    case Dtype::kComplex128: return visit(Plain<std::complex<double>>{});
  }
}

template <class Format>
typename Format::Wide element(const typename Format::Stored* stored, int64_t offset) {
  if constexpr (Format::kWidth < 8) {
    const int64_t bit = offset * Format::kWidth;
    return Format::widen(stored[bit >> 3] >> (bit & 7) & ((1 << Format::kWidth) - 1));
  } else {
    return Format::widen(stored[offset]);
  }
}

// Compilers do not vectorise fp16 conversions. These convert whole vectors, and return how many elements that was.
template <class From, class To>
int64_t convert_vectors(const From* /*from*/, To* /*to*/, int64_t /*count*/) {
  return 0;
}

#ifdef __F16C__
int64_t convert_vectors(const Eigen::half* from, float* to, int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  return count / 8 * 8;
}

int64_t convert_vectors(const float* from, Eigen::half* to, int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  return count / 8 * 8;
}
#endif

}  // namespace

void read_widened(Dtype dtype, const std::byte* base, int64_t first, int64_t stride, int64_t count, void* to) {
  with_format(dtype, [=]<class Format>(Format) {
    auto* __restrict wide = static_cast<typename Format::Wide*>(to);
    const auto* stored = reinterpret_cast<const typename Format::Stored*>(base);
    if (Format::kWidth < 8 || stride != 1) {
      for (int64_t i = 0; i < count; ++i) wide[i] = element<Format>(stored, first + i * stride);
    } else {
      for (int64_t i = convert_vectors(stored + first, wide, count); i < count; ++i)
        wide[i] = Format::widen(stored[first + i]);
    }
  });
}

void gather_widened(Dtype dtype, const std::byte* base, Dtype offset_type, const void* offsets, const bool* mask,
                    int64_t count, void* to) {
  with_format(dtype, [=]<class Format>(Format) {
    auto* __restrict wide = static_cast<typename Format::Wide*>(to);
    const auto* stored = reinterpret_cast<const typename Format::Stored*>(base);
    const auto gather = [=](const auto* at) {
      for (int64_t i = 0; i < count; ++i) wide[i] = mask[i] ? element<Format>(stored, at[i]) : typename Format::Wide{};
    };
    offset_type == Dtype::kInt64 ? gather(static_cast<const int64_t*>(offsets))
                                 : gather(static_cast<const int32_t*>(offsets));
  });
}

void write_narrowed(Dtype dtype, std::byte* base, int64_t first, int64_t stride, int64_t count, const void* from) {
  with_format(dtype, [=]<class Format>(Format) {
    const auto* __restrict wide = static_cast<const typename Format::Wide*>(from);
    auto* stored = reinterpret_cast<typename Format::Stored*>(base);
    if constexpr (Format::kWidth < 8) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t bit = (first + i * stride) * Format::kWidth;
        // Another thread may own the rest of the byte.
        const std::atomic_ref byte(stored[bit >> 3]);
        const int change =
            (byte.load(std::memory_order_relaxed) >> (bit & 7) ^ Format::narrow(wide[i])) & ((1 << Format::kWidth) - 1);
        byte.fetch_xor(change << (bit & 7), std::memory_order_relaxed);
      }
    } else if (stride != 1) {
      for (int64_t i = 0; i < count; ++i) stored[first + i * stride] = Format::narrow(wide[i]);
    } else {
      for (int64_t i = convert_vectors(wide, stored + first, count); i < count; ++i)
        stored[first + i] = Format::narrow(wide[i]);
    }
  });
}

}  // namespace treadle::cpu
