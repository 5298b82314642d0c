// Finds a problem's lengths and rows in global memory.
#pragma once

#include "attention/params.h"
#include "fusion/fusion.cuh"
#include "primitives/threads.cuh"
#include "ptx/math.cuh"

namespace treadle::kernels::attention {

inline constexpr float kLog2E = 1.44269504089F;
inline constexpr float kLn2 = 0.69314718056F;

/// A length that has been asked for. Nothing waits for memory before `get`.
class PendingLength {
 public:
  TREADLE_DEVICE PendingLength(const Lengths& lengths, int batch) : end_(lengths.capacity) {
    const int* entry = lengths.values + int64_t(batch) * lengths.stride;
    if (lengths.values) end_ = ptx::load_global(entry + (lengths.is_cumulative ? lengths.stride : 0));
    if (lengths.is_cumulative) start_ = ptx::load_global(entry);
  }

  TREADLE_DEVICE int get(const Lengths& lengths) const { return min(max(end_ - start_, 0), lengths.capacity); }

 private:
  int start_ = 0, end_;
};

TREADLE_DEVICE int length_of(const Lengths& lengths, int batch) { return PendingLength(lengths, batch).get(lengths); }

TREADLE_DEVICE Visibility visibility_of(const Problem& p, int batch) {
  const PendingLength queries(p.queries, batch), keys(p.keys, batch);
  return p.band.over(queries.get(p.queries), keys.get(p.keys));
}

/// The offset of a sequence's first element, or of a page's.
TREADLE_DEVICE int64_t start_of(const Tokens& tensor, int batch) {
  int64_t index = batch;
  if (tensor.offsets) {
    index *= tensor.offset_stride;
    index = tensor.has_wide_offsets ? load_element<int64_t>(tensor.offsets, index)
                                    : load_element<int32_t>(tensor.offsets, index);
  }
  return index * tensor.batch_stride;
}

TREADLE_DEVICE int64_t row_of(const Tokens& tensor, int batch, int head, int token) {
  return start_of(tensor, batch) + head * tensor.head_stride + token * tensor.token_stride;
}

/// `head` is a query head.
TREADLE_DEVICE int64_t key_row_of(const KeyTokens& tensor, int batch, int head, int key) {
  if (tensor.table.data) {
    batch = load_element<int>(tensor.table.data, row_of(tensor.table, batch, 0, key / tensor.page_size));
    key %= tensor.page_size;
  }
  return row_of(tensor, batch, head / tensor.group, key);
}

template <class T>
TREADLE_DEVICE float load_feature(const Tokens& tensor, int64_t row, int feature = 0) {
  return convert<float>(load_element<T>(tensor.data, row + feature * tensor.feature_stride));
}

template <class T>
TREADLE_DEVICE void store_feature(const Tokens& tensor, int64_t row, int feature, float value) {
  store_element(tensor.data, row + feature * tensor.feature_stride, convert<T>(value));
}

template <class T>
TREADLE_DEVICE void write_score_gradient(const BackwardProblem& p, int64_t row, int key, float value) {
  if (kIsSame<T, float> && p.sums_d_score)
    ptx::atomic_add(static_cast<float*>(p.d_score.data) + row + key * p.d_score.feature_stride, value);
  else
    store_feature<T>(p.d_score, row, key, value);
}

/// The rows of a sequence that an output has: a dense one has its padding too.
TREADLE_DEVICE int stored_rows(const Tokens& tensor, const Lengths& lengths, int length) {
  return tensor.offsets ? length : lengths.capacity;
}

TREADLE_DEVICE float sink_of(const Problem& p, int head) {
  return load_element<float>(p.sink.data, head * p.sink.head_stride);
}

/// Raises `amax`, if there is one, to the warp's largest `magnitude`.
TREADLE_DEVICE void publish_amax(float* amax, float magnitude) {
  if (!amax) return;
  const int32_t largest = ptx::redux_max(bit_cast<int32_t>(magnitude));
  if (ptx::lane_index() == 0) ptx::atomic_max(reinterpret_cast<int32_t*>(amax), largest);
}

/// Whether the block mask keeps the square that holds this score.
TREADLE_DEVICE bool keeps_block(const ForwardProblem& p, int batch, int head, int query, int key) {
  const Tokens& mask = p.block_mask;
  const int column = key / kMaskBlock;
  const int64_t at = row_of(mask, batch, head, query / kMaskBlock) + column / 8 * mask.feature_stride;
  return load_element<uint8_t>(mask.data, at) >> column % 8 & 1;
}

}  // namespace treadle::kernels::attention
