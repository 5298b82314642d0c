#pragma once

#include "ptx/mma.cuh"
#include "types.h"

namespace treadle::kernels::ptx {

enum class Major { kK, kMN };

namespace model {

struct WgmmaShape {
  Operand type_a, type_b;
  Major major_a, major_b;
  int columns;
};

template <class A, class B, Major kMajorA, Major kMajorB, class Sum, int kRegisters>
struct Wgmma {
  static_assert(sizeof(A) == sizeof(B) && kIsSame<Sum, SumOf<A>> && kRegisters % 4 == 0 && kRegisters <= 128);
  static_assert(sizeof(A) == 2 || (kMajorA == Major::kK && kMajorB == Major::kK));
  static constexpr WgmmaShape kShape{operand_of(A{}), operand_of(B{}), kMajorA, kMajorB, 2 * kRegisters};
};

// A is in shared memory if `a_registers` is null.
void wgmma(const WgmmaShape& shape, void* d, const uint32_t* a_registers, uint64_t a, uint64_t b, bool accumulate);
void wgmma_wait(int pending);

}  // namespace model

inline void wgmma_fence() {}
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  model::wgmma_wait(kPending);
}

inline void pin(float&) {}
inline void pin(int32_t&) {}
inline void pin(uint32_t&) {}

template <class A, class B, Major kMajorA, Major kMajorB, class Sum, int kRegisters>
void wgmma(Sum (&d)[kRegisters], uint64_t a, uint64_t b, bool accumulate) {
  model::wgmma(model::Wgmma<A, B, kMajorA, kMajorB, Sum, kRegisters>::kShape, d, nullptr, a, b, accumulate);
}

template <class A, class B, Major kMajorB, class Sum, int kRegisters>
void wgmma(Sum (&d)[kRegisters], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  model::wgmma(model::Wgmma<A, B, Major::kK, kMajorB, Sum, kRegisters>::kShape, d, a, 0, b, accumulate);
}

}  // namespace treadle::kernels::ptx
