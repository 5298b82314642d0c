// The arithmetic that mma.sync and wgmma share: one warp's sums[16 x N] += a[16 x K] * b[N x K]^T, K being 32 bytes.
// Sums are plain fp32; hardware's own rounding, which is coarser for fp8, is not modelled.
#pragma once

#include <cstdint>

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace treadle::emulator {

using kernels::ptx::Major;
using kernels::ptx::model::Operand;

inline constexpr int kWarpRows = 16;
inline constexpr int kStepBytes = 32;
inline constexpr int kMostColumns = 256;

// The bits of one column of sums, floats or integers.
struct alignas(64) SumColumn {
  uint32_t rows[kWarpRows];
};

// The place of a lane's accumulator register.
inline uint32_t& sum_of(SumColumn* sums, int lane, int i) {
  return sums[i / 4 * 8 + lane % 4 * 2 + i % 2].rows[lane / 4 + i / 2 % 2 * 8];
}

// Dense bytes: [MN][K] if K-major, else [K][MN].
struct Matrix {
  Operand type;
  Major major;
  const uint8_t* bytes;
};

// Puts a lane's four A registers in their places in a K-major matrix.
void place_a_registers(uint8_t* matrix, int lane, const uint32_t* registers);

void multiply_add(SumColumn* sums, int columns, Matrix a, Matrix b);

}  // namespace treadle::emulator
