// The gradients of attention over lists and of the indexer, in fp32 for any GPU. Every sum has a fixed order, and there
// is no workspace: the keys find their queries by searching the lists.
#pragma once

#include "sparse/generic/rows.cuh"

namespace treadle::kernels::attention::listed {

/// Of a tile whose rows are query heads and whose columns are keys.
template <class Config>
struct ScoreGradients {
  static constexpr bool kIsSoftmax = Config::kWeighting == Weighting::kSoftmax;

  Square of_products;
  Square activations;  ///< The probabilities, or the indexer's share of the gradient of its weights.

  /// A weight is how often the key is listed, or for the indexer the gradient of its score.
  template <class Tile, class Q, class K, class Gradient, class V>
  TREADLE_DEVICE ScoreGradients(const ListBackward& p, float scale, const Tile& tile, const Square& weights, const Q& q,
                                const K& k, const Gradient& d_o, const V& v) {
    const Products products;
    const Square dots = products.dots(q, k);
    Square of_probabilities{};
    if constexpr (kIsSoftmax) of_probabilities = products.dots(d_o, v);
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const int64_t at = tile.offset_in(p.row_terms, row_of_element(row * kSide));
      const float term = load_or_zero(p.row_terms, at);
      const float delta =
          kIsSoftmax ? load_or_zero(p.deltas, tile.offset_in(p.deltas, row_of_element(row * kSide))) : 0;
#pragma unroll
      for (int i = row * kSide; i < (row + 1) * kSide; ++i) {
        const float product = dots[i] * scale;
        const float activation = weights[i] * weighted_product<Config::kWeighting>(product, kIsSoftmax ? term : 1);
        const float gradient = kIsSoftmax    ? activation * (of_probabilities[i] - delta)
                               : product > 0 ? weights[i] * term
                                             : 0.0F;
        const bool counts = at != kAbsent && weights[i] != 0;
        activations[i] = counts ? activation : 0.0F;
        of_products[i] = counts ? gradient * scale : 0.0F;
      }
    }
  }
};

/// The weight of one listed key.
template <Weighting kWeighting>
TREADLE_DEVICE float weight_of(const ListBackward& p, int batch, int head, int query, int entry) {
  if constexpr (kWeighting == Weighting::kSoftmax) return 1;
  return load_feature<float>(p.d_scores, row_of(p.d_scores, batch, head / p.k.group, query), entry);
}

/// A block computes kSlice features of dQ for a HeadTile.
template <class Config>
struct GenericQueryGradient {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ListBackward, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ListBackward& p = params.fixed;
    BlockDigits digits;
    const int first_feature = digits.take(ceil_div(p.features, kSlice)) * kSlice;
    const HeadTile tile = HeadTile::of(p, p.lists, digits, kTile);
    if (!tile.exists(p)) return;
    const float scale = evaluate_scalars(params.scalars).score_scale;
    const KeyList list = tile.list(p, p.lists);
    const auto q = gather_queries<typename Config::Q>(kQueryTable, p.q, p.features, tile);
    const auto d_o = gather_queries<typename Config::DO>(kGradientTable, p.d_o, p.value_features, tile);

    Square sums[kSliceTiles] = {};
    float of_terms[kSide] = {};
    for (int slot = 0; slot < list.slots(); slot += kTile) {
      const auto k = gather_keys<typename Config::K>(kKeyTable, p.k, p.features, tile, list, slot);
      const auto v = gather_keys<typename Config::V>(kValueTable, p.v, p.value_features, tile, list, slot);
      const auto of_columns = make_vec<kSide>([&](int i) {
        if (!k.has(column_of_element(i))) return 0.0F;
        return weight_of<Config::kWeighting>(p, tile.batch, tile.first_head, tile.query, slot + column_of_element(i));
      });
      const Square weights = make_vec<Square::kCount>([&](int i) { return of_columns[i % kSide]; });
      const ScoreGradients<Config> gradients(p, scale, tile, weights, q, k, d_o, v);
      Products().add_weighted(sums, gradients.of_products, false, k, first_feature);
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) of_terms[i / kSide] += gradients.activations[i];
    }

    store_heads<typename Config::DQ>(p.d_q, p.features, tile, first_feature, sums, [](int) { return 1.0F; });
    if constexpr (Config::kWeighting == Weighting::kIndexer) {
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        const float total = sum_across(of_terms[row]);
        const int64_t at = tile.offset_in(p.d_row_terms, row_of_element(row * kSide));
        if (first_feature == 0 && column_of_element(0) == 0 && at != kAbsent)
          store_element(p.d_row_terms.data, at, total);
      }
    }
  }
};

