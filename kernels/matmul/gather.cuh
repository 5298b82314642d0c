// Fills a tile from rows of memory that an index picks, which Hopper's TMA cannot do. A whole warpgroup copies, eight
// threads to a row.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

/// For one tile of a product. The factor's selected axis is its outer one, so a K-major tile keeps its rows from one
/// block of depth to the next, and an MN-major one its columns.
template <class FactorTile>
class RowGather {
 public:
  using Tile = typename FactorTile::Shared;

  TREADLE_DEVICE RowGather(const GatherParams& params, const Work& work, int line, int line_end)
      : p_(params), work_(work), line_(line) {
    if constexpr (FactorTile::kIsKMajor)
      find_rows(0, line, line_end);
    else
      find_rows(work.origin, work.first_depth, work.depth_end);
  }

  /// Blocks of depth must come in order. The barrier gets an arrival from each thread.
  TREADLE_DEVICE void copy(Tile tile, int depth, uint32_t barrier) {
    const int piece_column = thread_in_warpgroup() % kRowThreads * kPieceColumns;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int own_column = panel * Tile::kPanelColumns + piece_column;
      const int column = (FactorTile::kIsKMajor ? depth : line_) + own_column;
      const int bytes = max(min(p_.columns - column, int{kPieceColumns}), 0) * int(sizeof(Element));
      const Element* in_first_row = static_cast<const Element*>(p_.data) + (bytes > 0 ? column : 0);
      const uint32_t address = tile.address_of(own_row(0), own_column);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        ptx::copy_async<16>(address + i * kRowStep * Tile::kSwizzle,
                            in_first_row + int64_t{max(rows_[i], 0)} * p_.row_stride, rows_[i] == kNowhere ? 0 : bytes);
      }
    }
    ptx::copy_async_arrive(barrier);
    if constexpr (!FactorTile::kIsKMajor) find_rows(work_.origin, depth + FactorTile::kDepth, work_.depth_end);
  }

 private:
  using Element = typename Tile::Element;
  static constexpr int kPieceColumns = 16 / sizeof(Element);
  static constexpr int kRowThreads = Tile::kPanelColumns / kPieceColumns;
  static constexpr int kRowStep = kWarpgroupThreads / kRowThreads;
  static constexpr int kRows = Tile::kRows / kRowStep;

  static TREADLE_DEVICE int own_row(int i) { return thread_in_warpgroup() / kRowThreads + i * kRowStep; }

  TREADLE_DEVICE void find_rows(int origin, int first, int end) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int position = first + own_row(i);
      rows_[i] = looked_up(p_.rows, origin + position, position >= 0 && position < end);
    }
  }

  const GatherParams& p_;
  const Work& work_;
  int line_;
  int rows_[kRows];
};

}  // namespace treadle::kernels::matmul
