// The largest values of each row.
#pragma once

#include "graph/step.h"
#include "kernels/sparse/rank.h"
#include "support/format.h"

namespace treadle {

/// They come in the order of their columns, and then -1 and -inf. kernels/sparse/rank.h says which are the largest;
/// among equals the first are taken.
struct TopK : Anchor {
  View values;                 ///< [rows, columns].
  std::optional<View> counts;  ///< int32 [rows]: the columns of each row that take part.
  kernels::ForcedColumns forced{};

  // Packed, [rows, k].
  View chosen_indices;                ///< int32.
  std::optional<View> chosen_values;  ///< fp32.

  int64_t rows() const { return values.dims[0]; }
  int64_t columns() const { return values.dims[1]; }
  int64_t k() const { return chosen_indices.dims[1]; }

  std::string describe() const override { return format("top {} of {} {}", k(), name_of(values.dtype), values.dims); }
  std::vector<BufferId> reads() const override { return {values.buffer, counts.value_or(values).buffer}; }
  std::vector<BufferId> writes() const override {
    return {chosen_indices.buffer, chosen_values.value_or(chosen_indices).buffer};
  }
};

}  // namespace treadle
