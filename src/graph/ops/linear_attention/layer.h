// What the ops of linear attention share. Each turns its own inputs into Operands, and Gradients back into its own.
#pragma once

#include "graph/anchors/linear_attention.h"
#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle::linear {

/// The ports that play the parts of q, k and v.
struct Roles {
  const char *q, *k, *v;
};

/// An op's tensors start with the axes of a batch and of its tokens. With CU_SEQLENS, which counts the tokens of the
/// whole batch, the first may be missing.
struct Sizes {
  Dims token_dims;
  int64_t sequences, heads, key_size, value_size;

  Sizes(const NodeReader& op, Roles roles);
  /// Checks the inputs that all ops have, and infers the outputs.
  static Sizes infer(Inference& op, Roles roles);

  Dims for_tokens(const Dims& rest) const;
  Dims output_dims() const { return for_tokens({heads, value_size}); }
  Dims state_dims() const { return {sequences, heads, value_size, key_size}; }
};

/// Requires the dims, and a floating-point type, if the op has the port.
void require_reals(Inference& op, std::string_view port, const Dims& dims);
/// Gives each output the shape and type of the input that it is the gradient of.
void infer_gradients(Inference& op, std::initializer_list<std::pair<const char*, const char*>> outputs_and_inputs);

bool wants_final_state(const NodeReader& op);
bool has_initial_state(const NodeReader& op);

Value softplus(Value x);

/// [tokens, heads, features], with the meanings that Recurrence gives them.
struct Operands {
  Value q, k, v, log_decay, strength;
  double scale = 1;
  bool erases = false, normalizes = false;
  Value skip;
};

struct Gradients {
  Value q, k, v, log_decay, strength, initial_state;
};

/// What an op's `specialize` asks for, or what every device can do.
enum class Method { kFused, kGeneral };

/// Whether there are so few tokens that the launch of a kernel for the gates would cost more than their arithmetic.
bool is_decode_step(const NodeReader& op, Roles roles);

class Layer : public Sizes {
 public:
  Layer(Lowering& op, Roles roles);

  /// An input as [tokens, heads, features], in its own type.
  Value tokens(std::string_view port);
  Value real_tokens(std::string_view port) { return cast(tokens(port), real_); }
  /// An input without an axis of tokens, as [1, heads, features].
  Value parameter(std::string_view port);

  void out_tokens(std::string_view port, Value value);
  /// The sum of the tokens' shares, over the features too if the output has none.
  void out_parameter(std::string_view port, Value shares);
  /// Zero for tokens in no sequence, whose inputs may hold anything.
  Value masked(Value value);

  /// Returns o, and sets FINAL_STATE. If fused, the kernel computes the gates.
  Value attend(Operands x, Dtype dtype, Method method);
  /// Sets D_INITIAL_STATE. The gradients have the dims of the operands, and are masked.
  Gradients gradients(const Operands& x, Value d_o, Method method);

 private:
  Recurrence recurrence(const Operands& x);
  Gradients fused_gradients(const Operands& x, Value d_o);
  Gradients fused_gradients_in_parts(const Operands& x, Value d_o, int64_t parts);
  Gradients gradients_by_recurrences(const Operands& x, Value d_o);
  Value decay_gradient(Value changes, Value first, Value at_checkpoints, int64_t interval);

  std::optional<View> state(std::string_view port);
  View allocate(Dtype dtype, const Dims& dims) { return builder_.allocate(dtype, dims, row_major_strides(dims)); }
  View allocate_tokens(Dtype dtype, int64_t features) { return allocate(dtype, {sequences_.tokens, heads, features}); }
  /// Runs the anchor, and returns what it has recalled.
  Value recall(LinearAttention anchor);
  Value for_every_head(Value value);
  Value sum_of_sharers(Value gradient, Value operand);

  Lowering& op_;
  Builder& builder_;
  Dtype real_;
  Sequences sequences_;
};

}  // namespace treadle::linear
