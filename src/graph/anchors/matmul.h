// Matrix products.
#pragma once

#include "graph/value.h"

namespace treadle {

/// result[..., m, n] = the sum over k of a[..., m, k] * b[..., k, n]. The step's body is its epilogue.
struct Matmul : Anchor {
  /// Both have the result's batch dims, with stride 0 where they are broadcast. Both widen to the result's type.
  View a, b;

  int batch_rank() const { return rank_of(a.dims) - 2; }
  int64_t rows() const { return a.dims[batch_rank()]; }
  int64_t columns() const { return b.dims.back(); }
  int64_t depth() const { return a.dims.back(); }
  int64_t batches() const { return volume(a.dims, all_axes(batch_rank())); }
  Dtype sum_dtype() const { return widened(a.dtype); }

  std::string describe() const override;
  std::vector<BufferId> reads() const override { return {a.buffer, b.buffer}; }
};

/// a [..., M, K] times b [..., K, N], of any types. Batch axes broadcast. The result has the widened type `accumulate`.
Value matmul(Value a, Value b, Dtype accumulate);

}  // namespace treadle
