// HSTU attention, which has SiLU in place of the softmax.
#include "graph/ops/attention/common.h"

namespace treadle {
namespace sdpa {
namespace {

void check(const NodeReader& op) {
  check_common(op);
  if (op.has("SINK_TOKEN")) op.fail(Status::INVALID_VALUE, "it has no softmax, so it cannot have a sink_token");
}

Scales scales_of(Lowering& op) {
  return {
      .score = product_of(op, {"ATTN_SCALE"}), .kept = product_of(op, {"OUTPUT_SCALE"}), .output = product_of(op, {})};
}

template <class Pass>
std::shared_ptr<Pass> without_softmax(Lowering& op) {
  const auto attention = std::make_shared<Pass>();
  attention->has_softmax = false;
  attention->q = token_input(op, "Q");
  attention->k = token_input(op, "K");
  attention->v = token_input(op, "V");
  return attention;
}

void infer_hstu(Inference& op) {
  infer_common(op);
  require_scalars(op, {"OUTPUT_SCALE"});
  op.shape_like("O", "Q", row_dims(op, op.dims("V").back()));
}

void infer_hstu_backward(Inference& op) {
  infer_backward(op);
  require_scalars(op, {"OUTPUT_SCALE"});
}

void lower_hstu_backward(Lowering& op, bool sums_d_score) {
  const auto attention = without_softmax<AttentionBackward>(op);
  attention->sums_d_score = sums_d_score;
  attention->o = attention->stats = attention->d_o = token_input(op, "dO");
  attention->d_q = token_output(op, "dQ");
  attention->d_k = token_output(op, "dK");
  attention->d_v = token_output(op, "dV");
  lower_backward(op, attention, scales_of(op));
}

bool specialize_backward(Lowering& op) {
  if (sums_bias_gradient(op)) lower_hstu_backward(op, true);
  return sums_bias_gradient(op);
}

const InputDef kOutputScale = input("OUTPUT_SCALE").optional().or_number();
const std::string kPythonOptions =
    "attn_scale=None, output_scale=None, bias=None, use_padding_mask: padding_mask=False, seq_len_q=None, "
    "seq_len_kv=None, cu_seq_len_q=None, cu_seq_len_kv=None, diagonal_alignment=TOP_LEFT, "
    "diagonal_band_left_bound: left_bound=None, diagonal_band_right_bound: right_bound=None, score_mod=None, "
    "dropout: (dropout_probability, SEED, OFFSET) | (DROPOUT_MASK, DROPOUT_SCALE)=None, " +
    std::string(kSparsePythonOptions);
const std::string kPython = "hstu_attention(q, k, v, " + kPythonOptions +
                            ", paged_attention_k_table: PAGE_TABLE_K=None, paged_attention_v_table: PAGE_TABLE_V=None, "
                            "paged_attention_max_seq_len_kv: max_seq_len_kv=None, ..., "
                            "max_total_seq_len_q=None, max_total_seq_len_kv=None, zero_padding=None, "
                            "use_deterministic_algorithm: deterministic=False)";
const std::string kBackwardPython = "hstu_attention_backward(q, k, v, dO, " + kPythonOptions +
                                    ", dBias=None, max_total_seq_len_q=None, "
                                    "use_deterministic_algorithm: deterministic=False, ..., "
                                    "max_total_seq_len_kv=None, zero_padding=None)";

}  // namespace
}  // namespace sdpa

extern const OpDef kHstuAttention{
    .name = "hstu_attention",
    .summary =
        "output_scale * silu(attn_scale * Q * K^T + bias) * V over the keys that each query sees, with the tensors and "
        "masks of sdpa. See docs/hstu.md.",
    .inputs = sdpa::with_common_inputs(
        {"Q", "K", "V", sdpa::kOutputScale, input("PAGE_TABLE_K").optional(), input("PAGE_TABLE_V").optional()}),
    .attributes = sdpa::with_common_attributes({attribute<int64_t>("max_seq_len_kv")}),
    .outputs = {"O", output("RNG_DUMP").given()},
    .spellings = {.python = {sdpa::kPython},
                  .cpp_class = "HSTU_attributes",
                  .cpp_calls = {"hstu_attention(Q, K, V)"},
                  .cpp_setters = sdpa::with_common_setters({"set_output_scale(OUTPUT_SCALE)",
                                                            "set_paged_attention_k_table(PAGE_TABLE_K)",
                                                            "set_paged_attention_v_table(PAGE_TABLE_V)",
                                                            "set_paged_attention_max_seq_len_kv(max_seq_len_kv)"})},
    .check = sdpa::check,
    .infer = sdpa::infer_hstu,
    .decompose =
        [](Lowering& op) { sdpa::lower_forward(op, sdpa::without_softmax<AttentionForward>(op), sdpa::scales_of(op)); },
};

extern const OpDef kHstuAttentionBackward{
    .name = "hstu_attention_backward",
    .summary = "The gradients of hstu_attention, from its inputs and the same options. See docs/hstu.md.",
    .inputs = sdpa::with_common_inputs({"Q", "K", "V", "dO", sdpa::kOutputScale}),
    .attributes = sdpa::with_common_attributes({}),
    .outputs = {"dQ", "dK", "dV", output("dBias").given(), output("RNG_DUMP").given()},
    .spellings = {.python = {sdpa::kBackwardPython},
                  .cpp_class = "HSTU_backward_attributes",
                  .cpp_calls = {"hstu_attention_backward(Q, K, V, dO)"},
                  .cpp_setters = sdpa::with_common_setters({"set_output_scale(OUTPUT_SCALE)", "set_dbias(dBias)"})},
    .check = sdpa::check,
    .infer = sdpa::infer_hstu_backward,
    .decompose = [](Lowering& op) { sdpa::lower_hstu_backward(op, false); },
    .specialize = sdpa::specialize_backward,
};

}  // namespace treadle
