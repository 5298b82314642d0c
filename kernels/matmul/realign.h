// The launch arguments of realign.cuh.
#pragma once

#include "matmul/params.h"

namespace treadle::kernels::matmul {

/// Of a tile, along its lines and its depth.
inline constexpr int kRealignedSide = 64;
/// A row as it lies in memory, from the multiple of 16 bytes before it.
inline constexpr int kRawRowBytes = kDepthBytes + 16;
inline constexpr int kRawSlots = 6;
inline constexpr int kRawBytes = kRawSlots * 2 * kRealignedSide * kRawRowBytes;

struct alignas(HopperParams) UnalignedParams {
  StridedParams factors[2];
};

struct RealignParams : HopperParams {
  UnalignedParams unaligned;
};

}  // namespace treadle::kernels::matmul
