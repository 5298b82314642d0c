// Fills the tiles of a factor from rows that an index picks, which Hopper's TMA cannot do. A load of an index would
// wait behind all the copies that are in flight, so a warp that runs ahead brings the indices to shared memory.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

/// The rows of `Tile` are lines, which stay the same for all the blocks of a work item, or else depths.
template <class Tile, bool kPicksLines>
class Gather {
  static constexpr int kSlots = kIndexRingRows / Tile::kRows;
  using Indices = Staged<SharedArray<int, Tile::kRows>, kSlots>;

 public:
  static constexpr int kWarps = kWarpgroupWarps - 1;

  struct Storage {
    using Slots = Pipeline<kSlots, kWarps>;
    static constexpr int kBytes = kGatherBytes;
    static constexpr int kAlignment = Indices::kAlignment;
    static_assert(Indices::kBytes + Slots::kBytes <= kBytes);
    uint32_t address;

    TREADLE_DEVICE Slots slots() const { return Slots(address + Indices::kBytes); }
    TREADLE_DEVICE void initialize() const { slots().initialize(kWarpThreads); }
  };

  TREADLE_DEVICE Gather(const GatherParams& params, Storage storage)
      : p_(params), indices_{storage.address}, slots_(storage.slots()) {}

  /// The warp that runs ahead calls it for each work item, and `drain` last.
  TREADLE_DEVICE void fetch_indices(const Work& work) {
#pragma unroll 1
    for (int block = 0; block < (kPicksLines ? 1 : work.blocks); ++block) {
      const Run run = run_of(work, block);
      const Stage slot = slots_.acquire();
#pragma unroll
      for (int first = 0; first < Tile::kRows; first += kWarpThreads) {
        const int row = first + ptx::lane_index();
        const int position = min(max(run.first + row, run.begin), run.end - 1);
        ptx::copy_async<sizeof(int)>(indices_[slot].address_of(row), p_.rows.indices + position * p_.rows.stride);
      }
      ptx::copy_async_arrive(slot.full);
    }
  }

  TREADLE_DEVICE void drain() { slots_.drain(); }

  /// The copying warps call it ahead of `copy`: for each block, or once if the rows are lines.
  TREADLE_DEVICE void look_up(const Work& work, int block, int warp) {
    const Run run = run_of(work, block);
    const Stage slot = slots_.wait();
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int row = min(own_row(i, warp), Tile::kRows - 1);
      const int index = indices_[slot].load(row);
      const bool inside = kPicksLines ? row < run.end - run.first : row >= run.begin - run.first;
      rows_[i] = inside ? index : kNowhere;
    }
    slots_.release(slot);
  }

  /// `column` is the tile's first in each row. The barrier gets an arrival from each thread. Each copy takes three
  /// instructions: with a dozen, these warps set the pace of the whole kernel.
  TREADLE_DEVICE void copy(Tile tile, int column, int warp, uint32_t barrier) const {
    const int own_column = ptx::lane_index() % kRowThreads * kPieceColumns;
    const int columns = p_.columns - column - own_column;
    const uint64_t in_first_row =
        reinterpret_cast<uint64_t>(static_cast<const Element*>(p_.data) + column + own_column);
    const uint32_t to[] = {tile.address_of(own_row(0, warp), own_column),
                           tile.address_of(own_row(1, warp), own_column)};
    const auto limits = make_vec<Tile::kPanels>(
        [&](int panel) { return uint32_t(panel * Tile::kPanelColumns < columns ? p_.rows.limit : 0); });
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if ((i + 1) * kTurnRows > Tile::kRows && i * kTurnRows + warp * kWarpRows >= Tile::kRows) break;
      const uint64_t from = in_first_row + uint64_t{rows_[i]} * p_.row_bytes;
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const uint32_t address = to[i % 2] + i / 2 * 2 * kTurnRows * Tile::kSwizzle + panel * Tile::kPanelBytes;
        ptx::copy_async_or_zeros(address, reinterpret_cast<const void*>(from + panel * kDepthBytes),
                                 rows_[i] < limits[panel]);
      }
    }
    ptx::copy_async_arrive(barrier);
  }

 private:
  using Element = typename Tile::Element;
  static constexpr int kPieceBytes = 16;
  static constexpr int kPieceColumns = kPieceBytes / sizeof(Element);
  static constexpr int kRowThreads = kDepthBytes / kPieceBytes;
  static constexpr int kWarpRows = kWarpThreads / kRowThreads;
  static constexpr int kTurnRows = kWarps * kWarpRows;  ///< Two turns are whole periods of the swizzle.
  static constexpr int kTurns = (Tile::kRows + kTurnRows - 1) / kTurnRows;

  /// Positions in the index: that of a tile's first row, and the bounds of those that count.
  struct Run {
    int first, begin, end;
  };

  static TREADLE_DEVICE Run run_of(const Work& work, int block) {
    if (kPicksLines) return {work.row, 0, work.row_end};
    return {work.origin + work.first_depth + block * Tile::kRows, work.origin, work.origin + work.depth_end};
  }

  static TREADLE_DEVICE int own_row(int i, int warp) {
    return i * kTurnRows + warp * kWarpRows + ptx::lane_index() / kRowThreads;
  }

  const GatherParams& p_;
  Indices indices_;
  typename Storage::Slots slots_;
  uint32_t rows_[kTurns];
};

}  // namespace treadle::kernels::matmul
