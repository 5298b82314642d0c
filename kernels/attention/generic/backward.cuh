// One of attention's three gradients, in fp32, for any GPU, type, head size and layout. A block sums its own part of
// the result in a fixed order, so there is no workspace and the result is repeatable.
#pragma once

#include "attention/generic/tile.cuh"

namespace treadle::kernels::attention::generic {

template <class Config>
struct Backward {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr Gradient kGradient = Config::kGradient;
  using Params = WithFunctions<BackwardProblem, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    if constexpr (kGradient == Gradient::kQuery)
      run_for_queries(params);
    else
      run_for_keys(params);
  }

 private:
  /// A tile of queries, and what the thread needs to know of its rows.
  struct Queries {
    TokenBlock<typename Config::Q, Tokens> q;
    TokenBlock<typename Config::DO, Tokens> d_o;
    float stats[kSide] = {};   ///< +inf where there is no key, so that every probability is 0.
    float deltas[kSide] = {};  ///< dO . O, less the gradient of Stats.

    TREADLE_DEVICE Queries(const BackwardProblem& p, int batch, int head, int first, int length)
        : q{p.q, batch, head, first, length, p.features}, d_o{p.d_o, batch, head, first, length, p.value_features} {
      if constexpr (!Config::kHasSoftmax) return;
      const TokenBlock<typename Config::O, Tokens> o{p.o, batch, head, first, length, p.value_features};
      const TokenBlock<float, Tokens> given{p.stats, batch, head, first, length, 1};
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const int token = row_of_element(row * kSide);
        const float value = given(token, 0);
        stats[row] = value == -float_infinity() ? float_infinity() : value;
        float delta = 0;
        if constexpr (kGradient != Gradient::kValue) {
          for (int feature = ptx::thread_index() % kLanesAcross; feature < o.features; feature += kLanesAcross)
            delta += o(token, feature) * d_o(token, feature);
        }
        deltas[row] = sum_across(delta);
        if (p.d_stats.data && value != -float_infinity())
          deltas[row] -= TokenBlock<float, Tokens>{p.d_stats, batch, head, first, length, 1}(token, 0);
      }
    }
  };

  static TREADLE_DEVICE void run_for_queries(const Params& params) {
    const BackwardProblem& p = params.fixed;
    const Scalars scalars = evaluate_scalars(params.scalars);
    const Part part(p.heads, p.queries.capacity, p.features);
    const Visibility visible = visibility_of(p, part.batch);
    const int first = part.first_token;
    const Queries queries(p, part.batch, part.head, first, visible.queries);
    const Range keys = first < visible.queries ? visible.keys_of({first, first + kTile}) : Range{};

    const Products products;
    Square sums[kSliceTiles] = {};
    for (int key = keys.begin / kTile * kTile; key < keys.end; key += kTile) {
      const ScorePoints points{part.batch, part.head, first, key, visible};
      if (points.kind(p) != BlockKind::kEmpty) add_tile(params, scalars, products, queries, points, part, sums);
    }
    part.store<typename Config::Result>(p.d_q, visible.queries, stored_rows(p.d_q, p.queries, visible.queries), sums,
                                        [&](int, float sum) { return sum * scalars.score_scale; });

    if (!p.d_sink.data || part.first_feature != 0 || column_of_element(0) != 0) return;
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const int query = first + row_of_element(row * kSide);
      const float share = -ptx::exp(sink_of(p, part.head) - queries.stats[row]) * queries.deltas[row];
      if (query < p.queries.capacity)
        store_element(p.d_sink.data, row_of(p.d_sink, part.batch, part.head, query),
                      query < visible.queries ? share : 0.0F);
    }
  }

  static TREADLE_DEVICE void run_for_keys(const Params& params) {
    constexpr bool kIsKey = kGradient == Gradient::kKey;
    const BackwardProblem& p = params.fixed;
    const Scalars scalars = evaluate_scalars(params.scalars);
    const int group = kIsKey ? p.k.group : p.v.group;
    const Part part(p.heads / group, p.keys.capacity, kIsKey ? p.features : p.value_features);
    const Visibility visible = visibility_of(p, part.batch);
    const int key = part.first_token;
    const Range seeing = key < visible.keys ? visible.transposed().keys_of({key, key + kTile}) : Range{};

    const Products products;
    Square sums[kSliceTiles] = {};
    for (int head = part.head * group; head < (part.head + 1) * group; ++head) {
      for (int query = seeing.begin / kTile * kTile; query < seeing.end; query += kTile) {
        const ScorePoints points{part.batch, head, query, key, visible};
        if (points.kind(p) == BlockKind::kEmpty) continue;
        add_tile(params, scalars, products, Queries(p, part.batch, head, query, visible.queries), points, part, sums);
      }
    }
    const Tokens& result = kIsKey ? p.d_k : p.d_v;
    part.store<typename Config::Result>(result, visible.keys, stored_rows(result, p.keys, visible.keys), sums,
                                        [&](int, float sum) { return kIsKey ? sum * scalars.score_scale : sum; });
  }

  static TREADLE_DEVICE void add_tile(const Params& params, const Scalars& scalars, const Products& products,
                                      const Queries& queries, const ScorePoints& points, const Part& part,
                                      Square (&sums)[kSliceTiles]) {
    const BackwardProblem& p = params.fixed;
    const int keys = points.visible.keys;
    const TokenBlock<typename Config::K, KeyTokens> k{p.k,  points.batch, points.head, points.first_key,
                                                      keys, p.features};
    const TokenBlock<typename Config::V, KeyTokens> v{p.v, k.batch, k.head, k.first, keys, p.value_features};
    const Square scaled = apply<function::Mul>(products.dots(queries.q, k), splat(scalars.score_scale));
    const Square scores = scores_of<Config>(params, points, scaled);
    const Square probabilities = make_vec<Square::kCount>([&](int i) {
      return Config::kHasSoftmax ? ptx::exp(scores[i] - queries.stats[i / kSide]) : silu(scores[i]).value;
    });
    const Square weights = weights_of<Config>(params, scalars, points);
    if constexpr (kGradient == Gradient::kValue) {
      const Square kept = rounded_through<typename Config::StoredProbability>(
          apply<function::Mul>(probabilities, weights), scalars.probability_scale / scalars.kept_scale);
      products.add_weighted(sums, kept, true, queries.d_o, part.first_feature);
    } else {
      const Square slopes = make_vec<Square::kCount>(
          [&](int i) { return Config::kHasSoftmax ? probabilities[i] : silu(scores[i]).slope; });
      Square gradients = products.dots(queries.d_o, v);
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) {
        gradients[i] = slopes[i] * (gradients[i] * weights[i] - queries.deltas[i / kSide]);
        if (kGradient == Gradient::kQuery && p.d_score.data && part.first_feature == 0 && points.is_visible(i)) {
          write_score_gradient<typename Config::DScore>(p, row_of(p.d_score, k.batch, k.head, points.query(i)),
                                                        points.key(i), gradients[i]);
        }
      }
      if constexpr (kIsGiven<typename Config::ScoreGradient>) {
        const Square inner = evaluate(params.score_gradient, points, scaled, gradients);
        gradients = make_vec<Square::kCount>([&](int i) { return slopes[i] == 0 ? 0.0F : inner[i]; });
      }
      if (kGradient == Gradient::kQuery && p.score_gradient_amax) {
        float largest = 0;
#pragma unroll
        for (int i = 0; i < Square::kCount; ++i)
          largest = ptx::max(largest, ptx::abs(gradients[i] * scalars.score_scale));
        publish_amax(p.score_gradient_amax, largest);
      }
      gradients = rounded_through<typename Config::StoredGradient>(gradients, scalars.gradient_scale);
      if constexpr (kGradient == Gradient::kQuery)
        products.add_weighted(sums, gradients, false, k, part.first_feature);
      else
        products.add_weighted(sums, gradients, true, queries.q, part.first_feature);
    }
  }
};

}  // namespace treadle::kernels::attention::generic
