#include "models/tensor_core.h"

#include <cstring>

#include "models/formats.h"

namespace treadle::emulator {
namespace {

using Floats = float __attribute__((vector_size(sizeof(SumColumn))));
using Integers = int32_t __attribute__((vector_size(sizeof(SumColumn))));

template <class Code, class Decode>
void widen_with(float* __restrict values, const uint8_t* __restrict bytes, int count, Decode decode) {
  for (int i = 0; i < count; ++i) {
    Code code;
    std::memcpy(&code, bytes + i * sizeof code, sizeof code);
    values[i] = decode(code);
  }
}

template <class T>
void widen_format(float* values, const uint8_t* bytes, int count) {
  widen_with<decltype(T::bits)>(values, bytes, count, [](uint32_t code) { return Format<T>::decode(code); });
}

void widen(float* values, Matrix matrix, int count) {
  switch (matrix.type) {
    case Operand::kFloat16: return widen_format<kernels::Float16>(values, matrix.bytes, count);
    case Operand::kBFloat16: return widen_format<kernels::BFloat16>(values, matrix.bytes, count);
    case Operand::kFloat8E4M3: return widen_format<kernels::Float8E4M3>(values, matrix.bytes, count);
    case Operand::kFloat8E5M2: return widen_format<kernels::Float8E5M2>(values, matrix.bytes, count);
    case Operand::kInt8:
      return widen_with<int8_t>(values, matrix.bytes, count, [](int8_t code) { return float(code); });
    case Operand::kUint8:
      return widen_with<uint8_t>(values, matrix.bytes, count, [](uint8_t code) { return float(code); });
    case Operand::kTensorFloat32:
      return widen_with<uint32_t>(values, matrix.bytes, count,
                                  [](uint32_t code) { return std::bit_cast<float>(code & ~0x1FFFu); });
  }
}

// Each vector is a column of 16 rows. Floats hold the sum of one step's int8 products exactly.
template <int kDepth>
void multiply_add_at_depth(SumColumn* sums, int columns, Matrix a, Matrix b) {
  alignas(64) static float a_values[kWarpRows * kDepth], b_values[kMostColumns * kDepth];
  widen(a_values, a, kWarpRows * kDepth);
  widen(b_values, b, columns * kDepth);

  Floats a_columns[kDepth];
  for (int k = 0; k < kDepth; ++k)
    for (int row = 0; row < kWarpRows; ++row)
      a_columns[k][row] = a_values[a.major == Major::kK ? row * kDepth + k : k * kWarpRows + row];

  constexpr int kAtOnce = 8;  // Independent sums, to hide the latency of a multiply-add.
  const int column_stride = b.major == Major::kK ? kDepth : 1;
  const int k_stride = b.major == Major::kK ? 1 : columns;
  for (int first = 0; first < columns; first += kAtOnce) {
    Floats products[kAtOnce] = {};
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i)
        products[i] += a_columns[k] * b_values[(first + i) * column_stride + k * k_stride];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kAtOnce; ++i) {
      if (a.type == Operand::kInt8 || a.type == Operand::kUint8)
        reinterpret_cast<Integers&>(sums[first + i]) += __builtin_convertvector(products[i], Integers);
      else
        reinterpret_cast<Floats&>(sums[first + i]) += products[i];
    }
  }
}

}  // namespace

void place_a_registers(uint8_t* matrix, int lane, const uint32_t* registers) {
  for (int r = 0; r < 4; ++r)
    std::memcpy(matrix + (lane / 4 + r % 2 * 8) * kStepBytes + r / 2 * 16 + lane % 4 * 4, registers + r, 4);
}

void multiply_add(SumColumn* sums, int columns, Matrix a, Matrix b) {
  switch (a.type) {
    case Operand::kTensorFloat32: return multiply_add_at_depth<8>(sums, columns, a, b);
    case Operand::kFloat16:
    case Operand::kBFloat16: return multiply_add_at_depth<16>(sums, columns, a, b);
    default: return multiply_add_at_depth<32>(sums, columns, a, b);
  }
}

}  // namespace treadle::emulator
