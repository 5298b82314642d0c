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

/// Where a thread adds its two rows of a gradient of keys or values.
class KeySumRows {
 public:
  /// `head` is a query head, and a key may be absent.
  TREADLE_DEVICE KeySumRows(const KeyTokens& sums, int batch, int head, const int (&keys)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* first = static_cast<float*>(sums.data) + 2 * hopper::lane_column();
      rows_[half] = keys[half] == kAbsent ? nullptr : first + row_of(sums, batch, head / sums.group, keys[half]);
    }
  }

  template <int kColumns>
  TREADLE_DEVICE void add(const Accumulator<kColumns>& sums, int first_feature) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!rows_[half]) continue;
#pragma unroll
      for (int i = 2 * half; i < sums.kRegisters; i += 8)
        ptx::reduce_add(rows_[half] + first_feature + i / 8 * 16, sums[i], sums[i + 1], sums[i + 4], sums[i + 5]);
    }
    ptx::sync_warp();
  }

 private:
  float* rows_[2];
};

}  // namespace treadle::kernels::attention::listed
