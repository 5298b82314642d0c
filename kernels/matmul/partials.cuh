// An epilogue's share of a reduction: each warp reduces its own points, and a later kernel reduces those results.
#pragma once

#include "matmul/staging.cuh"

namespace treadle::kernels::matmul {

enum class Over {
  kRows,     ///< Into [batch, rows / kChunkRows, columns].
  kColumns,  ///< Into [batch, rows, column tiles].
  kBoth,     ///< Into [batch, rows / kChunkRows, column tiles].
};

/// Where a warp's band lies among the partial results.
struct PartialPlace {
  float* partials;
  int batch, result_rows, rows, columns;
  int first_row;
  int column_end, column_tile, column_tiles;

  TREADLE_DEVICE int64_t slab() const { return int64_t{batch} * ceil_div(rows, kChunkRows) + first_row / kChunkRows; }
};

/// The reduction of the epilogue's result kYield. `states` has a value for each of a thread's two rows.
template <int kYield_, class Reducer, Over kOver>
struct Partial {
  static constexpr int kYield = kYield_;

  static TREADLE_DEVICE float identity() { return Reducer::identity(); }

  /// Points outside the product hold the identity.
  static TREADLE_DEVICE void add(float (&states)[2], Vec<float, kSliceValues> values, const PartialPlace& place,
                                 int first_column) {
    if constexpr (kOver == Over::kRows) {
      add_columns(values, place, first_column);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto row = make_vec<kSliceValues / 2>([&](int i) { return values[i / 2 * 4 + 2 * half + i % 2]; });
        states[half] = Reducer::combine(states[half], Reducer::of(row));
      }
    }
  }

  /// `rows` are the result's rows of the two states.
  static TREADLE_DEVICE void finish(const float (&states)[2], const PartialPlace& place, const int (&rows)[2]) {
    const auto combine = [](float a, float b) { return Reducer::combine(a, b); };
    if constexpr (kOver == Over::kBoth) {
      const float total = reduce_lanes(combine(states[0], states[1]), combine);
      if (ptx::lane_index() == 0) {
        ptx::store_global(place.partials + place.slab() * place.column_tiles + place.column_tile, total);
      }
    } else if constexpr (kOver == Over::kColumns) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float total = reduce_lanes<kLanesPerRow>(states[half], combine);
        const int64_t row = int64_t{place.batch} * place.result_rows + rows[half];
        if (ptx::lane_index() % kLanesPerRow == 0 && rows[half] != kNowhere) {
          ptx::store_global(place.partials + row * place.column_tiles + place.column_tile, total);
        }
      }
    }
  }

 private:
  /// Eight lanes share eight columns. At each exchange a lane gives away half of those it has left.
  static TREADLE_DEVICE void add_columns(const Vec<float, kSliceValues>& values, const PartialPlace& place,
                                         int first_column) {
    auto kept =
        make_vec<8>([&](int i) { return Reducer::combine(values[i / 2 * 4 + i % 2], values[i / 2 * 4 + i % 2 + 2]); });
    const int own = ptx::lane_index() / kLanesPerRow;
#pragma unroll
    for (int count = 4; count > 0; count /= 2) {
      const bool keeps_upper = (own & count) != 0;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float lower = kept[i], upper = kept[count + i];  // A choice between references would index the array.
        const float received = ptx::shuffle_xor(keeps_upper ? lower : upper, count * kLanesPerRow);
        kept[i] = Reducer::combine(keeps_upper ? upper : lower, received);
      }
    }
    const int column = first_column + Slice::column(own / 2 * 4 + own % 2);
    if (column < place.column_end) ptx::store_global(place.partials + place.slab() * place.columns + column, kept[0]);
  }
};

}  // namespace treadle::kernels::matmul
