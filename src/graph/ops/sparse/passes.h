// Chooses lists for some of the queries at a time, since a score for every query and key would not fit in memory.
#pragma once

#include <functional>

#include "graph/ops/sparse/lists.h"

namespace treadle::sparse {

/// A run of the queries' token axis. If they are packed, it may begin and end within a sequence.
class Pass {
 public:
  Pass(Lowering& op, const Sequences& queries, int64_t first, int64_t tokens);

  /// The pass's part of a value that broadcasts to [batch, heads, tokens, features].
  Value part_of(Value value) const;

  /// For every key, as ListedScores. A pass does not know its queries' positions, so `counts` is the only mask.
  /// With `open_columns`, rows have that many, which is at least the keys, and may be unwritten past their counts.
  Value scores(const Sequences& keys, Value k, Weighting weighting, Value row_terms, Value counts,
               std::optional<int64_t> open_columns) const;

 private:
  Lowering& op_;
  Sequences queries_;
  int64_t first_;
};

/// Joins what `choose` finds in each pass. The node's queries_per_pass overrides their size.
Chosen choose_in_passes(Lowering& op, const Batch& batch, const std::function<Chosen(const Pass&)>& choose);

}  // namespace treadle::sparse
