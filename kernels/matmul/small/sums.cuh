// A warp's sums over factors of one 16-bit type.
#pragma once

#include "matmul/small/shares.cuh"

namespace treadle::kernels::matmul::small {

/// Fragment j of the columns belongs to product j % kProducts.
template <class Config, class Feed>
class PlainSums {
  static constexpr int kProducts = Config::kProducts;
  static constexpr int kRows = Config::kWarpRows / kFragmentLines;
  static constexpr int kColumns = kProducts * Config::kWarpColumns / kFragmentLines;

 public:
  TREADLE_DEVICE PlainSums(const TileParams&, const RareParams&, const Tile&, const Share& share, const Feed& feed)
      : share_(share), feed_(feed) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows_[i] = feed.a.fragment_offset(share.row + i * kFragmentLines, Quarter::of_left());
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      columns_[j] = feed.b[j % kProducts].fragment_offset(share.column + column_of(j), Quarter::of_right());
  }

  /// `depth` is the step's, within the stage.
  TREADLE_DEVICE void add_step(uint32_t stage, int depth) {
    const auto right =
        make_vec<kColumns>([&](int j) { return feed_.b[j % kProducts].fragment(stage + columns_[j], depth); });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i > 0 && i * kFragmentLines >= share_.rows) break;
      const mma::Fragment left = feed_.a.fragment(stage + rows_[i], depth);
#pragma unroll
      for (int j = 0; j < kColumns; ++j)
        mma::add_step<typename Config::ElementA>(sums_[i], j * kFragmentLines, left.registers, right[j]);
    }
  }

  /// `first` is the address in shared memory for the share's first sum.
  TREADLE_DEVICE void publish(const TileParams& p, uint32_t first) const {
    const int own_row = ptx::lane_index() / kLanesPerRow,
              own_column = ptx::lane_index() % kLanesPerRow * 2 ^ swap_of(p, share_.column);
    uint32_t own = first + (own_row * p.sum_pitch + own_column) * kSumBytes;
#pragma unroll
    for (int row = 0; row < kRows * kFragmentLines; row += 8, own = pinned(own + 8 * p.sum_pitch * kSumBytes)) {
      if (row + own_row >= share_.rows) break;
#pragma unroll
      for (int half = 0; half < 2 * kColumns; ++half) {
        const int column = column_of(half / 2), product = half / 2 % kProducts;
        const auto pair =
            make_vec<2>([&](int i) { return sums_[row / kFragmentLines][4 * half + row / 8 % 2 * 2 + i]; });
        if (column == 0 || column < share_.columns)
          ptx::store_shared(own + (product * p.product_pitch + column + half % 2 * 8) * kSumBytes, pair);
      }
    }
  }

 private:
  static TREADLE_DEVICE constexpr int column_of(int j) { return j / kProducts * kFragmentLines; }

  const Share& share_;
  const Feed& feed_;
  uint32_t rows_[kRows], columns_[kColumns];  ///< Of the fragments, in a stage.
  Accumulator<kColumns * kFragmentLines> sums_[kRows] = {};
};

}  // namespace treadle::kernels::matmul::small
