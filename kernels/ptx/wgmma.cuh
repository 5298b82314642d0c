// wgmma: a warpgroup's asynchronous d[64 x N] (+)= a[64 x K] * b[N x K]^T, K being 32 bytes. N is a multiple of 8 up to
// 256 (for integers, of 16 above 32).
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

// Which index of a shared operand is contiguous. Only 16-bit types can be MN-major.
enum class Major { kK, kMN };

// Between a write to accumulators or A registers and a wgmma that uses them, and before the first wgmma.
TREADLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TREADLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but this warp's newest kPending groups.
template <int kPending>
TREADLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Emits nothing, but keeps the compiler from moving uses of a register across a fence or a wait.
TREADLE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TREADLE_DEVICE void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
TREADLE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

namespace detail {

// Parts of the instruction's text, which the "C" constraint pastes in.
template <class A, class B>
struct WgmmaTypes;

#define TREADLE_TYPES(A, B, text)         \
  template <>                             \
  struct WgmmaTypes<A, B> {               \
    static constexpr char kText[] = text; \
  };
TREADLE_TYPES(Float16, Float16, "k16.f32.f16.f16")
TREADLE_TYPES(BFloat16, BFloat16, "k16.f32.bf16.bf16")
TREADLE_TYPES(float, float, "k8.f32.tf32.tf32")
TREADLE_TYPES(Float8E4M3, Float8E4M3, "k32.f32.e4m3.e4m3")
TREADLE_TYPES(Float8E4M3, Float8E5M2, "k32.f32.e4m3.e5m2")
TREADLE_TYPES(Float8E5M2, Float8E4M3, "k32.f32.e5m2.e4m3")
TREADLE_TYPES(Float8E5M2, Float8E5M2, "k32.f32.e5m2.e5m2")
TREADLE_TYPES(int8_t, int8_t, "k32.s32.s8.s8")
TREADLE_TYPES(int8_t, uint8_t, "k32.s32.s8.u8")
TREADLE_TYPES(uint8_t, int8_t, "k32.s32.u8.s8")
TREADLE_TYPES(uint8_t, uint8_t, "k32.s32.u8.u8")
#undef TREADLE_TYPES

template <char... kCharacters>
struct Text {
  static constexpr char kText[] = {kCharacters..., '\0'};
};

// Floating-point products take the signs of A and B; 16-bit ones also take a transpose flag for each shared operand.
template <class T, char... kTransposeFlags>
using WgmmaImmediates =
    Conditional<kIsSame<T, int8_t> || kIsSame<T, uint8_t>, Text<>,
                Conditional<sizeof(T) == 2, Text<',', '1', ',', '1', kTransposeFlags...>, Text<',', '1', ',', '1'>>>;

template <int N>
struct Wgmma;

// clang-format off
// TREADLE_N<n> lists the accumulators after the first four.
#define TREADLE_N8(F)
#define TREADLE_N16(F) TREADLE_N8(F) F(4, 5, 6, 7)
#define TREADLE_N24(F) TREADLE_N16(F) F(8, 9, 10, 11)
#define TREADLE_N32(F) TREADLE_N24(F) F(12, 13, 14, 15)
#define TREADLE_N40(F) TREADLE_N32(F) F(16, 17, 18, 19)
#define TREADLE_N48(F) TREADLE_N40(F) F(20, 21, 22, 23)
#define TREADLE_N56(F) TREADLE_N48(F) F(24, 25, 26, 27)
#define TREADLE_N64(F) TREADLE_N56(F) F(28, 29, 30, 31)
#define TREADLE_N72(F) TREADLE_N64(F) F(32, 33, 34, 35)
#define TREADLE_N80(F) TREADLE_N72(F) F(36, 37, 38, 39)
#define TREADLE_N88(F) TREADLE_N80(F) F(40, 41, 42, 43)
#define TREADLE_N96(F) TREADLE_N88(F) F(44, 45, 46, 47)
#define TREADLE_N104(F) TREADLE_N96(F) F(48, 49, 50, 51)
#define TREADLE_N112(F) TREADLE_N104(F) F(52, 53, 54, 55)
#define TREADLE_N120(F) TREADLE_N112(F) F(56, 57, 58, 59)
#define TREADLE_N128(F) TREADLE_N120(F) F(60, 61, 62, 63)
#define TREADLE_N136(F) TREADLE_N128(F) F(64, 65, 66, 67)
#define TREADLE_N144(F) TREADLE_N136(F) F(68, 69, 70, 71)
#define TREADLE_N152(F) TREADLE_N144(F) F(72, 73, 74, 75)
#define TREADLE_N160(F) TREADLE_N152(F) F(76, 77, 78, 79)
#define TREADLE_N168(F) TREADLE_N160(F) F(80, 81, 82, 83)
#define TREADLE_N176(F) TREADLE_N168(F) F(84, 85, 86, 87)
#define TREADLE_N184(F) TREADLE_N176(F) F(88, 89, 90, 91)
#define TREADLE_N192(F) TREADLE_N184(F) F(92, 93, 94, 95)
#define TREADLE_N200(F) TREADLE_N192(F) F(96, 97, 98, 99)
#define TREADLE_N208(F) TREADLE_N200(F) F(100, 101, 102, 103)
#define TREADLE_N216(F) TREADLE_N208(F) F(104, 105, 106, 107)
#define TREADLE_N224(F) TREADLE_N216(F) F(108, 109, 110, 111)
#define TREADLE_N232(F) TREADLE_N224(F) F(112, 113, 114, 115)
#define TREADLE_N240(F) TREADLE_N232(F) F(116, 117, 118, 119)
#define TREADLE_N248(F) TREADLE_N240(F) F(120, 121, 122, 123)
#define TREADLE_N256(F) TREADLE_N248(F) F(124, 125, 126, 127)
#define TREADLE_TEXT(i, j, k, l) ",%" #i ",%" #j ",%" #k ",%" #l
#define TREADLE_FLOATS(i, j, k, l) , "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l])
#define TREADLE_INTEGERS(i, j, k, l) , "+r"(d[i]), "+r"(d[j]), "+r"(d[k]), "+r"(d[l])

// The arguments after N are the numbers of the operands that follow the accumulators.
#define TREADLE_ISSUE(N, accumulate_, types_, immediates_, b_, a_text, constraint, REST, ...)                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_ ", 0; wgmma.mma_async.sync.aligned.m64n" #N          \
               "%" #types_ " {%0,%1,%2,%3" TREADLE_N##N(TREADLE_TEXT) "}, " a_text ", %" #b_ ", p%" #immediates_ "; }" \
               : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) TREADLE_N##N(REST)          \
               : "r"(int(accumulate)), "C"(Types::kText), "C"(Tail::kText), "l"(b), __VA_ARGS__)
