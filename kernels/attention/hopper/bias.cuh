// A score function's kEarly operand, such as a bias. It is copied to shared memory while the product runs.
#pragma once

#include "attention/hopper/scores.cuh"
#include "attention/hopper/store.cuh"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::hopper {

/// One warpgroup's part of one block. Each warp copies and reads its own rows.
template <int kKeys>
struct BiasBlock {
  using Tile = SharedTile<Float16, kFragmentRows, kKeys>;
  static constexpr int kBytes = Tile::kBytes;
  static constexpr int kAlignment = Tile::kAlignment;

  uint32_t address;

  /// `row_of` maps a row of the accumulator to a Row.
  template <class Function, class RowOf>
  TREADLE_DEVICE void fetch(const Operands<Function>& operands, Visibility visible, int first_key, RowOf row_of) const {
    for_each_index<Function::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kHasAccess<Function, kIndex, ScoreAccess::kEarly>) {
        constexpr int kWidth = 8;
        constexpr int kLanes = 4;  // To a row.
        const auto& operand = operands[kIndex];
        const int column = ptx::lane_index() % kLanes * kWidth;
        ptx::sync_warp();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int place = Accumulator<kKeys>::row(2 * half);
          const Row row = row_of(place);
          const int keys = row.query < visible.queries ? visible.keys - first_key - column : 0;
          const Point<4> start{{row.batch, row.head, row.query, first_key + column}};
          const auto* source = static_cast<const Float16*>(operand.pointer()) + start.offset_in(operand);
#pragma unroll
          for (int key = 0; key < kKeys; key += kLanes * kWidth) {
            if (key + column < kKeys)
              ptx::copy_async<16>(Tile{address}.address_of(place, key + column), source + key, key < keys ? 16 : 0);
          }
        }
        ptx::copy_async_commit();
      }
    });
  }

  TREADLE_DEVICE void wait() const {
    ptx::copy_async_wait<0>();
    ptx::sync_warp();
  }

  TREADLE_DEVICE EarlyValues<Patch::kCount> patch(int index) const {
    EarlyValues<Patch::kCount> values;
    ptx::load_matrices(values.words, kernels::detail::step_address(Tile{address}, index));
    return values;
  }
};

}  // namespace treadle::kernels::attention::hopper
