// What a block map, a mask function and intervals leave of the scores.
#pragma once

#include "attention/functions.cuh"

namespace treadle::kernels::attention {

/// Of the block that holds this score. Without a map, every block is partial.
TREADLE_DEVICE BlockKind kind_of_block(const BlockMap& map, int batch, int head, int query, int key) {
  if (!map.data) return BlockKind::kPartial;
  const int64_t row = row_of(map, batch, head / map.group, query / map.query_block);
  return block_kind(load_element<uint8_t>(map.data, row + key / map.key_block * map.feature_stride));
}

TREADLE_DEVICE int bound_of(const Intervals& intervals, int batch, int head, int query, int bound) {
  return load_element<int>(intervals.data, batch * intervals.batch_stride + head * intervals.head_stride +
                                               query * intervals.token_stride + bound * intervals.feature_stride);
}

/// A key is kept if an odd number of the bounds lie beyond it.
TREADLE_DEVICE bool lies_in(const Intervals& intervals, const Point<4>& point) {
  const auto& [batch, head, query, key] = point.coordinates;
  bool is_kept = false;
#pragma unroll 1
  for (int bound = 0; bound < intervals.bounds && point.inside; ++bound)
    is_kept ^= key < bound_of(intervals, batch, head, query, bound);
  return is_kept;
}

/// For the scores of a partial block: -inf in place of those that the mask function or the intervals remove.
template <class Config, class Params, class Points>
TREADLE_DEVICE Vec<float, Points::kCount> masked(const Params& params, const Points& points,
                                                 Vec<float, Points::kCount> scores) {
  constexpr int kCount = Points::kCount;
  if constexpr (kIsGiven<typename Config::Mask>) {
    const auto kept = evaluate(params.mask, points);
    scores = make_vec<kCount>([&](int i) { return kept[i] != 0 ? scores[i] : -float_infinity(); });
  }
  if (const Intervals& intervals = params.fixed.intervals; intervals.data)
    scores = make_vec<kCount>([&](int i) { return lies_in(intervals, points[i]) ? scores[i] : -float_infinity(); });
  return scores;
}

}  // namespace treadle::kernels::attention
