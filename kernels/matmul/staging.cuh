// Moves a chunk of an epilogue's operand between global memory, one warp's own shared memory, and its registers.
#pragma once

#include "matmul/addressing.cuh"
#include "primitives/fragment.cuh"

namespace treadle::kernels::matmul {

/// The epilogue is evaluated on this many columns at a time. A thread then has kSliceValues points, in the order of an
/// accumulator's registers.
inline constexpr int kSliceColumns = 32;
inline constexpr int kSliceValues = kSliceColumns / 2;
using Slice = Accumulator<kSliceColumns>;

/// The compiler cannot tell that this never changes. If it could, it would keep every address made from it in a
/// register throughout the main loop, which has none to spare.
TREADLE_DEVICE int opaque_lane() { return ptx::shuffle_xor(ptx::lane_index() ^ 1, 1); }

/// Rows of an operand whose columns are contiguous.
template <class T>
struct GlobalChunk {
  T* first;  ///< The chunk's first column, in row 0.
  int64_t row_stride;
  int columns;  ///< From `first` to the end of the row.
  bool is_aligned;
};

/// `row_at(r)` gives the operand's row for row r of the chunk, or kNowhere. Whole warps call it, and all of these.
template <class T>
struct StagedChunk {
  using Tile = SharedTile<T, kChunkRows, kChunkColumns>;
  Tile tile;

  /// Follow it with ptx::copy_async_commit.
  template <class RowAt>
  TREADLE_DEVICE void fetch(const GlobalChunk<T>& from, RowAt row_at) const {
    if (from.is_aligned) {
      for_each_piece(from, row_at, [&](uint32_t address, const T* piece, int count) {
        if (count > 0) ptx::copy_async<16>(address, piece, min(count, int{kPieceColumns}) * int(sizeof(T)));
      });
    } else {
      fetch_elements(from, row_at);
    }
  }

  /// Rows that start anywhere are still written in aligned pieces, so a chunk may leave its last few columns to the
  /// next. `left` is the chunk that did so to this one, if it `continues`; and this one does so unless it `ends` the
  /// run.
  template <class RowAt>
  TREADLE_DEVICE void flush(const GlobalChunk<T>& to, RowAt row_at, Tile left, bool continues, bool ends) const {
    if (to.is_aligned && (to.columns >= kChunkColumns || to.columns % kPieceColumns == 0)) {
      for_each_piece(to, row_at, [](uint32_t address, T* piece, int count) {
        const auto words = ptx::load_shared<Words>(address);
        if (count > 0) ptx::store_global(reinterpret_cast<Words*>(piece), words);
      });
    } else {
      flush_unaligned(to, row_at, left, continues, ends);
    }
  }

