// Mamba-2 is linear attention that erases nothing: C, B and X are q, k and v, and the step size is the strength.
#include <limits>

#include "graph/ops/linear_attention/layer.h"

namespace treadle::linear {
namespace {

constexpr Roles kRoles{"C", "B", "X"};

void infer(Inference& op) {
  const Sizes sizes = Sizes::infer(op, kRoles);
  for (const char* port : {"X", "Z"}) require_reals(op, port, sizes.output_dims());
  require_reals(op, "DT", sizes.for_tokens({sizes.heads}));
  for (const char* port : {"A", "D", "DT_BIAS"}) require_reals(op, port, {sizes.heads});
  infer_gradients(op, {{"DX", "X"},
                       {"DDT", "DT"},
                       {"DA", "A"},
                       {"DB", "B"},
                       {"DC", "C"},
                       {"DD", "D"},
                       {"D_DT_BIAS", "DT_BIAS"},
                       {"DZ", "Z"}});
}

bool has_softplus(const NodeReader& op) { return op.get_or("dt_softplus", true); }

Value biased_step(Lowering& op, Layer& layer) {
  return op.has("DT_BIAS") ? layer.real_tokens("DT") + layer.parameter("DT_BIAS") : layer.real_tokens("DT");
}

Value unbounded_step(Lowering& op, Layer& layer) {
  return has_softplus(op) ? softplus(biased_step(op, layer)) : biased_step(op, layer);
}

Value is_within_bounds(Lowering& op, Value step) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return step >= op.number(op.get_or("dt_min", -kInfinity)) && step <= op.number(op.get_or("dt_max", kInfinity));
}

Operands operands_of(Lowering& op, Layer& layer) {
  Value step = unbounded_step(op, layer);
  if (op.has("dt_min")) step = maximum(step, op.number(op.get<double>("dt_min")));
  if (op.has("dt_max")) step = minimum(step, op.number(op.get<double>("dt_max")));
  return {.q = layer.tokens("C"),
          .k = layer.tokens("B"),
          .v = layer.tokens("X"),
          .log_decay = step * layer.parameter("A"),
          .strength = step,
          .skip = op.has("D") ? layer.parameter("D") : Value{}};
}

/// The tuned kernels take and give only X's type, if that has 16 bits.
Dtype inner_dtype(const Lowering& op) {
  return is_16_bit_float(op.tensor("X").dtype) ? op.tensor("X").dtype : op.compute_dtype();
}

void lower_forward(Lowering& op, Method method) {
  Layer layer(op, kRoles);
  const Operands x = operands_of(op, layer);
  if (!op.has("Z")) return layer.out_tokens("O", layer.attend(x, op.tensor("O").dtype, method));
  const Value y = layer.attend(x, inner_dtype(op), method), z = layer.real_tokens("Z");
  layer.out_tokens("O", layer.masked(y * z * sigmoid(z)));
}

void lower_backward(Lowering& op, Method method) {
  Layer layer(op, kRoles);
  const Operands x = operands_of(op, layer);
  Value d_y = layer.tokens("DO");
  if (op.has("Z")) {
    const Value y = layer.attend(x, inner_dtype(op), Method::kGeneral);
    const Value z = layer.real_tokens("Z"), opening = sigmoid(z);
    layer.out_tokens("DZ", layer.masked(d_y * y * opening * (1 + z * (1 - opening))));
    d_y = cast(d_y * z * opening, inner_dtype(op));
  }
  const Gradients d = layer.gradients(x, d_y, method);
  layer.out_tokens("DB", d.k);
  layer.out_tokens("DC", d.q);
  layer.out_tokens("DX", d.v);
  layer.out_parameter("DD", d_y * layer.real_tokens("X"));

  Value d_step = d.strength + d.log_decay * layer.parameter("A");
  if (op.has("dt_min") || op.has("dt_max")) d_step = select(is_within_bounds(op, unbounded_step(op, layer)), d_step, 0);
  if (has_softplus(op)) d_step = layer.masked(d_step * sigmoid(biased_step(op, layer)));
  layer.out_tokens("DDT", d_step);
  layer.out_parameter("D_DT_BIAS", d_step);
  layer.out_parameter("DA", d.log_decay * x.strength);
}

}  // namespace
}  // namespace treadle::linear

