// Gated delta net, and Kimi delta attention, which differs in having a decay for each feature of the keys.
#include <cmath>

#include "graph/ops/linear_attention/layer.h"

namespace treadle::linear {
namespace {

constexpr Roles kRoles{"Q", "K", "V"};
constexpr double kDefaultGateLowerBound = -5;

bool is_kimi(const NodeReader& op) { return op.node().op->name.starts_with("kda"); }
bool has_safe_gate(const NodeReader& op) { return op.flag("safe_gate"); }
bool has_checkpoints(const NodeReader& op) { return op.get_or<int64_t>("checkpoint_every_n_tokens", 0) != 0; }

void check(const NodeReader& op) {
  if (op.has("A_LOG") != has_safe_gate(op) || op.has("DT_BIAS") != has_safe_gate(op))
    op.fail(Status::INVALID_VALUE, "safe_gate, a_log and dt_bias go together: give all three or none");
  if (op.flag("allow_neg_eigval") && !op.flag("use_beta_sigmoid"))
    op.fail(Status::INVALID_VALUE, "allow_neg_eigval doubles the sigmoid of beta, so it needs use_beta_sigmoid");
  if (has_checkpoints(op)) {
    op.fail(Status::GRAPH_NOT_SUPPORTED,
            "checkpoint_every_n_tokens must be 0: the backward pass finds the states that it needs by itself");
  }
}

void infer(Inference& op) {
  const Sizes sizes = Sizes::infer(op, kRoles);
  const Dims gate = is_kimi(op) ? Dims{sizes.heads, sizes.key_size} : Dims{sizes.heads};
  require_reals(op, "G", sizes.for_tokens(gate));
  require_reals(op, "BETA", sizes.for_tokens({sizes.heads}));
  require_reals(op, "A_LOG", {sizes.heads});
  require_reals(op, "DT_BIAS", gate);
  infer_gradients(op, {{"DQ", "Q"},
                       {"DK", "K"},
                       {"DV", "V"},
                       {"DG", "G"},
                       {"DBETA", "BETA"},
                       {"D_A_LOG", "A_LOG"},
                       {"D_DT_BIAS", "DT_BIAS"}});
}

/// A function of an input, with its derivatives by that input and by A_LOG. They are absent for the identity.
struct Gate {
  Value value, slope, by_a_log;
};

Gate log_decay_of(Lowering& op, Layer& layer) {
  if (!has_safe_gate(op)) return {layer.real_tokens("G")};
  const Value rate = exp(layer.parameter("A_LOG"));
  const Value x = layer.real_tokens("G") + layer.parameter("DT_BIAS");
  if (!is_kimi(op)) {
    const Value value = -rate * softplus(x);
    return {value, -rate * sigmoid(x), value};
  }
  const Value opening = sigmoid(rate * x);
  const Value value = opening * op.number(op.get_or("gate_lower_bound", kDefaultGateLowerBound));
  const Value slope = value * (1 - opening) * rate;
  return {value, slope, slope * x};
}

Gate strength_of(Lowering& op, Layer& layer) {
  if (!op.flag("use_beta_sigmoid")) return {layer.real_tokens("BETA")};
  const Value opening = sigmoid(layer.real_tokens("BETA"));
  const Value value = op.flag("allow_neg_eigval") ? 2 * opening : opening;
  return {value, value * (1 - opening)};
}

Operands operands_of(Lowering& op, Layer& layer, const Gate& log_decay, const Gate& strength) {
  return {.q = layer.tokens("Q"),
          .k = layer.tokens("K"),
          .v = layer.tokens("V"),
          .log_decay = log_decay.value,
          .strength = strength.value,
          .scale = op.get_or("scale", 1 / std::sqrt(static_cast<double>(layer.key_size))),
          .erases = true,
          .normalizes = op.flag("use_qk_l2norm")};
}

void lower_forward(Lowering& op, Method method) {
  Layer layer(op, kRoles);
  const Gate log_decay = log_decay_of(op, layer), strength = strength_of(op, layer);
  layer.out_tokens("O", layer.attend(operands_of(op, layer, log_decay, strength), op.tensor("O").dtype, method));
}

void lower_backward(Lowering& op, Method method) {
  Layer layer(op, kRoles);
  const Gate log_decay = log_decay_of(op, layer), strength = strength_of(op, layer);
  const Gradients d = layer.gradients(operands_of(op, layer, log_decay, strength), layer.tokens("DO"), method);
  const auto through = [&](const Gate& gate, Value gradient) {
    return gate.slope ? layer.masked(gradient * gate.slope) : gradient;
  };
  layer.out_tokens("DQ", d.q);
  layer.out_tokens("DK", d.k);
  layer.out_tokens("DV", d.v);
  layer.out_tokens("DG", through(log_decay, d.log_decay));
  layer.out_tokens("DBETA", through(strength, d.strength));
  if (!has_safe_gate(op)) return;
  layer.out_parameter("D_A_LOG", d.log_decay * log_decay.by_a_log);
  layer.out_parameter("D_DT_BIAS", d.log_decay * log_decay.slope);
}

/// `own` are the attributes, and their setters, beside those that all four ops have.
OpDef delta_op(OpDef op, std::initializer_list<std::pair<AttributeDef, std::string_view>> own) {
  op.inputs.insert(op.inputs.begin(), {"Q", "K", "V", "G", "BETA"});
  for (const char* port : {"CU_SEQLENS", "INITIAL_STATE", "A_LOG", "DT_BIAS"})
    op.inputs.push_back(input(port).optional());
  op.attributes = {attribute<double>("scale"),          attribute<bool>("use_qk_l2norm"),
                   attribute<bool>("batch_invariant"),  attribute<bool>("use_beta_sigmoid"),
                   attribute<bool>("allow_neg_eigval"), attribute<bool>("safe_gate")};
  auto& setters = op.spellings.cpp_setters;
  setters.insert(setters.end(), {"set_cu_seqlens(CU_SEQLENS)", "set_initial_state(INITIAL_STATE)", "set_a_log(A_LOG)",
                                 "set_dt_bias(DT_BIAS)", "set_scale(scale)", "set_use_qk_l2norm(use_qk_l2norm)",
                                 "set_batch_invariant(batch_invariant)", "set_use_beta_sigmoid(use_beta_sigmoid)",
                                 "set_allow_neg_eigval(allow_neg_eigval)", "set_safe_gate(safe_gate)"});
  for (const auto& [definition, setter] : own) {
    op.attributes.push_back(definition);
    setters.push_back(setter);
  }
  op.check = check;
  op.infer = infer;
  return op;
}

OpDef forward_op(OpDef op, std::initializer_list<std::pair<AttributeDef, std::string_view>> own) {
  op = delta_op(std::move(op), own);
  op.attributes.insert(op.attributes.end(),
                       {attribute<bool>("output_final_state"), attribute<int64_t>("checkpoint_every_n_tokens")});
  op.inputs.push_back(input("STATE_INDICES").optional());
  auto& setters = op.spellings.cpp_setters;
  setters.insert(setters.end(), {"set_output_final_state(output_final_state)", "set_state_indices(STATE_INDICES)"});
  op.outputs = {"O", output("FINAL_STATE").when(wants_final_state), output("STATE_CHECKPOINTS").when(has_checkpoints)};
  op.decompose = [](Lowering& node) { lower_forward(node, Method::kGeneral); };
  op.specialize = [](Lowering& node) {
    if (!is_decode_step(node, kRoles)) return false;
    lower_forward(node, Method::kFused);
    return true;
  };
  return op;
}

OpDef backward_op(OpDef op, std::initializer_list<std::pair<AttributeDef, std::string_view>> own) {
  op.inputs = {"DO", input("D_FINAL_STATE").optional()};
  op.spellings.cpp_setters = {"set_d_final_state(D_FINAL_STATE)"};
  op.outputs = {"DQ",
                "DK",
                "DV",
                "DG",
                "DBETA",
                output("D_INITIAL_STATE").when(has_initial_state),
                output("D_A_LOG").when(has_safe_gate),
                output("D_DT_BIAS").when(has_safe_gate)};
  op.decompose = [](Lowering& node) { lower_backward(node, Method::kGeneral); };
  op.specialize = [](Lowering& node) {
    lower_backward(node, Method::kFused);
    return true;
  };
  return delta_op(std::move(op), own);
}

constexpr std::pair<AttributeDef, std::string_view> kGateLowerBound{attribute<double>("gate_lower_bound"),
                                                                    "set_gate_lower_bound(gate_lower_bound)"};

}  // namespace
}  // namespace treadle::linear

