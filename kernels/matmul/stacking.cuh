// Copies pieces of memory, whose addresses and so whose alignment only the device knows, into one buffer or out of it.
#pragma once

#include "fusion/vec.cuh"
#include "matmul/stacking.h"
#include "ptx/kernel.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels::matmul {

template <bool kIsOutward>
struct Stacking {
  using Params = StackingParams;
  static constexpr int kThreads = kStackingThreads;
  static constexpr int kBlocksPerSm = 4;

  static TREADLE_DEVICE void run(const Params& p) {
    const int piece = p.piece_blocks.quotient(ptx::block_index());
    const int64_t first = int64_t{p.piece_blocks.remainder(ptx::block_index())} * kStackingBlockBytes;
    const int bytes = int(min<int64_t>(p.piece_bytes - first, kStackingBlockBytes));
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();

    const int64_t address = ptx::load_global(p.pointers + piece * p.pointer_stride);
    if (kIsOutward && address == 0) return;
    auto* apart = reinterpret_cast<uint8_t*>(address + first);
    uint8_t* stacked = p.pieces + piece * p.piece_stride + first;
    const uint8_t* from = kIsOutward ? stacked : apart;
    uint8_t* to = kIsOutward ? apart : stacked;
    const int vectors = address % sizeof(Vector) == 0 ? bytes / sizeof(Vector) : 0;
    Vector held[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (address != 0 && own(i) < vectors)
        held[i] = ptx::load_global_streaming(reinterpret_cast<const Vector*>(from) + own(i));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (own(i) < vectors) ptx::store_global(reinterpret_cast<Vector*>(to) + own(i), held[i]);
    }
    for (int byte = vectors * sizeof(Vector) + ptx::thread_index(); byte < bytes; byte += kThreads)
      ptx::store_global(to + byte, address != 0 ? ptx::load_global(from + byte) : uint8_t{0});
  }

 private:
  using Vector = Vec<uint32_t, 4>;
  static constexpr int kVectors = kStackingBlockBytes / sizeof(Vector) / kThreads;

  static TREADLE_DEVICE int own(int i) { return i * kThreads + ptx::thread_index(); }
};

}  // namespace treadle::kernels::matmul
