// Attention, and sums of scores, over a list of keys for each query. They write their own outputs.
#pragma once

#include "graph/anchors/attention.h"
#include "kernels/sparse/params.h"

namespace treadle {

using kernels::attention::listed::Weighting;

/// Each query has a list for each head of K. A listed key that is outside its sequence or the band is masked.
struct KeyLists {
  /// int32 [batch, key heads, queries, entries]. Without them, entry i is key i.
  std::optional<TokenTensor> indices;
  /// int32 [batch, key heads, queries, 1].
  std::optional<TokenTensor> counts;
  int64_t entries = 0;
  int64_t block_size = 1;  ///< The keys that an entry stands for.
  /// The tokens of all sequences together, if the queries are packed and that is fewer than their capacity suggests.
  int64_t packed_queries = 0;

  int64_t slots() const { return entries * block_size; }
};

/// Of the options of an Attention, these anchors have only lengths, the band's right bound and the score's scale. K and
/// V have the same heads, and padded queries do not exist.
struct ListedForward : Anchor {
  AttentionForward attention;  ///< It may also have a sink and pages.
  KeyLists lists;

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override { return attention.writes(); }
};

/// What the anchors that are given a term for each row have in common.
struct ListedWithTerms : Anchor {
  Attention attention;
  KeyLists lists;
  Weighting weighting = Weighting::kSoftmax;
  TokenTensor row_terms;  ///< fp32 [batch, heads, queries, 1]: Stats, or the indexer's weights.

  std::vector<BufferId> reads() const override;
};

/// For each listed key, its weighted products summed over the query heads. V is K, and blocks have one key.
struct ListedScores : ListedWithTerms {
  TokenTensor scores;      ///< fp32 [batch, key heads, queries, entries].
  bool fills_rows = true;  ///< If not, the scores past a list's count may be left unwritten.

  std::string describe() const override;
  std::vector<BufferId> writes() const override { return {scores.view.buffer}; }
};

struct ListedBackward : ListedWithTerms {
  /// Of attention. The deltas are each row's dO . O, like row_terms.
  std::optional<TokenTensor> d_o, deltas;
  /// Of the indexer, both fp32.
  std::optional<TokenTensor> d_scores, d_row_terms;
  TokenTensor d_q, d_k;
  /// Without it, V is the start of K, and d_k is the gradient by both ways.
  std::optional<TokenTensor> d_v;
  /// The tokens of all sequences together, if K is ragged. Its offsets then count tokens.
  int64_t total_keys = 0;

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

}  // namespace treadle
