// Which part of a product a block computes next. Dense and grouped products differ only in this.
#pragma once

#include "matmul/params.h"
#include "primitives/threads.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels::matmul {

/// A tile of the result, and the blocks of depth to sum for it.
struct Work {
  int batch;  ///< Or group.
  int row, row_end;
  int column_tile, column, column_end;
  /// Depths count from `origin`. The first may be negative; what lies outside [0, depth_end) counts as zero.
  int origin, first_depth, depth_end;
  int blocks;
  int part;  ///< Of a split tile.
};

/// Whole warps construct it and call `at`.
template <int kTileRows, int kBlockDepth, Grouping kGrouping>
class Scheduler {
 public:
  TREADLE_DEVICE Scheduler(const ScheduleParams& params, int rank_in_cluster) : p_(params), rank_(rank_in_cluster) {
    if constexpr (kGrouping == Grouping::kRows) count_row_tiles();
  }

  TREADLE_DEVICE int count() const {
    if constexpr (kGrouping == Grouping::kRows) return row_tiles() * p_.column_tiles;
    return p_.whole_tiles + (p_.batches * p_.batch_tiles.value - p_.whole_tiles) * p_.parts.value;
  }

  TREADLE_DEVICE Work at(int index) const {
    return at(index, [](const Work& work) { return work.depth_end; });
  }

  /// `depth_of(work)` gives the depth of a tile that has its place.
  template <class DepthOf>
  TREADLE_DEVICE Work at(int index, DepthOf depth_of) const {
    const bool is_split = kGrouping != Grouping::kRows && index >= p_.whole_tiles;
    const int piece = index - p_.whole_tiles;
    int tile = is_split ? p_.whole_tiles + p_.parts.quotient(piece) : index;

    Work work{};
    work.row_end = p_.rows;
    work.depth_end = p_.depth;
    if constexpr (kGrouping != Grouping::kRows) {
      work.batch = p_.batch_tiles.quotient(tile);
      tile = p_.batch_tiles.remainder(tile);
    }
    place(work, tile);
    work.depth_end = depth_of(work);

    if constexpr (kGrouping == Grouping::kDepth) {
      const Run run = run_of(work.batch, p_.depth);
      work.origin = uniform(run.begin);
      work.depth_end = uniform(run.end - run.begin);
      // The short block comes first: TMA can clip a box at coordinate 0, but not at an end that only the device knows.
      work.first_depth = work.depth_end - round_up(work.depth_end, kBlockDepth);
    }
    work.blocks = ceil_div(uint32_t(work.depth_end), uint32_t{kBlockDepth});
    if (is_split) {
      // Later parts are waited for, so they go to earlier blocks, which the hardware starts first.
      work.part = p_.parts.value - 1 - p_.parts.remainder(piece);
      const int share = p_.parts.quotient(work.blocks + p_.parts.value - 1);
      work.first_depth += work.part * share * kBlockDepth;
      work.blocks = max(min(share, work.blocks - work.part * share), 0);
    }
    return work;
  }

 private:
  struct Run {
    int begin, end;
  };

  TREADLE_DEVICE int row_tiles() const { return kGrouping == Grouping::kRows ? grouped_row_tiles_ : p_.row_tiles; }

  TREADLE_DEVICE void place(Work& work, int tile) const {
    const int band = p_.band_tiles.quotient(tile);
    const int in_band = p_.band_tiles.remainder(tile);
    const int first_row_tile = band * p_.band_rows.value;
    const int height = min(p_.band_rows.value, row_tiles() - first_row_tile);
    const int step = height == p_.band_rows.value ? p_.band_rows.quotient(in_band) : uint32_t(in_band) / height;
    int row_tile = first_row_tile + in_band - step * height;
    // Every other band runs backwards, and so starts on the columns that are still in L2.
    const int column_tile = band % 2 == 0 ? step : p_.column_tiles - 1 - step;

    if constexpr (kGrouping == Grouping::kRows) row_tile = enter_group(work, row_tile);
    work.row += (row_tile * p_.cluster_rows + (p_.cluster_rows > 1 ? rank_ : 0)) * kTileRows;
    work.column_tile = column_tile * p_.cluster_columns + (p_.cluster_columns > 1 ? rank_ : 0);
    work.column = work.column_tile * p_.tile_columns;
    work.column_end = min(work.column + p_.tile_columns, p_.columns);
  }

  TREADLE_DEVICE int bound(int position, int extent) const {
    const GroupParams& groups = p_.groups;
    if (position >= groups.offset_count) return extent;
    const int64_t at = position * groups.stride;
    const int64_t offset = groups.is_int64 ? ptx::load_global(static_cast<const int64_t*>(groups.offsets) + at)
                                           : ptx::load_global(static_cast<const int32_t*>(groups.offsets) + at);
    return int(min<int64_t>(max<int64_t>(offset, 0), extent));
  }

  TREADLE_DEVICE Run run_of(int group, int extent) const {
    const int begin = bound(group, extent);
    return {begin, max(begin, bound(group + 1, extent))};
  }

  TREADLE_DEVICE int tiles_in(Run run) const {
    return ceil_div(uint32_t(run.end - run.begin), uint32_t(kTileRows * p_.cluster_rows));
  }

  TREADLE_DEVICE int groups_per_lane() const { return ceil_div(p_.groups.count, kWarpThreads); }

  /// Each lane counts the tiles of a range of groups, so that a search first picks a lane and then looks at few groups.
  TREADLE_DEVICE void count_row_tiles() {
    const int first = ptx::lane_index() * groups_per_lane();
    int tiles = 0;
    for (int group = first; group < min(first + groups_per_lane(), p_.groups.count); ++group) {
      tiles += tiles_in(run_of(group, p_.rows));
    }
    const int tiles_through_lane = sum_through_lane(tiles);
    tiles_before_lane_ = tiles_through_lane - tiles;
    grouped_row_tiles_ = ptx::shuffle(tiles_through_lane, kWarpThreads - 1);
  }

  /// Finds the group that has `row_tile`, and returns the tile's place in it.
  TREADLE_DEVICE int enter_group(Work& work, int row_tile) const {
    const int owner = ptx::popc(ptx::ballot(tiles_before_lane_ <= row_tile)) - 1;
    row_tile -= ptx::shuffle(tiles_before_lane_, owner);
    int group = owner * groups_per_lane();
    Run run = run_of(group, p_.rows);
    while (row_tile >= tiles_in(run)) {
      row_tile -= tiles_in(run);
      run = run_of(++group, p_.rows);
    }
    work.batch = uniform(group);
    work.row = uniform(run.begin);
    work.row_end = uniform(run.end);
    return uniform(row_tile);
  }

  const ScheduleParams& p_;
  int rank_;
  int tiles_before_lane_ = 0;
  int grouped_row_tiles_ = 0;
};

}  // namespace treadle::kernels::matmul
