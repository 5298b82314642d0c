// Element types as kernels see them. The public DataType_t also has aliases and vector forms, which map onto these.
#pragma once

#include <cstdint>
#include <string_view>

namespace treadle {

// X(enumerator, short name, type in kernels/types.h, bits, the type that it is computed in)
#define TREADLE_DTYPES(X)                                    \
  X(kFloat64, "fp64", double, 64, kFloat64)                  \
  X(kFloat32, "fp32", float, 32, kFloat32)                   \
  X(kFloat16, "fp16", Float16, 16, kFloat32)                 \
  X(kBFloat16, "bf16", BFloat16, 16, kFloat32)               \
  X(kE4M3, "e4m3", Float8E4M3, 8, kFloat32)                  \
  X(kE5M2, "e5m2", Float8E5M2, 8, kFloat32)                  \
  X(kE8M0, "e8m0", Float8E8M0, 8, kFloat32)                  \
  X(kE2M1, "e2m1", Float4E2M1, 4, kFloat32)                  \
  X(kInt64, "int64", int64_t, 64, kInt64)                    \
  X(kInt32, "int32", int32_t, 32, kInt32)                    \
  X(kInt8, "int8", int8_t, 8, kInt32)                        \
  X(kUint8, "uint8", uint8_t, 8, kInt32)                     \
  X(kInt4, "int4", Int4, 4, kInt32)                          \
  X(kBool, "bool", bool, 8, kBool)                           \
  X(kBit, "bit", Bit, 1, kBool)                              \
  X(kComplex64, "complex64", Complex<float>, 64, kComplex64) \
  X(kComplex128, "complex128", Complex<double>, 128, kComplex128)

enum class Dtype : uint8_t {
#define TREADLE_DTYPE_ENUMERATOR(enumerator, ...) enumerator,
  TREADLE_DTYPES(TREADLE_DTYPE_ENUMERATOR)
#undef TREADLE_DTYPE_ENUMERATOR
};

struct DtypeTraits {
  std::string_view name;
  std::string_view kernel_type;
  int bits;
  Dtype widened;
};

inline constexpr DtypeTraits kDtypeTraits[] = {
#define TREADLE_DTYPE_TRAITS(enumerator, name, Type, bits, widened) {name, #Type, bits, Dtype::widened},
    TREADLE_DTYPES(TREADLE_DTYPE_TRAITS)
#undef TREADLE_DTYPE_TRAITS
};

constexpr const DtypeTraits& traits_of(Dtype dtype) { return kDtypeTraits[static_cast<int>(dtype)]; }
constexpr std::string_view name_of(Dtype dtype) { return traits_of(dtype).name; }
/// Its spelling in generated source.
constexpr std::string_view kernel_type(Dtype dtype) { return traits_of(dtype).kernel_type; }
constexpr int bits_of(Dtype dtype) { return traits_of(dtype).bits; }
/// The type that arithmetic on `dtype` is done in. It holds every value of `dtype` exactly.
constexpr Dtype widened(Dtype dtype) { return traits_of(dtype).widened; }
constexpr int64_t bytes_of(Dtype dtype, int64_t elements = 1) { return (elements * bits_of(dtype) + 7) / 8; }

constexpr bool is_floating(Dtype dtype) {
  return widened(dtype) == Dtype::kFloat32 || widened(dtype) == Dtype::kFloat64;
}
constexpr bool is_integer(Dtype dtype) { return widened(dtype) == Dtype::kInt32 || widened(dtype) == Dtype::kInt64; }
constexpr bool is_complex(Dtype dtype) { return dtype == Dtype::kComplex64 || dtype == Dtype::kComplex128; }
constexpr int element_alignment(Dtype dtype) { return static_cast<int>(bytes_of(dtype)) / (is_complex(dtype) ? 2 : 1); }
constexpr bool is_16_bit_float(Dtype dtype) { return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16; }
constexpr bool is_fp8(Dtype dtype) { return dtype == Dtype::kE4M3 || dtype == Dtype::kE5M2; }

}  // namespace treadle
