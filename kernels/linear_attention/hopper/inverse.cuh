// The inverse of I + L, for a strictly lower triangular L of 64 x 64, by a warpgroup. Each warp inverts a diagonal
// block of 16 x 16 by substitution in fp32, and then finds the rest of its 16 rows with tf32 products.
#pragma once

#include "linear_attention/hopper/chunks.cuh"
#include "ptx/mma.cuh"

namespace treadle::kernels::linear::hopper {

class Triangle {
 public:
  static constexpr int kBytes = 4 * kChunkTokens * Shape::kTriangleStride;
  static constexpr int kAlignment = 16;

  TREADLE_DEVICE explicit Triangle(uint32_t address) : address_(address) {}

  /// Each warp stores its own rows, and inverts their diagonal block in place. A barrier must follow.
  TREADLE_DEVICE void start(const Square& lower) const {
#pragma unroll
    for (int i = 0; i < lower.kRegisters; i += 2)
      ptx::store_shared(at(lower.row(i), lower.column(i)), Pair{{lower[i], lower[i + 1]}});
    ptx::sync_warp();

    const int corner = kSide * warp_in_warpgroup(), column = ptx::lane_index() % kSide;
    float x[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      x[row] = row == column;
#pragma unroll
      for (int first = 0; first < row; first += 4) {
        const auto entries = ptx::load_shared<Vec<float, 4>>(at(corner + row, corner + first));
#pragma unroll
        for (int j = first; j < min(first + 4, row); ++j) x[row] -= entries[j - first] * x[j];
      }
    }
    ptx::sync_warp();
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      if (ptx::lane_index() < kSide) ptx::store_shared(at(corner + row, corner + column), x[row]);
    }
  }

  /// From X (I + L) = I, a row of blocks goes from right to left: X[j] = -(sum of X[m] L[m, j] over m > j) X[j, j].
  TREADLE_DEVICE Square finish() const {
    const int own = warp_index() % kWarpgroupWarps;
    Block blocks[kWarpgroupWarps] = {};
#pragma unroll
    for (int j = kWarpgroupWarps - 1; j >= 0; --j) {
      if (j == own) {
        blocks[j] = make_fragment_of_pairs<kSide>(
            [&](int i) { return ptx::load_shared<Pair>(at(Block::row(i), kSide * j + Block::column(i))); });
      } else if (j < own) {
        Block sum{};
#pragma unroll
        for (int m = j + 1; m < kWarpgroupWarps; ++m) {
          if (m <= own) add_product(sum, blocks[m], m, j);
        }
        add_product(blocks[j], make_fragment<kSide>([&](int i) { return -sum[i]; }), j, j);
      }
    }
    return make_fragment([&](int i) { return blocks[i / Block::kRegisters][i % Block::kRegisters]; });
  }

 private:
  static constexpr int kSide = 16;
  using Block = Accumulator<kSide>;

  TREADLE_DEVICE uint32_t at(int row, int column) const {
    return address_ + 4 * (row * Shape::kTriangleStride + column);
  }

  /// sum += left * the stored block. A lane's two columns of an accumulator serve as its two places along K, which only
  /// changes the order of the sum.
  TREADLE_DEVICE void add_product(Block& sum, const Block& left, int block_row, int block_column) const {
    // Tensor cores truncate. This rounding may lose a NaN, but one that is here reaches the results by other ways too.
    const auto rounded = [](float x) { return bit_cast<uint32_t>(x) + 0x1000; };
#pragma unroll
    for (int i = 0; i < Block::kRegisters; i += 4) {
      const int row = kSide * block_row + Block::column(i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = kSide * block_column + 8 * half + ptx::lane_index() / kLanesPerRow;
        ptx::mma<float>(
            reinterpret_cast<float (&)[4]>(sum[4 * half]),
            {rounded(left[i]), rounded(left[i + 2]), rounded(left[i + 1]), rounded(left[i + 3])},
            {rounded(ptx::load_shared<float>(at(row, column))), rounded(ptx::load_shared<float>(at(row + 1, column)))});
      }
    }
  }

  uint32_t address_;
};

}  // namespace treadle::kernels::linear::hopper
