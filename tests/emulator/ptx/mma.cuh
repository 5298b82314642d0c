#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

namespace model {

// The element types of tensor cores.
enum class Operand { kFloat16, kBFloat16, kTensorFloat32, kFloat8E4M3, kFloat8E5M2, kInt8, kUint8 };

constexpr Operand operand_of(Float16) { return Operand::kFloat16; }
constexpr Operand operand_of(BFloat16) { return Operand::kBFloat16; }
constexpr Operand operand_of(float) { return Operand::kTensorFloat32; }
constexpr Operand operand_of(Float8E4M3) { return Operand::kFloat8E4M3; }
constexpr Operand operand_of(Float8E5M2) { return Operand::kFloat8E5M2; }
constexpr Operand operand_of(int8_t) { return Operand::kInt8; }
constexpr Operand operand_of(uint8_t) { return Operand::kUint8; }

template <class T>
using SumOf = Conditional<kIsSame<T, int8_t> || kIsSame<T, uint8_t>, int32_t, float>;

void mma(Operand type, void* d, const uint32_t* a, const uint32_t* b);

}  // namespace model

template <class T, class Sum>
void mma(Sum (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  static_assert(kIsSame<Sum, model::SumOf<T>>);
  model::mma(model::operand_of(T{}), d, a, b);
}

}  // namespace treadle::kernels::ptx
