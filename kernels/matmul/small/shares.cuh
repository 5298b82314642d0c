// How a product is shared out among blocks, and a tile among warps.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/small/params.h"
#include "primitives/mma.cuh"

namespace treadle::kernels::matmul::small {

inline constexpr int kSumBytes = sizeof(float);

/// Left alone, the compiler works such a value out again each time that it is used.
TREADLE_DEVICE uint32_t pinned(uint32_t value) {
  ptx::pin(value);
  return value;
}

template <class Element>
TREADLE_DEVICE int bytes_of(int elements) {
  return kBits<Element> == 4 ? (elements + 1) >> 1 : elements * int{sizeof(Element)};
}

/// Where the sum of a column lies in its row. Lanes that each read a run would meet in half the banks, so every other
/// 32 columns have their fours swapped in pairs.
TREADLE_DEVICE int swap_of(const TileParams& p, int column) { return p.has_runs ? column >> 3 & 4 : 0; }

template <int kProducts>
struct Factors {
  FactorParams a, b[kProducts];
};

/// This block's share.
struct Tile {
  int part, column, row, batch;
  int depth;  ///< Its first.
  int rows, columns;
  bool ends_rows;

  TREADLE_DEVICE Tile(const TileParams& p, const FactorParams& a, const FactorParams& b) : batch(ptx::block_index()) {
    part = take_digit(batch, p.parts);
    column = take_digit(batch, p.column_tiles) * p.column_step;
    row = take_digit(batch, p.row_tiles) * a.tile_lines;
    depth = part * p.part_depth;
    rows = min(a.tile_lines, a.lines - row);
    columns = min(b.tile_lines, b.lines - column);
    ends_rows = b.lines - column <= b.tile_lines;
  }
};

/// This warp's share. It has every so many steps of the depth, from number `slice`. An idle warp has no rows.
struct Share {
  int row, column, slice;
  int rows, columns;

  TREADLE_DEVICE Share(const TileParams& p, const FactorParams& a, const FactorParams& b, const Tile& tile) {
    const int warp = warp_index(), later = warp >> b.log_warps;
    column = (warp & ((1 << b.log_warps) - 1)) * b.warp_lines;
    row = (later & ((1 << a.log_warps) - 1)) * a.warp_lines;
    slice = pinned(later >> a.log_warps);
    columns = min(b.warp_lines, tile.columns - column);
    rows = pinned(slice < p.depth_warps && columns > 0 ? min(a.warp_lines, tile.rows - row) : 0);
  }
};

/// Which of a fragment's four matrices this lane addresses. The two sides of mma.sync want them in other orders.
struct Quarter {
  int line_half, depth_half;

  static TREADLE_DEVICE Quarter of_left() { return {ptx::lane_index() / 8 % 2, ptx::lane_index() / 16}; }
  static TREADLE_DEVICE Quarter of_right() { return {ptx::lane_index() / 16, ptx::lane_index() / 8 % 2}; }
};

}  // namespace treadle::kernels::matmul::small
