// How the sparse attention ops cut their tokens into sequences, and the options that say so.
#pragma once

#include "graph/ops/attention/common.h"

namespace treadle::sparse {

/// The sequences of tensors [batch, heads, tokens, features]. Packed ones lie end to end in one batch entry.
struct Sequences {
  int64_t count = 0;
  int64_t tokens = 0;  ///< The extent of the axis.
  SequenceLengths lengths;
  std::optional<View> starts;  ///< Of packed sequences: int32 [count + 1].

  /// A tensor of these tokens, as anchors take it.
  TokenTensor of(View view) const;
  TokenTensor of(Value value) const { return of(value.builder->stored(value)); }
  /// The same for an anchor's result. Packed tokens that are in no sequence get `unused`.
  TokenTensor result(Builder& builder, const View& view, double unused = 0) const;

  // The values are int32. Those of sequences have dims [count], and those of tokens broadcast to [batch, 1, tokens, 1].
  Value length(Builder& builder) const;
  Value start(Builder& builder) const;
  /// Gives each token the value of its sequence.
  Value for_tokens(Value of_sequences) const;
  /// Of each token, within its sequence.
  Value place(Builder& builder) const;
  /// Whether each token is in a sequence.
  Value is_used(Builder& builder) const;
};

struct Batch {
  Sequences queries, keys;

  static Batch of(Lowering& op);

  /// For each sequence, the place among the keys of its first query. The last query is the last key.
  Value diagonal(Builder& builder) const { return keys.length(builder) - queries.length(builder); }
};

/// Kernels trust offsets and pages.
View clamped(Value indices, int64_t highest);

/// Fills in Q, K, V, the lengths and the scale.
void describe_attention(Lowering& op, Attention& attention, const Batch& batch, Value q, Value k, Value v);

/// Each returns the op's own entries, followed by the scale and what describes the sequences.
std::vector<InputDef> with_batch_inputs(std::vector<InputDef> own);
std::vector<AttributeDef> with_batch_attributes(std::vector<AttributeDef> own);
std::vector<std::string_view> with_batch_setters(const std::vector<std::string_view>& own);
/// `head` is a Python signature up to those options.
std::string with_batch_parameters(std::string_view head);

/// Checks Q, K and those options.
void infer_batch(Inference& op);
/// For those of the ports that the node has.
void require_real(const Inference& op, std::initializer_list<const char*> ports);
/// An integer attribute, which is `fallback` if it is not set.
int64_t bounded(const NodeReader& op, std::string_view name, int64_t fallback, int64_t least = 1);

/// Q's dims with K's heads, and `entries` on the last axis.
Dims list_dims(const NodeReader& op, int64_t entries);
/// The most keys in a sequence.
int64_t key_capacity(const NodeReader& op);

}  // namespace treadle::sparse
