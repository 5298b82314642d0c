// What the attention ops share: their options, the checks on those, and the part of the anchor that they fill.
#pragma once

#include "graph/anchors/attention.h"
#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle::sdpa {

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Each returns the op's own entries, followed by those that all attention ops have.
std::vector<InputDef> with_common_inputs(std::vector<InputDef> own);
std::vector<AttributeDef> with_common_attributes(std::vector<AttributeDef> own);
std::vector<std::string_view> with_common_setters(const std::vector<std::string_view>& own);

void check_common(const NodeReader& op);
void infer_common(Inference& op);

/// For the block map, the mask function and the intervals.
void infer_sparsity(Inference& op);
void lower_sparsity(Lowering& op, Attention& attention);
inline constexpr const char* kSparsePythonOptions =
    "block_map=None, query_block_size=None, key_block_size=None, mask_mod=None, key_intervals=None";

/// [batch, heads, queries, keys].
Dims score_dims(const NodeReader& op);
/// Q's dims, with `features` on the last axis.
Dims row_dims(const NodeReader& op, int64_t features);
kernels::attention::Band band_of(const NodeReader& op);
/// For those of the inputs that the node has.
void require_scalars(const Inference& op, std::initializer_list<const char*> ports);
/// For an output that is fp32 whatever the graph's default types are.
void require_float_output(Inference& op, std::string_view port, const Dims& dims);

/// Lowering::destination, for an output that an engine writes from fp32.
View real_destination(Lowering& op, std::string_view port);
TokenTensor token_input(Lowering& op, std::string_view port);
TokenTensor token_output(Lowering& op, std::string_view port);
std::optional<TokenTensor> optional_token_output(Lowering& op, std::string_view port);

/// With `zero_padding`, for a ragged output, if the node has it. It must come before the attention.
void fill_padding(Lowering& op, std::string_view port, const SequenceLengths& lengths);

/// The product of those of these one-element inputs that the node has, in fp32.
Value product_of(Lowering& op, std::initializer_list<std::string_view> ports);

/// The values behind Attention::scalars that an op chooses.
struct Scales {
  Value score, kept, output;
};

/// Fills all of `attention` but Q, K and V.
void lower_options(Lowering& op, Attention& attention, const Scales& scales);

/// From the scaled product to the result of the op's score_mod, which is the same value if it has none.
struct ScoreModification {
  Value argument, result;
};
ScoreModification score_modification(Lowering& op);

// ---- For the ops on quantised tensors, which are the plain ones between conversions ----

std::vector<InputDef> forward_inputs(std::vector<InputDef> own);
std::vector<AttributeDef> forward_attributes();
std::vector<OutputDef> forward_outputs(const std::vector<OutputDef>& own);
void check_forward(const NodeReader& op);
void infer_forward(Inference& op);
/// Completes and runs an anchor that has its Q, K and V.
void lower_forward(Lowering& op, const std::shared_ptr<AttentionForward>& attention, const Scales& scales);

std::vector<InputDef> backward_inputs(std::vector<InputDef> own);
std::vector<OutputDef> backward_outputs(const std::vector<OutputDef>& own);
std::vector<std::string_view> backward_setters();
void infer_backward(Inference& op);
/// Completes and runs an anchor that has Q, K, V, O, dO, dQ, dK and dV.
void lower_backward(Lowering& op, const std::shared_ptr<AttentionBackward>& attention);
void lower_backward(Lowering& op, const std::shared_ptr<AttentionBackward>& attention, const Scales& scales);
/// Whether dBias sums over an axis. An op's `specialize` then sets AttentionBackward::sums_d_score. Without that, the
/// gradient of every score goes through the workspace.
bool sums_bias_gradient(const NodeReader& op);
/// Dense, in fp32, in the workspace.
TokenTensor temporary(Builder& builder, const Dims& dims);

}  // namespace treadle::sdpa
