// Attention over lists, and the scores of listed keys, in fp32 for any GPU, type, head size and layout.
#pragma once

#include "attention/generic/forward.cuh"
#include "sparse/generic/rows.cuh"

namespace treadle::kernels::attention::listed {

/// A block computes kSlice features of a HeadTile.
template <class Config>
struct GenericForward {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ListForward, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ListForward& p = params.fixed;
    BlockDigits digits;
    const int first_feature = digits.take(ceil_div(p.value_features, kSlice)) * kSlice;
    const HeadTile tile = HeadTile::of(p, p.lists, digits, kTile);
    if (!tile.exists(p)) return;
    const float scale = evaluate_scalars(params.scalars).score_scale;
    const KeyList list = tile.list(p, p.lists);
    const auto q = gather_queries<typename Config::Q>(kQueryTable, p.q, p.features, tile);

    const Products products;
    Square sums[kSliceTiles] = {};
    RowSoftmax softmax[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) softmax[row] = {-float_infinity(), 0};
    for (int slot = 0; slot < list.slots(); slot += kTile) {
      const auto k = gather_keys<typename Config::K>(kKeyTable, p.k, p.features, tile, list, slot);
      const auto v = gather_keys<typename Config::V>(kValueTable, p.v, p.value_features, tile, list, slot);
      const Square dots = products.dots(q, k);
      Square scores = make_vec<Square::kCount>(
          [&](int i) { return k.has(column_of_element(i)) ? dots[i] * scale : -float_infinity(); });
#pragma unroll
      for (int row = 0; row < kSide; ++row) exponentiate(row, scores, softmax[row], sums);
      products.add_weighted(sums, scores, false, v, first_feature);
    }

    float factors[kSide] = {};
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      if (row_of_element(row * kSide) >= tile.heads) continue;
      const int head = tile.first_head + row_of_element(row * kSide);
      factors[row] = complete(p, head, softmax[row]);
      if (first_feature == 0 && column_of_element(0) == 0)
        store_statistics(p, {tile.batch, head, tile.query}, softmax[row]);
    }
    store_heads<typename Config::O>(p.o, p.value_features, tile, first_feature, sums,
                                    [&](int row) { return factors[row]; });
  }
};

/// A block computes kTile slots of one list. Here they are the rows, so that a sum over heads stays within a warp.
template <class Config>
struct GenericScores {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ListScores, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ListScores& p = params.fixed;
    BlockDigits digits;
    const int first_slot = digits.take(ceil_div(p.lists.entries, kTile)) * kTile;
    const HeadTile group = HeadTile::of(p, p.lists, digits, p.k.group);
    if (!group.exists(p)) return;
    const float scale = evaluate_scalars(params.scalars).score_scale;
    const KeyList list = group.list(p, p.lists);
    const auto k = gather_keys<typename Config::K>(kKeyTable, p.k, p.features, group, list, first_slot);

    const Products products;
    float totals[kSide] = {};
    for (int head = 0; head < group.heads && first_slot < list.slots(); head += kTile) {
      const HeadTile tile{group.batch, group.query, group.first_head + head, group.heads - head};
      const Square dots = products.dots(k, gather_queries<typename Config::Q>(kQueryTable, p.q, p.features, tile));
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) {
        const int64_t at = tile.offset_in(p.row_terms, column_of_element(i));
        if (at != kAbsent)
          totals[i / kSide] += weighted_product<Config::kWeighting>(dots[i] * scale, load_or_zero(p.row_terms, at));
      }
    }

    const int64_t start = row_of(p.scores, group.batch, group.first_head / p.k.group, group.query);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const int row = row_of_element(i * kSide);
      const float total = sum_across(totals[i]);
      if (column_of_element(0) == 0 && first_slot + row < p.lists.entries)
        store_feature<float>(p.scores, start, first_slot + row,
                             k.has(row) ? total : masked_score<Config::kWeighting>());
    }
  }
};

}  // namespace treadle::kernels::attention::listed
