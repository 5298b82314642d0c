// The compressed keys of native sparse attention.
#pragma once

#include "graph/ops/sparse/sequences.h"

namespace treadle::sparse {

/// Compressed key j of a sequence stands for `span` of its tokens from j * stride on, and exists if they all do.
/// Packed, it lies at start / stride + j, so that sequences need no offsets of their own.
class Compression {
 public:
  Compression(Builder& builder, const Sequences& keys, int64_t stride, int64_t span);

  /// Of the token axis of the compressed tensors.
  static int64_t extent(int64_t tokens, int64_t stride, int64_t span, bool is_packed);

  const Sequences& sequences() const { return compressed_; }

  /// How many compressed keys lie within the first `tokens` of a sequence.
  Value count_within(Value tokens) const;
  /// Whether compressed key `key` ends at `position` or before.
  Value has_ended(Value key, Value position) const { return key * number(stride_) + number(span_ - 1) <= position; }

  /// The mean of each compressed key's tokens.
  Value pool(Value tokens) const;
  /// The gradient of those tokens, in fp32.
  Value pool_backward(Value gradient) const;
  /// Shares out the scores of compressed keys, along the last axis, among the blocks that they overlap.
  Value to_blocks(Value scores, int64_t block_size) const;

 private:
  /// Cells of `stride_` tokens beyond the longest sequence add nothing to a window's sum.
  int64_t clipped(int64_t cells) const;

  Value number(int64_t value) const { return builder_.integer_parameter(value, Dtype::kInt32); }

  Builder& builder_;
  Sequences keys_, compressed_;
  int64_t stride_, span_;
};

}  // namespace treadle::sparse
