// What the kernels over lists of keys are told of their problems.
#pragma once

#include "attention/params.h"
#include "numeric/divisor.h"
#include "sparse/rank.h"

namespace treadle::kernels::attention::listed {

/// Each query has a list for each head of K. An entry stands for `block` keys, each of which has a slot.
struct Lists {
  Tokens indices;  ///< Without them, entry i is key i.
  Tokens counts;
  Divisor block;
  int entries;
  int packed_queries;  ///< As in KeyLists.
  /// What hides listed keys. A Problem's own `keys` and `band` may describe the slots instead.
  Lengths keys;
  Band band;
};

/// What the product s of a query head and a key counts for, given that row's term t.
enum class Weighting {
  kSoftmax,  ///< exp(s - t)
  kIndexer,  ///< t * max(s, 0)
};

struct ListForward : ForwardProblem {
  Lists lists;
};

/// For each slot, the sum over the query heads of its key head.
struct ListScores : Problem {
  Lists lists;
  Tokens row_terms, scores;
};

/// The softmax has d_o and deltas, which are each row's dO . O. The indexer has d_scores and d_row_terms.
struct ListBackward : Problem {
  Lists lists;
  Tokens row_terms, d_o, deltas, d_scores;
  Tokens d_q, d_k, d_v, d_row_terms;  ///< Without d_v, V is the start of K, and d_k has both gradients.
};

/// Beyond generic::kSharedBytes: the offsets of the rows of four tiles, and a weight for each score.
inline constexpr int kTableBytes = 4 * generic::kTile * sizeof(int64_t);
inline constexpr int kWeightBytes = generic::kTile * generic::kTile * sizeof(float);

}  // namespace treadle::kernels::attention::listed

namespace treadle::kernels {

struct TopKParams {
  static constexpr int kShortRowsPerBlock = 4;
  static constexpr int kPartColumns = 256;  ///< A warp passes over such parts of a short row past its count.
  static constexpr int kRunColumns = 16;    ///< Of a long row, which a thread loads together.
  static constexpr int kHistogramBytes = 4096;

  /// A count that a random one is very unlikely to exceed.
  static TREADLE_HOST_DEVICE float with_margin(float mean, float deviation) { return mean + 4 * (deviation + 1); }

  const void* values;
  const int* counts;
  int* chosen_indices;
  float* chosen_values;
  int64_t row_stride, column_stride, count_stride;
  int64_t rows;
  int columns, k;
  ForcedColumns forced;
  int room;  ///< For candidates in shared memory: none, or at least a run for each thread.
};

}  // namespace treadle::kernels
