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
  int part;         ///< Of a split tile.
  bool is_stacked;  ///< See ScheduleParams::stacks_pairs.
};

/// A cluster's work, in as few words as need no further reading of memory.
struct alignas(16) Item {
  /// Negative if there is no more work. For grouped rows it is twice the column tile, plus 1 if the pair is stacked.
  int number;
  int group;
  int begin, end;  ///< The rows from the tile's first to the end of the group, or the run of depth.

  TREADLE_DEVICE bool exists() const { return number >= 0; }
};

/// Whole warps construct it and call it.
template <int kTileRows, int kBlockDepth, Grouping kGrouping>
class Scheduler {
 public:
  TREADLE_DEVICE Scheduler(const ScheduleParams& params, int rank_in_cluster) : p_(params), rank_(rank_in_cluster) {
    if constexpr (kGrouping == Grouping::kRows) count_row_tiles();
  }

  TREADLE_DEVICE int count() const {
    if constexpr (kGrouping == Grouping::kRows) return grouped_row_tiles_ * p_.column_tiles;
    return p_.whole_tiles + (p_.batches * p_.batch_tiles.value - p_.whole_tiles) * p_.parts.value;
  }

  TREADLE_DEVICE Work at(int index) const { return work_of(p_, rank_, find(index)); }

  TREADLE_DEVICE Item find(int index) const {
    if (index >= count()) return {-1};
    if constexpr (kGrouping == Grouping::kRows) return in_its_group(place_of(p_, index, grouped_row_tiles_));
    if constexpr (kGrouping == Grouping::kNone) return {index};
    const int group = p_.batch_tiles.quotient(tile_of(p_, index));
    const Run run = run_of(group, p_.depth);
    return {index, group, run.begin, run.end};
  }

  static TREADLE_DEVICE Work work_of(const ScheduleParams& p, int rank, const Item& item) {
    return work_of(p, rank, item, [](const Work& work) { return work.depth_end; });
  }

  /// `depth_of(work)` gives the depth of a tile that has its place.
  template <class DepthOf>
  static TREADLE_DEVICE Work work_of(const ScheduleParams& p, int rank, const Item& item, DepthOf depth_of) {
    Work work{item.group, item.begin, item.end};
    if constexpr (kGrouping == Grouping::kRows) {
      work.column_tile = item.number / 2;
      work.is_stacked = item.number % 2;
    } else {
      const int tile = tile_of(p, item.number);
      const Place place = place_of(p, p.batch_tiles.remainder(tile), p.row_tiles);
      work.batch = p.batch_tiles.quotient(tile);
      work.row = place.row_tile * p.cluster_rows * kTileRows;
      work.row_end = p.rows;
      work.column_tile = place.column_tile * p.cluster_columns;
    }
    work.row += p.cluster_rows > 1 || work.is_stacked ? rank * kTileRows : 0;
    work.column_tile += p.cluster_columns > 1 && !work.is_stacked ? rank : 0;
    work.column = work.column_tile * p.tile_columns;
    work.column_end = min(work.column + p.tile_columns, p.columns);
    work.depth_end = work.is_stacked && work.column >= p.columns ? 0 : p.depth;
    work.depth_end = depth_of(work);

    if constexpr (kGrouping == Grouping::kDepth) {
      work.origin = item.begin;
      work.depth_end = item.end - item.begin;
      // The short block comes first: TMA can clip a box at coordinate 0, but not at an end that only the device knows.
      work.first_depth = work.depth_end - round_up(work.depth_end, kBlockDepth);
    }
    work.blocks = ceil_div(uint32_t(work.depth_end), uint32_t{kBlockDepth});
    if (kGrouping != Grouping::kRows && item.number >= p.whole_tiles) {
      // Later parts are waited for, so they go to earlier blocks, which the hardware starts first.
      work.part = p.parts.value - 1 - p.parts.remainder(item.number - p.whole_tiles);
      const int share = p.parts.quotient(work.blocks + p.parts.value - 1);
      work.first_depth += work.part * share * kBlockDepth;
      work.blocks = max(min(share, work.blocks - work.part * share), 0);
    }
    return work;
  }

 private:
  struct Run {
    int begin, end;
  };

  struct Place {
    int row_tile, column_tile;
  };

  static TREADLE_DEVICE int tile_of(const ScheduleParams& p, int index) {
    return index < p.whole_tiles ? index : p.whole_tiles + p.parts.quotient(index - p.whole_tiles);
  }

  static TREADLE_DEVICE Place place_of(const ScheduleParams& p, int tile, int row_tiles) {
    const int band = p.band_tiles.quotient(tile);
    const int in_band = p.band_tiles.remainder(tile);
    const int first_row_tile = band * p.band_rows.value;
    const int height = min(p.band_rows.value, row_tiles - first_row_tile);
    const int step = height == p.band_rows.value ? p.band_rows.quotient(in_band) : uint32_t(in_band) / height;
    // Every other band runs backwards, and so starts on the columns that are still in L2.
    return {first_row_tile + in_band - step * height, band % 2 == 0 ? step : p.column_tiles - 1 - step};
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
    for (int i = 0; i < groups_per_lane(); ++i) {
      if (first + i < p_.groups.count) tiles += tiles_in(run_of(first + i, p_.rows));
    }
    const int tiles_through_lane = sum_through_lane(tiles);
    tiles_before_lane_ = tiles_through_lane - tiles;
    grouped_row_tiles_ = ptx::shuffle(tiles_through_lane, kWarpThreads - 1);
  }

  TREADLE_DEVICE Item in_its_group(Place place) const {
    const int owner = ptx::popc(ptx::ballot(tiles_before_lane_ <= place.row_tile)) - 1;
    int row_tile = place.row_tile - ptx::shuffle(tiles_before_lane_, owner);
    int group = owner * groups_per_lane();
    Run run = run_of(group, p_.rows);
    while (row_tile >= tiles_in(run)) {
      row_tile -= tiles_in(run);
      run = run_of(++group, p_.rows);
    }
    const int column_tile = place.column_tile * p_.cluster_columns;
    if (p_.stacks_pairs && (row_tile | 1) < tiles_in(run))
      return {2 * (column_tile + row_tile % 2) + 1, group, run.begin + (row_tile & ~1) * kTileRows, run.end};
    return {2 * column_tile, group, run.begin + row_tile * p_.cluster_rows * kTileRows, run.end};
  }

  const ScheduleParams& p_;
  int rank_;
  int tiles_before_lane_ = 0;
  int grouped_row_tiles_ = 0;
};

}  // namespace treadle::kernels::matmul