namespace treadle {

#define TREADLE_FORWARD_PARAMETERS                                                                 \
  "q, k, v, g, beta, cu_seqlens=None, initial_state=None, a_log=None, dt_bias=None, scale=None, "  \
  "output_final_state=False, use_qk_l2norm=False, batch_invariant=False, use_beta_sigmoid=False, " \
  "allow_neg_eigval=False, safe_gate=False, checkpoint_every_n_tokens=0, state_indices=None, "
#define TREADLE_BACKWARD_PARAMETERS                                                                           \
  "q, k, v, g, beta, dO, cu_seqlens=None, initial_state=None, d_final_state=None, a_log=None, dt_bias=None, " \
  "scale=None, use_qk_l2norm=False, batch_invariant=False, use_beta_sigmoid=False, allow_neg_eigval=False, "  \
  "safe_gate=False, "

extern const OpDef kGatedDeltaNet = linear::forward_op(
    {.name = "gdn",
     .summary =
         "Gated delta net. Each sequence and head has a state S [V, K]. A token does S *= exp(g), then S += beta (v - "
         "S k) k^T, and gives o = scale S q. Q, K and V are [batch, tokens, heads, size], or packed by CU_SEQLENS; G "
         "and BETA lack the last axis. safe_gate takes -exp(A_LOG) softplus(G + DT_BIAS) for g.",
     .spellings = {.python = {"gdn(" TREADLE_FORWARD_PARAMETERS "compute_data_type=FLOAT, name)"},
                   .cpp_class = "Gdn_attributes",
                   .cpp_calls = {"gdn(Q, K, V, G, BETA)"}}},
    {});

extern const OpDef kGatedDeltaNetBackward = linear::backward_op(
    {.name = "gdn_bwd",
     .summary = "The gradients of gdn. It needs nothing from the forward pass.",
     .spellings = {.python = {"gdn_bwd(" TREADLE_BACKWARD_PARAMETERS "compute_data_type=FLOAT, name)"},
                   .cpp_class = "Gdn_bwd_attributes",
                   .cpp_calls = {"gdn_bwd(Q, K, V, G, BETA, DO)"}}},
    {});

extern const OpDef kKimiDeltaAttention = linear::forward_op(
    {.name = "kda",
     .summary =
         "Kimi delta attention: gdn with a decay for each feature of the keys, so G has that axis too. safe_gate "
         "takes gate_lower_bound sigmoid(exp(A_LOG) (G + DT_BIAS)) for g; the bound is -5 unless given.",
     .spellings = {.python = {"kda(" TREADLE_FORWARD_PARAMETERS
                              "gate_lower_bound=None, compute_data_type=FLOAT, name)"},
                   .cpp_class = "Kda_attributes",
                   .cpp_calls = {"kda(Q, K, V, G, BETA)"}}},
    {linear::kGateLowerBound});

extern const OpDef kKimiDeltaAttentionBackward =
    linear::backward_op({.name = "kda_bwd",
                         .summary = "The gradients of kda. It needs nothing from the forward pass.",
                         .spellings = {.python = {"kda_bwd(" TREADLE_BACKWARD_PARAMETERS
                                                  "gate_lower_bound=None, compute_data_type=FLOAT, name)"},
                                       .cpp_class = "Kda_bwd_attributes",
                                       .cpp_calls = {"kda_bwd(Q, K, V, G, BETA, DO)"}}},
                        {linear::kGateLowerBound});

#undef TREADLE_FORWARD_PARAMETERS
#undef TREADLE_BACKWARD_PARAMETERS

}  // namespace treadle
