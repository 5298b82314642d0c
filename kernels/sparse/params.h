// What the kernels over lists of keys are told of their problems.
#pragma once

#include "attention/params.h"
#include "numeric/divisor.h"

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
  const void* values;
  const int* counts;
  int* chosen_indices;
  float* chosen_values;
  int64_t row_stride, column_stride, count_stride;
  int columns, k;
};

}  // namespace treadle::kernels
