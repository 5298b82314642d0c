// Attention in fp32 for any GPU, type, head size and layout, with no workspace.
#pragma once

#include "attention/generic/tile.cuh"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::generic {

/// One row's step of the online softmax. Its scores become exponentials.
TREADLE_DEVICE void exponentiate(int row, Square& scores, RowSoftmax& softmax, Square (&sums)[kSliceTiles]) {
  float largest = softmax.max;
#pragma unroll
  for (int i = row * kSide; i < (row + 1) * kSide; ++i) largest = ptx::max(largest, scores[i]);
  largest = reduce_across(largest, [](float a, float b) { return ptx::max(a, b); });
  const float decay = softmax.decay_to(largest);
  const float reference = largest == -float_infinity() ? 0.0F : largest;
  float total = 0;
#pragma unroll
  for (int i = row * kSide; i < (row + 1) * kSide; ++i) {
    scores[i] = ptx::exp(scores[i] - reference);
    total += scores[i];
#pragma unroll
    for (int tile = 0; tile < kSliceTiles; ++tile) sums[tile][i] *= decay;
  }
  softmax = {largest, softmax.sum * decay + sum_across(total)};
}

template <class Config>
struct Forward {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ForwardProblem, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardProblem& p = params.fixed;
    const Scalars scalars = evaluate_scalars(params.scalars);
    const Part part(p.heads, p.queries.capacity, p.value_features);
    const int batch = part.batch;
    const int head = part.head;
    const Visibility visible = visibility_of(p, batch);
    const TokenBlock<typename Config::Q, Tokens> q{p.q, batch, head, part.first_token, visible.queries, p.features};
    const Range keys = q.first < q.length ? visible.keys_of({q.first, q.first + kTile}) : Range{};

    const Products products;
    Square sums[kSliceTiles] = {};
    RowSoftmax softmax[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) softmax[row] = {-float_infinity(), 0};
    for (int key = keys.begin / kTile * kTile; key < keys.end; key += kTile) {
      if (p.block_mask.data && !keeps_block(p, batch, head, q.first, key)) continue;
      const ScorePoints points{batch, head, q.first, key, visible};
      if (points.kind(p) == BlockKind::kEmpty) continue;
      const TokenBlock<typename Config::K, KeyTokens> k{p.k, batch, head, key, visible.keys, p.features};
      const TokenBlock<typename Config::V, KeyTokens> v{p.v, batch, head, key, visible.keys, p.value_features};
      Square scores =
          scores_of<Config>(params, points, apply<function::Mul>(products.dots(q, k), splat(scalars.score_scale)));
      if constexpr (Config::kHasSoftmax) {
#pragma unroll
        for (int row = 0; row < kSide; ++row) exponentiate(row, scores, softmax[row], sums);
      } else {
        scores = make_vec<Square::kCount>([&](int i) { return silu(scores[i]).value; });
      }
      scores = apply<function::Mul>(scores, weights_of<Config>(params, scalars, points));
      products.add_weighted(sums, scores, false, v, part.first_feature);
    }

    Extremes extremes;
    float factors[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const int query = q.first + row_of_element(row * kSide);
      const RowSoftmax keys_only = softmax[row];
      factors[row] = query < q.length ? complete<Config::kHasSoftmax>(p, head, softmax[row]) : 0.0F;
      extremes.add_row(keys_only, factors[row]);
      if (part.first_feature == 0 && column_of_element(0) == 0 && query < p.queries.capacity)
        store_statistics(p, {batch, head, query}, softmax[row], query < q.length);
    }
    part.store<typename Config::O>(p.o, q.length, stored_rows(p.o, p.queries, q.length), sums, [&](int row, float sum) {
      extremes.add_output(sum * factors[row]);
      return sum * factors[row] * scalars.output_scale;
    });
    extremes.publish(p);
  }
};

}  // namespace treadle::kernels::attention::generic
