// The part of a state that a thread of the generic kernel keeps in registers.
#pragma once

#include "linear_attention/sequences.cuh"

namespace treadle::kernels::linear {

/// Every kLanes-th vector of kRows rows.
template <class Real, int kWidth>
class StateRows {
 public:
  static constexpr int kRows = GenericShape::kRowsPerThread, kVector = GenericShape::kVector;
  static constexpr int kLanes = GenericShape{kWidth}.lanes_per_row();
  static constexpr int kElements = kWidth / kLanes;
  using Columns = Vec<Real, kElements>;
  using Rows = Vec<Real, kRows>;

  /// Within the block's rows.
  static TREADLE_DEVICE int row(int r) { return ptx::thread_index() / kLanes * kRows + r; }
  static TREADLE_DEVICE int column(int i) {
    return (i / kVector * kLanes + ptx::thread_index() % kLanes) * kVector + i % kVector;
  }

  template <class Tile>
  static TREADLE_DEVICE Columns columns_of(const Tile& tile, int token) {
    Columns values;
#pragma unroll
    for (int i = 0; i < kElements; i += kVector) insert(values, i, tile.vector_at(token, column(i)));
    return values;
  }

  template <class Tile>
  static TREADLE_DEVICE Rows rows_of(const Tile& tile, int token) {
    return make_vec<kRows>([&](int r) { return tile.at(token, row(r)); });
  }

  /// Calls `visit(element, r, i)`.
  template <class Visit>
  TREADLE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kElements; ++i) visit(values_[r][i], r, i);
    }
  }

  TREADLE_DEVICE void add(const Rows& left, const Columns& right) {
    for_each([&](Real& element, int r, int i) { element += left[r] * right[i]; });
  }

  TREADLE_DEVICE Rows times(const Columns& right) {
    Real sums[kRows][2] = {};  // Two chains of additions for each row, since every token waits for them.
    for_each([&](Real element, int r, int i) { sums[r][i % 2] += element * right[i]; });
    return make_vec<kRows>(
        [&](int r) { return reduce_lanes<kLanes>(sums[r][0] + sums[r][1], [](Real a, Real b) { return a + b; }); });
  }

  template <class T, int kRun>
  TREADLE_DEVICE void load(const States& states, const StatePlace& place) {
    // Converting each run as it is loaded would wait for it before asking for the next.
    Vec<T, kRun> runs[kRows][kElements / kRun] = {};
    for_each_run<T, kRun>(states, place, [&](int r, int i, void* start, int64_t offset) {
      runs[r][i / kRun] = load_vector<T, kRun, Reuse::kReadOnce>(start, offset);
    });
    for_each([&](Real& element, int r, int i) { element = convert<Real>(runs[r][i / kRun][i % kRun]); });
  }

  template <class T, int kRun>
  TREADLE_DEVICE void store(const States& states, const StatePlace& place) const {
    for_each_run<T, kRun>(states, place, [&](int r, int i, void* start, int64_t offset) {
      store_vector(start, offset, cast<T>(slice<kRun>(values_[r], i)));
    });
  }

 private:
  /// Calls `move(r, i, pointer, offset)` for each run of kRun elements that exists.
  template <class T, int kRun, class Move>
  static TREADLE_DEVICE void for_each_run(const States& states, const StatePlace& place, Move move) {
    const int64_t stride = kRun == 1 ? states.column_stride : 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int own = place.first_row + row(r);
      void* start = byte_of<T>(states.data, states.offset_of(place.index, place.head, own, column(0)));
      const int columns = own < place.rows ? place.columns : 0;
#pragma unroll
      for (int i = 0; i < kElements; i += kRun) {
        if (column(i) < columns) move(r, i, start, (i / kVector * kLanes * kVector + i % kVector) * stride);
      }
    }
  }

  Columns values_[kRows] = {};
};

}  // namespace treadle::kernels::linear
