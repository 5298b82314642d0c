// A score function's kEarly operand, such as a bias, for the backward kernel. Its keys are consecutive in memory, but
// are the rows of the scores there, so each warp turns its part round in shared memory.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/hopper/store.cuh"

namespace treadle::kernels::attention::hopper {

template <class Function, int kQueries>
class TransposedBias {
  static constexpr int kWidth = 8;
  static constexpr int kPatches = kQueries / kPatchColumns;
  using Vector = Vec<Float16, kWidth>;
  using Vectors = SharedArray<Vector, kQueries * kWarpRows / kWidth>;

 public:
  /// Starts the reads, of a vector for each lane and patch.
  TREADLE_DEVICE TransposedBias(const Operands<Function>& operands, const PatchPoints<RowsAre::kKeys>& points) {
    for_each_early([&](auto index) {
      const auto& operand = operands[decltype(index)::kValue];
      const int lane = ptx::lane_index();
      const int key = points.rows[0] - lane / kLanesPerRow + lane / kPatchColumns * kWidth;
      const int query = points.first_column + lane % kPatchColumns;
      const auto* start = static_cast<const Float16*>(operand.pointer()) +
                          Point<4>{{points.batch, points.heads[0], query, key}}.offset_in(operand);
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        if (key >= points.row_count || query + patch * kPatchColumns >= points.column_count) continue;
        const Float16* row = start + patch * kPatchColumns * operand.strides[2];
        vectors_[patch] = load_vector<Float16, kWidth>(row, 0);
        if (points.first_column > 0) ptx::prefetch_l2(row - kQueries * operand.strides[2]);  // Walks go downwards.
      }
    });
  }

  /// `address` is of kWarpRows x kQueries elements that the warp has to itself.
  TREADLE_DEVICE void share(uint32_t address) {
    shared_ = {address};
    for_each_early([&](auto) {
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch)
        shared_.store(patch * kWarpThreads + ptx::lane_index(), vectors_[patch]);
      ptx::sync_warp();
    });
  }

  TREADLE_DEVICE EarlyValues<Patch::kCount> operator()(int patch) const {
    EarlyValues<Patch::kCount> values{};
    for_each_early([&](auto) {
      const int lane = ptx::lane_index();
      const int place = lane / 8 % 2 * kPatchColumns + lane / 16 * 8 + lane % 8;
      ptx::load_matrices_transposed(values.words, shared_.address_of(patch * kWarpThreads + place));
    });
    return values;
  }

 private:
  template <class Visit>
  static TREADLE_DEVICE void for_each_early(Visit visit) {
    for_each_index<Function::OperandSpecs::kSize>([&](auto index) {
      if constexpr (kHasAccess<Function, decltype(index)::kValue, ScoreAccess::kEarly>) visit(index);
    });
  }

  Vector vectors_[kPatches] = {};
  Vectors shared_{};
};

}  // namespace treadle::kernels::attention::hopper
