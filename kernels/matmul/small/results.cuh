// Runs a step's body on a tile's totals: a point at a time, or a run of neighbours in a row, which one store writes.
#pragma once

#include "matmul/small/totals.cuh"

namespace treadle::kernels::matmul::small {

template <class Body>
class Results {
 public:
  TREADLE_DEVICE Results(const TileParams& p, const Operands<Body>& operands, const RareParams& rare, const Tile& tile)
      : p_(p), operands_(operands), tile_(tile) {
    if (tile.batch > 0) origin_ = matrix_origin<Body::kRank>(rare.result, tile.batch);
  }

  /// What the body reads then comes from memory together with the factors.
  TREADLE_DEVICE void prefetch() const {
    constexpr int kLogColumns = 5;
    const int log_row_threads = max(p_.log_row_threads + (p_.has_runs ? kLogRunPoints : 0) - kLogColumns, 0);
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      using Operand = OperandAt<Body, decltype(index)::kValue>;
      if constexpr (Operand::kRole == Role::kLoad) {
        const auto& operand = operands_[index.kValue];
        const int column = min((ptx::thread_index() & ((1 << log_row_threads) - 1)) << kLogColumns, tile_.columns - 1);
        const int rows = operand.strides[Body::kRank - 2] == 0 ? 1 : tile_.rows;
#pragma unroll 1
        for (int row = ptx::thread_index() >> log_row_threads; row < rows; row += kBlockThreads >> log_row_threads)
          ptx::prefetch_l2(
              byte_of<typename Operand::Element>(operand.pointer(), point_at(row, column).offset_in(operand)));
      }
    });
  }

  /// Runs are aligned in the first result, wherever its rows start. For that, tiles overlap by a run. A thread's rows
  /// are a multiple of kPoints apart, so they all start alike.
  template <int kPoints>
  TREADLE_DEVICE void write(const Totals& totals) const {
    const int step = kBlockThreads >> p_.log_row_threads;
    const int own_row = totals.first_row() + (ptx::thread_index() >> p_.log_row_threads);
    int column = (ptx::thread_index() & ((1 << p_.log_row_threads) - 1)) * kPoints, end = tile_.columns;
    if constexpr (kPoints > 1) {
      const int shift = distance_to_boundary(point_at(own_row, 0)) & p_.shift_mask;
      column += shift > 0 && tile_.column == 0 ? shift - kPoints : shift;
      if (!tile_.ends_rows) end = shift + p_.column_step;
    }
    if (column >= end) return;
#pragma unroll 1
    for (int row = own_row; row < totals.row_end(); row += step) {
      Io<kPoints> io{{operands_, {point_at(row, column), column, end}}, totals, row};
      Body::run(io);
    }
  }

 private:
  /// The host sees to it that no two points write one element.
  struct RunPoint {
    Point<Body::kRank> first;
    int later;
    bool inside;

    TREADLE_DEVICE int64_t offset_in(const OperandArgument<Body::kRank>& operand) const {
      return first.offset_in(operand) + later * operand.strides[Body::kRank - 1];
    }
    TREADLE_DEVICE bool writes(const OperandArgument<Body::kRank>&) const { return inside; }
  };

  /// It may begin before the tile's first column.
  template <int kPoints>
  struct Run {
    static constexpr int kCount = kPoints;
    Point<Body::kRank> first;
    int column, end;

    TREADLE_DEVICE RunPoint operator[](int i) const {
      return {first, i, kPoints == 1 || uint32_t(column + i) < uint32_t(end)};
    }
  };

  template <int kPoints>
  struct Io : GeneralIo<Body, Run<kPoints>> {
    using Base = GeneralIo<Body, Run<kPoints>>;
    const Totals& totals;
    int row;

    template <int kProduct>
    TREADLE_DEVICE auto anchor() const {
      return totals.at<kPoints>(kProduct, row, this->points.column);
    }

    template <int kIndex>
    TREADLE_DEVICE auto read() const {
      if constexpr (kPoints > 1 && kMayBeVector<kIndex>) {
        if (const void* vector = vector_of<kIndex>()) return load_vector<ElementAt<Body, kIndex>, kPoints>(vector, 0);
      }
      return Base::template read<kIndex>();
    }

    template <int kIndex, class Values>
    TREADLE_DEVICE void store(const Values& values) const {
      if constexpr (kPoints > 1 && kMayBeVector<kIndex>) {
        if (void* vector = vector_of<kIndex>())
          return store_vector(vector, 0, make_vec<kPoints>([&](int i) { return values[i]; }));
      }
      Base::template store<kIndex>(values);
    }

    /// Null unless the run is whole, contiguous and aligned.
    template <int kIndex>
    TREADLE_DEVICE void* vector_of() const {
      using Element = ElementAt<Body, kIndex>;
      const auto& operand = this->operands[kIndex];
      const Run<kPoints>& run = this->points;
      uint8_t* address = byte_of<Element>(operand.pointer(), run.first.offset_in(operand));
      const bool is_aligned = reinterpret_cast<uint64_t>(address) % Pieces<Element, kPoints>::kBytes == 0;
      const bool is_whole = run.column >= 0 && run.column + kPoints <= run.end;
      return is_aligned && is_whole && operand.strides[Body::kRank - 1] == 1 ? address : nullptr;
    }
  };

  template <int kIndex>
  static constexpr bool kMayBeVector =
      kBits<ElementAt<Body, kIndex>> >= 8 && kBits<ElementAt<Body, kIndex>> <= 32 &&
      (OperandAt<Body, kIndex>::kRole == Role::kLoad || OperandAt<Body, kIndex>::kRole == Role::kStore);

  TREADLE_DEVICE Point<Body::kRank> point_at(int row, int column) const {
    return point_in(origin_, tile_.row + row, tile_.column + column, tile_.column + tile_.columns);
  }

  /// How many elements of the first result lie between `point` and the next multiple of a large power of two.
  template <int kIndex = 0>
  TREADLE_DEVICE int distance_to_boundary(const Point<Body::kRank>& point) const {
    if constexpr (kIndex == Body::OperandSpecs::kSize) {
      return 0;
    } else if constexpr (OperandAt<Body, kIndex>::kRole != Role::kStore) {
      return distance_to_boundary<kIndex + 1>(point);
    } else {
      const auto& operand = operands_[kIndex];
      return -(uint32_t(operand.base) / uint32_t{sizeof(ElementAt<Body, kIndex>)} + uint32_t(point.offset_in(operand)));
    }
  }

  const TileParams& p_;
  const Operands<Body>& operands_;
  const Tile& tile_;
  Point<Body::kRank> origin_{};
};

}  // namespace treadle::kernels::matmul::small
