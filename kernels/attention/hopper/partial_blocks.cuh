// What the mask function and the intervals keep of a warpgroup's scores.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/sparsity.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
inline constexpr bool kHasPartialBlocks = kIsGiven<typename Config::Mask> || Config::kHasIntervals;

/// A query that does not exist keeps every key.
TREADLE_DEVICE int bound_from(const Intervals& intervals, int batch, int head, int query, int queries, int bound,
                              int first_key) {
  return (query < queries ? min(max(bound_of(intervals, batch, head, query, bound), 0), kMaxLength) : kMaxLength) -
         first_key;
}

template <int kColumns>
TREADLE_DEVICE Mask<kColumns> interval_mask(const Intervals& intervals, const PatchPoints<RowsAre::kQueries>& points) {
  Mask<kColumns> mask = Mask<kColumns>::of_nothing();
#pragma unroll 1
  for (int bound = 0; bound < intervals.bounds; ++bound) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mask.flip_before(half, bound_from(intervals, points.batch, points.heads[half], points.rows[half],
                                        points.row_count, bound, points.first_column));
    }
  }
  return mask;
}

/// Each lane finds which of the warp's 16 keys a pair of queries keeps, and hands that to the lanes that hold them.
template <int kColumns>
TREADLE_DEVICE Mask<kColumns> interval_mask(const Intervals& intervals, const PatchPoints<RowsAre::kKeys>& points) {
  constexpr int kWarpKeys = 16;
  constexpr int kRound = 2 * kWarpThreads;
  const int lane = ptx::lane_index();
  const int own_key = lane / kLanesPerRow;
  uint32_t pairs[ceil_div(kColumns, kRound)] = {};
  constexpr int kAtOnce = 4;  // Bounds whose reads are in flight together, and so must have no condition.
#pragma unroll 1
  for (int first = 0; first < intervals.bounds; first += kAtOnce) {
#pragma unroll
    for (int i = 0; i < 2 * ceil_div(kColumns, kRound); ++i) {
      const int query = min(points.first_column + i / 2 * kRound + 2 * lane + i % 2, points.column_count - 1);
#pragma unroll
      for (int bound = first; bound < first + kAtOnce; ++bound) {
        const int end = bound_of(intervals, points.batch, points.heads[0], query, min(bound, intervals.bounds - 1));
        const int keys = bound < intervals.bounds ? max(end, 0) - (points.rows[0] - own_key) : 0;
        pairs[i / 2] ^= ((1U << min(max(keys, 0), kWarpKeys)) - 1) << i % 2 * kWarpKeys;
      }
    }
  }
  Mask<kColumns> mask = Mask<kColumns>::of_nothing();
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    const uint32_t pair = ptx::shuffle(pairs[column / kRound], column % kRound / 2 + lane % kLanesPerRow) >> own_key;
#pragma unroll
    for (int i = 0; i < 4; ++i) mask.keep_if(column / 2 + i, pair >> (i % 2 * kWarpKeys + i / 2 * 8) & 1);
  }
  return mask;
}

/// Whole warps call this.
template <class Config, int kColumns, class Params, class Points>
TREADLE_DEVICE Mask<kColumns> partial_mask(const Params& params, const Points& points) {
  Mask<kColumns> mask;
  if constexpr (kIsGiven<typename Config::Mask>) {
    mask = Mask<kColumns>::of_nothing();
#pragma unroll 2  // Or its loads would all be in flight at once, which the registers do not hold.
    for (int patch = 0; patch < kColumns / kPatchColumns; ++patch) {
      const Patch kept = evaluate(params.mask, points.at(patch));
      auto bits = Mask<kPatchColumns>::of_nothing();
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) bits.keep_if(i, kept[i] != 0);
      mask.insert(patch, bits);
    }
  }
  if constexpr (Config::kHasIntervals) mask = mask & interval_mask<kColumns>(params.fixed.intervals, points);
  return mask;
}

}  // namespace treadle::kernels::attention::hopper
