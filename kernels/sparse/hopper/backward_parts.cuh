// What the backward kernels share.
#pragma once

#include "attention/hopper/store.cuh"
#include "sparse/hopper/gather.cuh"

namespace treadle::kernels::attention::listed {

using BlockScores = Accumulator<kFragmentRows>;

/// All threads of a block that takes a HeadTile begin with this.
template <class Storage>
TREADLE_DEVICE HeadTile start_head_tile(const BackwardLaunch& p, const Storage& shared) {
  if (ptx::thread_index() == 0) shared.ring.initialize();
  publish_barriers();
  ptx::launch_dependents();
  ptx::wait_for_prior_grid();
  BlockDigits digits;
  return HeadTile::of(p, p.lists, digits, kFragmentRows);
}

/// The producer of such a block. Q and dO arrive with the first keys.
template <class Config, class Storage>
TREADLE_DEVICE void load_head_tile(const BackwardLaunch& p, Storage& shared, const HeadTile& tile, int blocks) {
  if (blocks == 0) return;
  const int row = looked_up_row<kFragmentRows>();
  gather<Config>(shared.q, p.q, p.features, tile.offset_in(p.q, row));
  if constexpr (Config::kWeighting == Weighting::kSoftmax)
    gather<Config>(shared.d_o[0], p.d_o, p.value_features, tile.offset_in(p.d_o, row));
  const KeyList list = tile.list(p, p.lists);
  const KeyAndValueRows rows(p, tile.batch, tile.first_head);
  for (int block = 0; block < blocks; ++block) shared.ring.fill(p, rows, list.key_at(block * Config::kKeys + row));
  shared.ring.drain();
}

/// Of the thread's two rows.
template <class Rows>
TREADLE_DEVICE void load_row_terms(float (&terms)[2], const Tokens& tensor, const Rows& tile) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    terms[half] = load_or_zero(tensor, tile.offset_in(tensor, BlockScores::row(2 * half)));
}

TREADLE_DEVICE float probability_of(float product, float scale, float stats) {
  return ptx::exp2_approx(ptx::fma(product, scale * kLog2E, -stats * kLog2E));
}

/// From the products of a HeadTile with these keys.
TREADLE_DEVICE void to_probabilities(BlockScores& values, float scale, const float (&stats)[2],
                                     SharedArray<int, BlockScores::kColumns> keys) {
#pragma unroll
  for (int i = 0; i < values.kRegisters; ++i) values[i] = probability_of(values[i], scale, stats[values.row_half(i)]);
  KeyMask<BlockScores::kColumns>(keys).apply(values, 0);
}

/// What register i of an accumulator was rounded to.
template <class T, int kDepth>
TREADLE_DEVICE float element_of(const RegisterOperand<T, kDepth>& operand, int i) {
  return ptx::to_float(T{uint16_t(operand.steps[i / 8][i / 2 % 4] >> i % 2 * 16)});
}

template <class Store, int kColumns>
TREADLE_DEVICE void store_query_gradient(const BackwardLaunch& p, const HeadTile& tile,
                                         const Accumulator<kColumns>& sums, int first_feature,
                                         hopper::StagingTile staging) {
  Store::store(p.d_q, p.features - first_feature, sums, staging, [&](int row) {
    const int64_t offset = tile.offset_in(p.d_q, row);
    return hopper::StoredRow{offset + first_feature * p.d_q.feature_stride, offset != kAbsent};
  });
  ptx::sync_warp();
}

/// Where a thread adds its two rows of a gradient of keys or values. The lanes of neighbouring rows swap halves, so
/// that each instruction adds to whole lines of 128 bytes.
class KeySumRows {
 public:
  /// `head` is a query head, and a key may be absent. Whole warps call everything here.
  TREADLE_DEVICE KeySumRows(const KeyTokens& sums, int batch, int head, const int (&keys)[2])
      : stride_(int(sums.token_stride)),
        start_(static_cast<float*>(sums.data) + row_of(sums, batch, head / sums.group, 0) +
               kWidth * (ptx::lane_index() % (2 * kLanesPerRow))) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int other = ptx::shuffle_xor(keys[half], kLanesPerRow);
      keys_[half][0] = is_odd() ? other : keys[half];
      keys_[half][1] = is_odd() ? keys[half] : other;
    }
  }

  template <int kColumns>
  TREADLE_DEVICE void add(const Accumulator<kColumns>& sums, int first_feature) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 2 * half; i < sums.kRegisters; i += 16) {
        Vec<float, kWidth> rows[2];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          const float left = sums[i + j / 2 * 4 + j % 2], right = sums[i + 8 + j / 2 * 4 + j % 2];
          const float given = ptx::shuffle_xor(is_odd() ? left : right, kLanesPerRow);
          rows[0][j] = is_odd() ? given : left;
          rows[1][j] = is_odd() ? right : given;
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          float* place = start_ + int64_t{keys_[half][row]} * stride_ + first_feature + i / 16 * 32;
          if (keys_[half][row] != kAbsent)
            ptx::reduce_add(place, rows[row][0], rows[row][1], rows[row][2], rows[row][3]);
        }
      }
    }
    ptx::sync_warp();
  }

 private:
  static constexpr int kWidth = 4;

  static TREADLE_DEVICE bool is_odd() { return ptx::lane_index() / kLanesPerRow % 2; }

  int stride_;
  float* start_;
  int keys_[2][2];  // For each half, of the even row and the odd.
};

}  // namespace treadle::kernels::attention::listed