#define TREADLE_OVERLOADS(Sum, constraint, REST, N, i0, i1, i2, i3, a0, a1, a2, a3)                                 \
  template <class Types, class Tail>                                                                                \
  static TREADLE_DEVICE void issue(Sum (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {                      \
    TREADLE_ISSUE(N, i0, i1, i2, i3, "%" #a0, constraint, REST, "l"(a));                                            \
  }                                                                                                                 \
  template <class Types, class Tail>                                                                                \
  static TREADLE_DEVICE void issue(Sum (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {          \
    TREADLE_ISSUE(N, i0, i1, i2, i3, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", constraint, REST,                     \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                      \
  }
#define TREADLE_WGMMA(N, ...)                                          \
  template <>                                                          \
  struct Wgmma<N> {                                                    \
    TREADLE_OVERLOADS(float, "+f", TREADLE_FLOATS, N, __VA_ARGS__)     \
    TREADLE_OVERLOADS(int32_t, "+r", TREADLE_INTEGERS, N, __VA_ARGS__) \
  };
TREADLE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
TREADLE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
TREADLE_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19)
TREADLE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
TREADLE_WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27)
TREADLE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
TREADLE_WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35)
TREADLE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
TREADLE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43)
TREADLE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
TREADLE_WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51)
TREADLE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
TREADLE_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59)
TREADLE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
TREADLE_WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67)
TREADLE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
TREADLE_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75)
TREADLE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
TREADLE_WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83)
TREADLE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
TREADLE_WGMMA(168, 84, 85, 86, 87, 88, 89, 90, 91)
TREADLE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
TREADLE_WGMMA(184, 92, 93, 94, 95, 96, 97, 98, 99)
TREADLE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
TREADLE_WGMMA(200, 100, 101, 102, 103, 104, 105, 106, 107)
TREADLE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
TREADLE_WGMMA(216, 108, 109, 110, 111, 112, 113, 114, 115)
TREADLE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
TREADLE_WGMMA(232, 116, 117, 118, 119, 120, 121, 122, 123)
TREADLE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
TREADLE_WGMMA(248, 124, 125, 126, 127, 128, 129, 130, 131)
TREADLE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

#undef TREADLE_WGMMA
#undef TREADLE_OVERLOADS
#undef TREADLE_ISSUE
#undef TREADLE_INTEGERS
#undef TREADLE_FLOATS
#undef TREADLE_TEXT

}  // namespace detail

// `a` and `b` are shared-memory descriptors. A and B are the element types; float is read as tf32.
template <class A, class B, Major kMajorA, Major kMajorB, class Sum, int kRegisters>
TREADLE_DEVICE void wgmma(Sum (&d)[kRegisters], uint64_t a, uint64_t b, bool accumulate) {
  using Immediates = detail::WgmmaImmediates<B, ',', '0' + int(kMajorA), ',', '0' + int(kMajorB)>;
  detail::Wgmma<2 * kRegisters>::template issue<detail::WgmmaTypes<A, B>, Immediates>(d, a, b, accumulate);
}

// With A in registers, laid out in each warp as for mma.sync.
template <class A, class B, Major kMajorB, class Sum, int kRegisters>
TREADLE_DEVICE void wgmma(Sum (&d)[kRegisters], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  using Immediates = detail::WgmmaImmediates<B, ',', '0' + int(kMajorB)>;
  detail::Wgmma<2 * kRegisters>::template issue<detail::WgmmaTypes<A, B>, Immediates>(d, a, b, accumulate);
}

}  // namespace treadle::kernels::ptx
