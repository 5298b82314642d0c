// What the engines of the mma.sync kernels need to know of a GPU.
#pragma once

#include "runtime/device.h"

namespace treadle {

/// Hopper has kernels of its own.
inline bool takes_portable_kernels(const Target& target) { return !target.is_hopper(); }

/// The most that each of so many blocks can have, if they are to share an SM.
inline int shared_bytes_for_each(int blocks, const Target& target) {
  constexpr int kReservedBytes = 1024;  // By the driver, for every block.
  return (target.shared_bytes_per_block + kReservedBytes) / blocks - kReservedBytes;
}

/// The peak of mma.sync on 16-bit factors with fp32 sums. The GPUs with little shared memory also have small tensor
/// cores.
inline double mma_flops_per_sm_microsecond(const Target& target) {
  constexpr int kDataCentreSharedBytes = 128 * 1024;
  return target.shared_bytes_per_block > kDataCentreSharedBytes ? 2.9e6 : 1.3e6;
}

inline constexpr double kPortableBytesPerMicrosecond = 1.4e6;

}  // namespace treadle
