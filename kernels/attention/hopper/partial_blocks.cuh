// What the mask function and the intervals keep of a warpgroup's scores.
#pragma once

#include "attention/hopper/params.h"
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

/// Whole warps call this. The mask function's reads for kAtOnce columns are in flight together, if they are few enough
/// for the registers.
template <class Config, int kColumns, int kAtOnce = 32, class Params, class Points>
TREADLE_DEVICE Mask<kColumns> partial_mask(const Params& params, const Points& points) {
  Mask<kColumns> mask;
  if constexpr (kIsGiven<typename Config::Mask>) {
    constexpr bool kIsWide = !reads_each_score<typename Config::Mask>() && kColumns % kAtOnce == 0;
    constexpr int kWidth = kIsWide ? kAtOnce : kPatchColumns, kUnrolled = kIsWide ? 1 : 2;
    mask = Mask<kColumns>::of_nothing();
#pragma unroll kUnrolled
    for (int part = 0; part < kColumns / kWidth; ++part) {
      const auto kept = evaluate(params.mask, points.template at<kWidth>(part));
      auto bits = Mask<kWidth>::of_nothing();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) bits.keep_if(i, kept[i] != 0);
      mask.insert(part, bits);
    }
  }
  if constexpr (Config::kHasIntervals) mask = mask & interval_mask<kColumns>(params.fixed.intervals, points);
  return mask;
}

/// This lane's word of Survey::mask_bits.
template <int kKeys>
TREADLE_DEVICE uint32_t* mask_bits_at(const ForwardLaunch& p, const PatchPoints<RowsAre::kQueries>& points, int query) {
  const int64_t block = int64_t{min(points.batch, p.survey.mask_batches - 1)} * p.survey.key_blocks +
                        uint32_t(points.first_column) / kKeys;
  return p.survey.mask_bits + (block * p.queries.capacity + query) * kLanesPerRow + ptx::lane_index() % kLanesPerRow;
}

template <int kKeys>
TREADLE_DEVICE Mask<kKeys> surveyed_mask(const ForwardLaunch& p, const PatchPoints<RowsAre::kQueries>& points) {
  const auto bits = [&](int query) {
    return ptx::load_global(mask_bits_at<kKeys>(p, points, min(query, points.row_count - 1)));
  };
  return Mask<kKeys>::of_bits(bits(points.rows[0]), bits(points.rows[1]));
}

}  // namespace treadle::kernels::attention::hopper