/// A block computes kSlice features of dK or of dV for kTile keys.
template <class Config>
struct GenericKeyGradient {
  static constexpr int kThreads = generic::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ListBackward, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ListBackward& p = params.fixed;
    const int key_features = round_up(p.features, kSlice);
    Part part(p.heads / p.k.group, p.keys.capacity, key_features + (p.d_v.data ? p.value_features : 0));
    const bool is_of_values = part.first_feature >= key_features;
    part.first_feature -= is_of_values ? key_features : 0;
    part.features = is_of_values ? p.value_features : p.features;
    const float scale = evaluate_scalars(params.scalars).score_scale;
    const Visibility visible = visibility_of(p, part.batch);
    const int head = part.head * p.k.group;
    const TokenBlock<typename Config::K, KeyTokens> k{p.k,          part.batch, head, part.first_token,
                                                      visible.keys, p.features};
    const TokenBlock<typename Config::V, KeyTokens> v{p.v, k.batch, head, k.first, k.length, p.value_features};

    Square sums[kSliceTiles] = {};
    const int heads = min(p.k.group, kTile);
    const Range queries = k.first < k.length ? visible.transposed().keys_of({k.first, k.first + kTile}) : Range{};
    for (int query = queries.begin; query < queries.end; query += kTile / heads) {
      QueryRows tile{part.batch, {query, min(query + kTile / heads, queries.end)}, head, heads, head + p.k.group};
      Square weights;
      if (!find_weights(p, tile, k.first, weights)) continue;
      for (; tile.first_head < tile.end_head; tile.first_head += heads) {
        const auto q = gather_queries<typename Config::Q>(kQueryTable, p.q, p.features, tile);
        const auto d_o = gather_queries<typename Config::DO>(kGradientTable, p.d_o, p.value_features, tile);
        const ScoreGradients<Config> gradients(p, scale, tile, weights, q, k, d_o, v);
        if (!is_of_values) Products().add_weighted(sums, gradients.of_products, true, q, part.first_feature);
        if (gradients.kIsSoftmax && (is_of_values || !p.d_v.data)) {
          ptx::sync_block();
          Products().add_weighted(sums, gradients.activations, true, d_o, part.first_feature);
        }
      }
    }

    const auto same = [](int, float sum) { return sum; };
    if (is_of_values)
      part.store<typename Config::DV>(p.d_v, k.length, stored_rows(p.d_v, p.keys, k.length), sums, same);
    else
      part.store<typename Config::DK>(p.d_k, k.length, stored_rows(p.d_k, p.keys, k.length), sums, same);
  }

 private:
  /// Each of some queries has `heads` rows.
  struct QueryRows {
    int batch;
    Range queries;
    int first_head, heads, end_head;

    TREADLE_DEVICE int64_t offset_in(const Tokens& tensor, int row) const {
      const int query = queries.begin + row / heads;
      const int head = first_head + row % heads;
      return query < queries.end && head < end_head ? row_of(tensor, batch, head, query) : kAbsent;
    }
  };
  using OwnKeys = Vec<float, kTile / kWarpThreads>;

  /// Returns whether any of the queries lists any of the keys.
  static TREADLE_DEVICE bool find_weights(const ListBackward& p, const QueryRows& tile, int first_key,
                                          Square& weights) {
    const SharedArray<float, kTile * kTile> table{ptx::shared_base() + kSharedBytes + kTableBytes};
    ptx::sync_block();
    for (int query = warp_index(); query < tile.queries.size(); query += kThreads / kWarpThreads) {
      const OwnKeys found = search(p, tile, tile.queries.begin + query, first_key);
#pragma unroll
      for (int i = 0; i < found.kCount; ++i)
        table.store(query * kTile + i * kWarpThreads + ptx::lane_index(), found[i]);
    }
    ptx::sync_block();
    bool has_any = false;
    for (int i = ptx::lane_index(); i < tile.queries.size() * kTile; i += kWarpThreads) has_any |= table.load(i) != 0;
    weights = make_vec<Square::kCount>([&](int i) {
      const int query = row_of_element(i) / tile.heads;
      return query < tile.queries.size() ? table.load(query * kTile + column_of_element(i)) : 0.0F;
    });
    return ptx::vote_any(has_any);
  }

  /// A warp reads one list. Each lane adds up the weights of its own keys.
  static TREADLE_DEVICE OwnKeys search(const ListBackward& p, const QueryRows& tile, int query, int first_key) {
    const KeyList list(p, p.lists, tile.batch, tile.first_head, query);
    const Range entries = p.lists.indices.data ? Range{0, list.entries()} : Range{first_key, first_key + kTile};
    OwnKeys found{};
    for (int first = entries.begin; first < entries.end; first += kWarpThreads) {
      const Range keys = list.keys_of(first + ptx::lane_index());
      for (uint32_t hits = ptx::ballot(keys.begin < first_key + kTile && keys.end > first_key); hits;
           hits &= hits - 1) {
        const int lane = ptx::popc(~hits & (hits - 1));
        const Range hit = ptx::shuffle(keys, lane);
        const float weight = weight_of<Config::kWeighting>(p, tile.batch, tile.first_head, query, first + lane);
#pragma unroll
        for (int i = 0; i < found.kCount; ++i)
          found[i] += hit.contains(first_key + i * kWarpThreads + ptx::lane_index()) ? weight : 0.0F;
      }
    }
    return found;
  }
};

}  // namespace treadle::kernels::attention::listed
