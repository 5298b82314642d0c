// What every attention kernel is told of its problem. Strides count elements.
#pragma once

#include "attention/dropout.h"
#include "attention/visibility.h"

namespace treadle::kernels::attention {

/// A tensor [batch, heads, tokens, features]. `data` is null if the problem lacks it.
struct Tokens {
  void* data;
  int64_t batch_stride, head_stride, token_stride, feature_stride;
  /// Of a ragged tensor. Its `batch_stride` is then what the offsets are multiplied by.
  const void* offsets;
  int offset_stride;
  bool has_wide_offsets;
};

/// K or V. With a table, the batch axis counts pages.
struct KeyTokens : Tokens {
  Tokens table;
  int page_size;
  int group;  ///< The query heads that share one of its heads.
};

struct Lengths {
  const int* values;
  int stride;
  int capacity;
  bool is_cumulative;
};

/// uint8 [batch, heads, blocks of queries, blocks of keys], each a BlockKind.
struct BlockMap : Tokens {
  int group;  ///< The query heads that share one of its heads.
  int query_block, key_block;
};

/// int32 [batch, heads, queries, bounds].
struct Intervals : Tokens {
  int bounds;
};

struct Problem {
  Tokens q;
  KeyTokens k, v;
  Lengths queries, keys;
  Band band;
  int batches, heads, features, value_features;
  Dropout dropout;
  Tokens sink;
  BlockMap block_map;
  Intervals intervals;
};

struct ForwardProblem : Problem {
  Tokens block_mask;
  Tokens o, stats, score_max, score_sum_exp;
  float stats_factor;
  bool has_row_maxima;  ///< There is a score_max or a score_sum_exp.
  float *probability_amax, *output_amax;
};

struct BackwardProblem : Problem {
  Tokens o, d_o, stats;
  Tokens d_q, d_k, d_v, d_score, d_sink;
  float* score_gradient_amax;
  Tokens d_stats;
  bool sums_d_score;  ///< It is fp32, and has stride 0 on the axes that it is summed over.
};

struct RepackProblem {
  static constexpr int kThreads = 256;
  static constexpr int kFeaturesPerThread = 8;

  KeyTokens from;
  Tokens to;  ///< Its rows are padded with zeros to a multiple of kFeaturesPerThread.
  Lengths lengths;
  int heads, features;
  int blocks_per_sequence;
};

struct DropoutDumpProblem : Problem {
  static constexpr int kThreads = 256;

  Tokens dump;
};

namespace generic {

inline constexpr int kTile = 64;    ///< Queries and keys in a tile of scores.
inline constexpr int kSlice = 128;  ///< The features of a result that one block computes.
inline constexpr int kThreads = 256;
inline constexpr int kPitch = kTile + 4;
inline constexpr int kChunk = 32;
inline constexpr int kSharedBytes = (2 * kChunk + kTile) * kPitch * sizeof(float);

enum class Gradient { kQuery, kKey, kValue };

}  // namespace generic

}  // namespace treadle::kernels::attention
