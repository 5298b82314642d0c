// Which tokens each sequence has.
#pragma once

#include "fusion/cast.cuh"
#include "fusion/memory.cuh"
#include "linear_attention/params.h"
#include "primitives/threads.cuh"

namespace treadle::kernels::linear {

template <class T>
inline constexpr bool kIsPresent = !kIsSame<T, Absent>;

TREADLE_DEVICE int64_t integer_at(const Integers& integers, int position) {
  const int64_t offset = position * integers.stride;
  return integers.is_wide ? load_element<int64_t>(integers.data, offset) : load_element<int32_t>(integers.data, offset);
}

/// Offsets are clamped, so that bad ones lead to no access outside a tensor.
TREADLE_DEVICE int start_of(const Sequences& sequences, int sequence) {
  if (!sequences.offsets.data) return sequence * sequences.length;
  return int(min<int64_t>(max<int64_t>(integer_at(sequences.offsets, sequence), 0), sequences.tokens));
}

/// Where a block's rows of a state lie.
struct StatePlace {
  int64_t index;
  int head, first_row;
  int rows, columns;  ///< Of the whole state. There are no rows if the index is out of range.
};

TREADLE_DEVICE StatePlace place_of(const Problem& p, int sequence, int head, int first_row) {
  const Integers& indices = p.sequences.state_indices;
  if (!indices.data) return {sequence, head, first_row, p.rows, p.columns};
  const int64_t index = integer_at(indices, sequence);
  const bool exists = index >= 0 && index < p.sequences.states;
  return {exists ? index : 0, head, first_row, exists ? p.rows : 0, p.columns};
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
