// Fills the tiles of `a` from rows that an index picks, which Hopper's TMA cannot do. A whole warpgroup copies, eight
// threads to a row.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

/// For one tile of a product.
template <class Tile>
class RowGather {
 public:
  TREADLE_DEVICE RowGather(const GatherParams& params, const Work& work) : p_(params) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows_[i] = looked_up(p_.rows, work.row + own_row(i), work.row + own_row(i) < work.row_end);
  }

  /// The barrier gets an arrival from each thread.
  TREADLE_DEVICE void copy(Tile tile, int depth, uint32_t barrier) const {
    const int own_column = thread_in_warpgroup() % kRowThreads * kPieceColumns;
    const int bytes = max(min(p_.depth - depth - own_column, int{kPieceColumns}), 0) * int(sizeof(Element));
    const Element* in_first_row = static_cast<const Element*>(p_.data) + (bytes > 0 ? depth + own_column : 0);
    const uint32_t address = tile.address_of(own_row(0), own_column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ptx::copy_async<16>(address + i * kRowStep * Tile::kSwizzle,
                          in_first_row + int64_t{max(rows_[i], 0)} * p_.row_stride, rows_[i] == kNowhere ? 0 : bytes);
    }
    ptx::copy_async_arrive(barrier);
  }

 private:
  using Element = typename Tile::Element;
  static constexpr int kPieceColumns = 16 / sizeof(Element);
  static constexpr int kRowThreads = Tile::kColumns / kPieceColumns;
  static constexpr int kRowStep = kWarpgroupThreads / kRowThreads;
  static constexpr int kRows = Tile::kRows / kRowStep;

  static TREADLE_DEVICE int own_row(int i) { return thread_in_warpgroup() / kRowThreads + i * kRowStep; }

  const GatherParams& p_;
  int rows_[kRows];
};

}  // namespace treadle::kernels::matmul
