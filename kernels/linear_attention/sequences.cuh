// Which tokens each sequence has.
#pragma once

#include "fusion/cast.cuh"
#include "fusion/memory.cuh"
#include "linear_attention/params.h"
#include "primitives/threads.cuh"

namespace treadle::kernels::linear {

template <class T>
inline constexpr bool kIsPresent = !kIsSame<T, Absent>;

/// Offsets are clamped, so that bad ones lead to no access outside a tensor.
TREADLE_DEVICE int start_of(const Sequences& sequences, int sequence) {
  if (!sequences.offsets) return sequence * sequences.length;
  return min(max(ptx::load_global(sequences.offsets + sequence * sequences.stride), 0), sequences.tokens);
}

struct Span {
  int start, length;
};

TREADLE_DEVICE Span span_of(const Sequences& sequences, int sequence) {
  const int start = start_of(sequences, sequence);
  return {start, max(start_of(sequences, sequence + 1) - start, 0)};
}

/// Writes zeros for the tokens before the first sequence and after the last. In every block, kThreads threads call
/// this, starting at a multiple of that number.
template <class T, int kThreads>
TREADLE_DEVICE void clear_unused_tokens(const Sequences& sequences, const Tokens& tensor) {
  if constexpr (kIsPresent<T>) {
    const int first = start_of(sequences, 0);
    const int used = max(start_of(sequences, sequences.count) - first, 0);
#pragma unroll 1
    for (int64_t unused = ptx::block_index(); unused < sequences.tokens - used; unused += ptx::block_count()) {
      const int64_t offset = (unused < first ? unused : unused + used) * tensor.token_stride;
#pragma unroll 1
      for (int head = 0; head < tensor.heads; ++head) {
#pragma unroll 1
        for (int feature = ptx::thread_index() % kThreads; feature < tensor.features; feature += kThreads)
          store_element(tensor.data, offset + head * tensor.head_stride + feature * tensor.feature_stride, T{});
      }
    }
  }
}

}  // namespace treadle::kernels::linear
