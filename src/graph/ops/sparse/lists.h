// What the ops that take or make lists of keys share.
#pragma once

#include "graph/anchors/listed.h"
#include "graph/ops/sparse/sequences.h"

namespace treadle::sparse {

/// The last query sees the last key.
inline constexpr kernels::attention::Band kCausal{.right = 0, .is_bottom_right = true};

/// Checks INDICES and COUNTS, and returns the entries of a list.
int64_t infer_lists(Inference& op);

/// Either may be absent. Without `indices`, the lists are all the keys.
KeyLists lists_of(const Batch& batch, int64_t key_heads, Value indices, Value counts, int64_t block_size = 1);

inline Value input_if_given(Lowering& op, std::string_view port) { return op.has(port) ? op.raw(port) : Value{}; }

/// Row-major, in the workspace.
inline View temporary(Builder& builder, Dtype dtype, const Dims& dims) {
  return builder.allocate(dtype, dims, row_major_strides(dims));
}

/// Each row's dO . O.
inline Value deltas_of(Value d_o, Value o) {
  return sum(cast(d_o, Dtype::kFloat32) * cast(o, Dtype::kFloat32), axis_bit(kFeatureAxis));
}

struct Chosen {
  Value indices, values;
};

/// Of the outputs of top_k, where `dims` has any extent on the last axis.
void infer_chosen(Inference& op, Dims dims, DataType value_type);

/// As the op top_k. `counts` may be absent.
Chosen top_k(Value values, int64_t k, Value counts, bool wants_values = false, kernels::ForcedColumns forced = {});

}  // namespace treadle::sparse
