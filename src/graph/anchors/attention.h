// Scaled dot-product attention and its gradients. Both write their own outputs.
#pragma once

#include "graph/step.h"
#include "kernels/attention/dropout.h"

namespace treadle {

/// The axes of an attention tensor. Scores have keys in place of features.
enum AttentionAxis : int { kBatchAxis, kHeadAxis, kTokenAxis, kFeatureAxis };

/// [batch, heads, tokens, features], or a pool of pages [pages, heads, page size, features].
struct TokenTensor {
  View view;
  /// Of a ragged tensor: entry b times `offset_multiplier` replaces b times the batch stride.
  std::optional<View> offsets;
  int64_t offset_multiplier = 1;
  /// Of a pool: [batch, 1, pages, 1] int32. It may be ragged itself.
  std::shared_ptr<const TokenTensor> page_table;

  int64_t heads() const { return view.dims[kHeadAxis]; }
  int64_t features() const { return view.dims[kFeatureAxis]; }
  bool is_dense() const { return !offsets && !page_table; }
};

/// How many tokens each batch entry has.
struct SequenceLengths {
  int64_t capacity = 0;        ///< The most, and the length of all if there are no `values`.
  std::optional<View> values;  ///< int32, along the first axis.
  bool is_cumulative = false;
};

/// Which blocks of the scores are computed.
struct BlockMap {
  /// uint8 [1 or batch, a divisor of the heads, blocks of queries, blocks of keys]: see kernels::attention::BlockKind.
  /// An axis of extent 1 has stride 0.
  View view;
  int query_block = 0, key_block = 0;  ///< Multiples of kernels::attention::kSmallestBlock.
};

/// What the forward and the backward pass have in common.
struct Attention : Anchor {
  TokenTensor q, k, v;
  SequenceLengths queries, keys;
  kernels::attention::Band band;
  /// Over one point. It yields the members of kernels::attention::Scalars, in their order.
  Expression scalars;
  /// Over [batch, heads, queries, keys], like the other expressions. From the scaled product to the score.
  std::optional<Expression> score;
  /// Yields a factor for each probability, after the softmax.
  std::optional<Expression> weight;
  /// Of Philox dropout. Scalars::kept_scale makes up for it.
  std::optional<double> drop_probability;
  std::optional<TokenTensor> dropout_dump;
  std::optional<View> sink;
  /// Without one, every block is partial.
  std::optional<BlockMap> block_map;
  /// In partial blocks it yields 0 for the scores that are removed. It has no argument.
  std::optional<Expression> mask;
  /// int32 [batch, heads, queries, bounds]. In partial blocks, a key is kept if an odd number of bounds lie beyond it.
  std::optional<View> key_intervals;
  /// If not, each weight is SiLU of its score. The gradients then read neither `o` nor `stats`, which both name dO.
  bool has_softmax = true;
  /// A sequence's results must then not depend on the batch, on the longest sequence or on the number of SMs.
  bool is_deterministic = false;

  int64_t batches() const { return q.view.dims[kBatchAxis]; }
  int64_t heads() const { return q.heads(); }
  Dims score_dims() const { return {batches(), heads(), queries.capacity, keys.capacity}; }
  /// The most query heads that share both their K and their V head.
  int64_t heads_per_group() const;
  kernels::attention::Dropout dropout() const;
  /// The query heads that share one head of the block map.
  int64_t heads_per_map() const { return heads() / (block_map ? block_map->view.dims[kHeadAxis] : 1); }
  bool is_sparse() const { return block_map || mask || key_intervals; }
  bool has_lengths() const { return queries.values || keys.values; }
  /// The scores that the band leaves, if every sequence is as long as it can be. An estimate.
  double visible_scores() const;

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

struct AttentionForward : Attention {
  std::optional<View> block_mask;
  TokenTensor o;
  std::optional<TokenTensor> stats, score_max, score_sum_exp;
  bool stats_use_log2 = false;
  /// fp32 scalars: the largest probability, and the largest magnitude in O before Scalars::output_scale.
  std::optional<View> probability_amax, output_amax;

  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

/// The types that the first factors of the gradients' products pass through, times their Scalars. fp32 changes nothing.
struct Rounding {
  Dtype probabilities = Dtype::kFloat32, gradients = Dtype::kFloat32;

  explicit operator bool() const { return probabilities != Dtype::kFloat32 || gradients != Dtype::kFloat32; }
};

struct AttentionBackward : Attention {
  TokenTensor o, d_o, stats;
  /// The gradient of `stats`. It is subtracted from each row's dO . O.
  std::optional<TokenTensor> d_stats;
  /// From the scaled product and the gradient of the score to the gradient of the scaled product.
  std::optional<Expression> score_gradient;
  /// At least the sum of the query lengths.
  int64_t total_queries = 0;
  Rounding rounding;
  TokenTensor d_q, d_k, d_v;
  /// The gradient of each score. Those that are masked may be left as they were.
  std::optional<TokenTensor> d_score;
  /// `d_score` is then fp32, with stride 0 on the axes that it is summed over, and is added to. A GPU does so in no
  /// fixed order.
  bool sums_d_score = false;
  /// fp32 [batch, heads, queries, 1]: each row's share of the sink's gradient.
  std::optional<TokenTensor> d_sink;
  /// An fp32 scalar: the largest magnitude in the gradient of Q K^T.
  std::optional<View> score_gradient_amax;

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

}  // namespace treadle
