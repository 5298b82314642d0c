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
      copy_elements(from, row_at, Inwards{});
    }
  }

  template <class RowAt>
  TREADLE_DEVICE void flush(const GlobalChunk<T>& to, RowAt row_at) const {
    if (to.is_aligned && (to.columns >= kChunkColumns || to.columns % kPieceColumns == 0)) {
      using Bytes = Vec<uint32_t, 4>;
      for_each_piece(to, row_at, [](uint32_t address, T* piece, int count) {
        const auto bytes = ptx::load_shared<Bytes>(address);
        if (count > 0) ptx::store_global(reinterpret_cast<Bytes*>(piece), bytes);
      });
    } else {
      copy_elements(to, row_at, Outwards{});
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
  static constexpr int kPieceColumns = 16 / sizeof(T);

  struct Place {
    uint32_t address;
    T* element;
    bool inside;
  };

  struct Inwards {
    static TREADLE_DEVICE T read(Place place) { return place.inside ? ptx::load_global(place.element) : T{}; }
    static TREADLE_DEVICE void write(Place place, T value) { ptx::store_shared(place.address, value); }
  };

  struct Outwards {
    static TREADLE_DEVICE T read(Place place) { return ptx::load_shared<T>(place.address); }
    static TREADLE_DEVICE void write(Place place, T value) {
      if (place.inside) ptx::store_global(place.element, value);
    }
  };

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

  /// Eight rows are read before any is written, so that the reads overlap.
  template <class RowAt, class Copy>
  TREADLE_DEVICE void copy_elements(const GlobalChunk<T>& global, RowAt row_at, Copy copy) const {
    constexpr int kRows = 8;
    constexpr int kRuns = kChunkColumns / kWarpThreads;
    const int lane = opaque_lane();
    T* const in_first_row = global.first + lane;
#pragma unroll 1
    for (int first = 0; first < kChunkRows; first += kRows) {
      const auto rows = make_vec<kRows>([&](int i) { return row_at(first + i); });
      const auto place = [&](int i) {
        const int column = i % kRuns * kWarpThreads;
        const int row = rows[i / kRuns];
        return Place{tile.address_of(i / kRuns, column + lane) + first * Tile::kSwizzle,
                     in_first_row + row * global.row_stride + column,
                     row != kNowhere && lane < global.columns - column};
      };
      T values[kRows * kRuns];
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) values[i] = copy.read(place(i));
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) copy.write(place(i), values[i]);
    }
  }
};

}  // namespace treadle::kernels::matmul