namespace treadle {

extern const OpDef kMamba2{
    .name = "mamba2",
    .summary =
        "Mamba-2. Each sequence and head has a state S [size of X, size of B]. With the step d = softplus(DT + "
        "DT_BIAS), a token does S = exp(A d) S + d X B^T, and gives (S C + D X) silu(Z). X, Z, B and C are [batch, "
        "tokens, heads, size], or packed by CU_SEQLENS; B and C may have fewer heads, and DT lacks the last axis.",
    .inputs = {"X", "DT", "A", "B", "C", input("CU_SEQLENS").optional(), input("D").optional(),
               input("DT_BIAS").optional(), input("Z").optional(), input("INITIAL_STATE").optional(),
               input("STATE_INDICES").optional()},
    .attributes = {attribute<bool>("output_final_state"), attribute<bool>("dt_softplus"), attribute<double>("dt_min"),
                   attribute<double>("dt_max"), attribute<bool>("batch_invariant")},
    .outputs = {"O", output("FINAL_STATE").when(linear::wants_final_state)},
    .spellings =
        {.python = {"mamba2(x, dt, A, B, C, cu_seqlens=None, D=None, dt_bias=None, z=None, initial_state=None, "
                    "output_final_state=False, dt_softplus=True, dt_min=None, dt_max=None, batch_invariant=False, "
                    "state_indices=None, "
                    "compute_data_type=FLOAT, name)"},
         .cpp_class = "Mamba2_attributes",
         .cpp_calls = {"mamba2(X, DT, A, B, C)"},
         .cpp_setters = {"set_cu_seqlens(CU_SEQLENS)", "set_d(D)", "set_dt_bias(DT_BIAS)", "set_z(Z)",
                         "set_initial_state(INITIAL_STATE)", "set_output_final_state(output_final_state)",
                         "set_dt_softplus(dt_softplus)", "set_dt_min(dt_min)", "set_dt_max(dt_max)",
                         "set_batch_invariant(batch_invariant)", "set_state_indices(STATE_INDICES)"}},
    .infer = linear::infer,
    .decompose = [](Lowering& op) { linear::lower_forward(op, linear::Method::kGeneral); },
    .specialize =
        [](Lowering& op) {
          if (!linear::is_decode_step(op, linear::kRoles)) return false;
          linear::lower_forward(op, linear::Method::kFused);
          return true;
        },
};

extern const OpDef kMamba2Backward{
    .name = "mamba2_bwd",
    .summary = "The gradients of mamba2. It needs nothing from the forward pass.",
    .inputs = {"X", "DT", "A", "B", "C", "DO", input("CU_SEQLENS").optional(), input("D").optional(),
               input("DT_BIAS").optional(), input("Z").optional(), input("INITIAL_STATE").optional(),
               input("D_FINAL_STATE").optional()},
    .attributes = {attribute<bool>("dt_softplus"), attribute<double>("dt_min"), attribute<double>("dt_max")},
    .outputs = {"DX", "DDT", "DA", "DB", "DC", output("DD").when([](const NodeReader& op) { return op.has("D"); }),
                output("D_DT_BIAS").when([](const NodeReader& op) { return op.has("DT_BIAS"); }),
                output("DZ").when([](const NodeReader& op) { return op.has("Z"); }),
                output("D_INITIAL_STATE").when(linear::has_initial_state)},
    .spellings = {.python = {"mamba2_bwd(x, dt, A, B, C, dO, cu_seqlens=None, D=None, dt_bias=None, z=None, "
                             "initial_state=None, d_final_state=None, dt_softplus=True, dt_min=None, dt_max=None, "
                             "compute_data_type=FLOAT, name)"},
                  .cpp_class = "Mamba2_bwd_attributes",
                  .cpp_calls = {"mamba2_bwd(X, DT, A, B, C, DO)"},
                  .cpp_setters = {"set_cu_seqlens(CU_SEQLENS)", "set_d(D)", "set_dt_bias(DT_BIAS)", "set_z(Z)",
                                  "set_initial_state(INITIAL_STATE)", "set_d_final_state(D_FINAL_STATE)",
                                  "set_dt_softplus(dt_softplus)", "set_dt_min(dt_min)", "set_dt_max(dt_max)"}},
    .infer = linear::infer,
    .decompose = [](Lowering& op) { linear::lower_backward(op, linear::Method::kGeneral); },
    .specialize =
        [](Lowering& op) {
          linear::lower_backward(op, linear::Method::kFused);
          return true;
        },
};

}  // namespace treadle