  TREADLE_DEVICE Vec<T, kSliceValues> read(int first_column) const {
    Vec<T, kSliceValues> values{};
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int step = 0; step < kSliceColumns / 16; ++step) {
        Vec<T, 8> part;
        ptx::load_matrices(part.words, matrix_row_address(first_column + 16 * step));
        insert(values, 8 * step, part);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSliceValues; i += 2) {
        insert(values, i, ptx::load_shared<Pieces<T, 2>>(pair_address(first_column, i)).values());
      }
    }
    return values;
  }

  TREADLE_DEVICE void write(int first_column, const Vec<T, kSliceValues>& values) const {
    if constexpr (sizeof(T) == 2 && __CUDA_ARCH__ >= 900) {  // Earlier GPUs have no stmatrix.
#pragma unroll
      for (int step = 0; step < kSliceColumns / 16; ++step) {
        ptx::store_matrices(matrix_row_address(first_column + 16 * step), slice<8>(values, 8 * step).words);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSliceValues; i += 2) {
        ptx::store_shared(pair_address(first_column, i), Pieces<T, 2>::of(slice<2>(values, i)));
      }
    }
  }

 private:
  using Words = Vec<uint32_t, 4>;
  static constexpr int kPieceColumns = 16 / sizeof(T);

  /// The 16 bytes that begin `bytes` into two pieces.
  static TREADLE_DEVICE Words shifted(const Words& lower, const Words& upper, int bytes) {
    const auto word = [&](int i) { return i < 4 ? lower[i] : upper[i - 4]; };
    const auto by_8 = make_vec<6>([&](int i) { return bytes & 8 ? word(i + 2) : word(i); });
    const auto by_4 = make_vec<5>([&](int i) { return bytes & 4 ? by_8[i + 1] : by_8[i]; });
    if constexpr (sizeof(T) == 4) return slice<4>(by_4, 0);
    return make_vec<4>([&](int i) { return ptx::prmt(by_4[i], by_4[i + 1], 0x3210 + bytes % 4 * 0x1111); });
  }

  TREADLE_DEVICE uint32_t matrix_row_address(int first_column) const {
    return tile.address_of(ptx::lane_index() % 16, first_column + ptx::lane_index() / 16 * 8);
  }

  TREADLE_DEVICE uint32_t pair_address(int first_column, int i) const {
    return tile.address_of(ptx::lane_index() / kLanesPerRow + 8 * Slice::row_half(i), first_column + Slice::column(i));
  }

  /// Visits 16 bytes at a time, with the number of elements from there to the end of the row.
  template <class RowAt, class Visit>
  TREADLE_DEVICE void for_each_piece(const GlobalChunk<T>& global, RowAt row_at, Visit visit) const {
    constexpr int kLanes = kChunkColumns / kPieceColumns;
    const int lane = opaque_lane();
    const int column = lane % kLanes * kPieceColumns;
#pragma unroll
    for (int first = 0; first < kChunkRows; first += kWarpThreads / kLanes) {
      const int own_row = first + lane / kLanes;
      const int row = row_at(own_row);
      visit(tile.address_of(own_row, column), global.first + row * global.row_stride + column,
            row == kNowhere ? 0 : global.columns - column);
    }
  }

  /// One row of a chunk, for one of the lanes that share it. Columns count from the chunk's first.
  struct UnalignedRow {
    int row, lane;
    T* first;
    bool exists;
    int lead;  ///< How far `first` lies into an aligned piece.
    int pieces_begin, pieces_end;
  };

  template <int kLanes, class RowAt, class Visit>
  static TREADLE_DEVICE void for_each_row(const GlobalChunk<T>& to, RowAt row_at, bool continues, Visit visit) {
    const int lane = opaque_lane();
#pragma unroll 2
    for (int own_row = lane / kLanes, i = 0; i < kChunkRows * kLanes / kWarpThreads;
         ++i, own_row += kWarpThreads / kLanes) {
      const int row = row_at(own_row);
      T* const first = to.first + row * to.row_stride;
      const int lead = uint32_t(reinterpret_cast<uint64_t>(first)) % sizeof(Words) / sizeof(T);
      const int begin = continues ? -lead : -lead & (kPieceColumns - 1);
      const int end = ((min(to.columns, kChunkColumns) + lead) & -kPieceColumns) - lead;
      visit(UnalignedRow{own_row, lane % kLanes, first, row != kNowhere, lead, begin, max(end, begin)});
    }
  }

  template <class RowAt>
  TREADLE_DEVICE void flush_unaligned(const GlobalChunk<T>& to, RowAt row_at, Tile left, bool continues,
                                      bool ends) const {
    const auto address_of = [&](int row, int column) {
      return Tile{column < 0 ? left.address : tile.address}.address_of(row, column & (kChunkColumns - 1));
    };
    for_each_row<kChunkColumns / kPieceColumns>(to, row_at, continues, [&](const UnalignedRow& own) {
      const int column = own.lane * kPieceColumns - own.lead;
      const int lower = column & -kPieceColumns;
      const Words words = shifted(ptx::load_shared<Words>(address_of(own.row, lower)),
                                  ptx::load_shared<Words>(address_of(own.row, lower + kPieceColumns)),
                                  (column - lower) * int(sizeof(T)));
      if (own.exists && column >= own.pieces_begin && column < own.pieces_end)
        ptx::store_global(reinterpret_cast<Words*>(own.first + column), words);
    });
#pragma unroll 1
    for (int is_tail = continues; is_tail <= int{ends}; ++is_tail) {
      for_each_row<kPieceColumns>(to, row_at, continues, [&](const UnalignedRow& own) {
        const int column = is_tail ? own.pieces_end + own.lane : own.lane;
        const T value = ptx::load_shared<T>(address_of(own.row, column));
        if (own.exists && column < min(to.columns, kChunkColumns) && (is_tail || column < own.pieces_begin))
          ptx::store_global(own.first + column, value);
      });
    }
  }

  /// Eight rows are read before any is written, so that the reads overlap.
  template <class RowAt>
  TREADLE_DEVICE void fetch_elements(const GlobalChunk<T>& from, RowAt row_at) const {
    constexpr int kRows = 8;
    constexpr int kRuns = kChunkColumns / kWarpThreads;
    const int lane = opaque_lane();
#pragma unroll 1
    for (int first = 0; first < kChunkRows; first += kRows) {
      const auto rows = make_vec<kRows>([&](int i) { return row_at(first + i); });
      T values[kRows * kRuns];
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) {
        const int row = rows[i / kRuns], column = i % kRuns * kWarpThreads + lane;
        const bool inside = row != kNowhere && column < from.columns;
        values[i] = inside ? ptx::load_global(from.first + row * from.row_stride + column) : T{};
      }
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) {
        const uint32_t address = tile.address_of(i / kRuns, i % kRuns * kWarpThreads + lane);
        ptx::store_shared(address + first * Tile::kSwizzle, values[i]);
      }
    }
  }
};

}  // namespace treadle::kernels::matmul
