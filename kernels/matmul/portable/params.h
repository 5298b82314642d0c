// What the portable matmul kernel is told beyond what it shares with Hopper's.
#pragma once

#include "matmul/params.h"

namespace treadle::kernels::matmul::portable {

/// A factor whose rows in memory start on 16 bytes. Strides count bytes.
struct FactorParams {
  const uint8_t* data;
  int64_t row_stride, plane_stride;
  BatchAxis batch_axes[kMapBatchRank];
  int64_t batch_strides[kMapBatchRank];
};

struct PortableParams {
  /// The schedule, the split and the epilogue. The warps that lie side by side in a tile count as a cluster.
  HopperParams common;
  FactorParams factors[kMaxFactors];
};

}  // namespace treadle::kernels::matmul::portable
