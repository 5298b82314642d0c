// The forward attention ops.
#include "graph/ops/attention/common.h"

namespace treadle {
namespace sdpa {

namespace {

bool generates_stats(const NodeReader& op) { return op.get_or("generate_stats", !op.get_or("is_inference", true)); }

}  // namespace

void check_forward(const NodeReader& op) {
  check_common(op);
  if (op.has("generate_stats") && op.has("is_inference")) {
    op.fail(Status::INVALID_VALUE, "generate_stats and is_inference cannot both be given");
  }
}

/// Bf16 has the range of a log-sum-exp, which fp16 lacks, though it is too coarse for the backward pass.
bool has_rounded_stats(const NodeReader& op) {
  return op.has("Stats") && op.tensor("Stats").data_type == DataType::BFLOAT16 && !op.tensor("Stats").ragged_offset;
}

void infer_forward(Inference& op) {
  if (!op.has("generate_stats") && !op.has("is_inference")) {
    op.fail(Status::ATTRIBUTE_NOT_SET, "generate_stats must be given: true for training, false for inference");
  }
  infer_common(op);
  op.shape_like("O", "Q", row_dims(op, op.dims("V").back()));
  has_rounded_stats(op) ? op.require_dims("Stats", row_dims(op, 1))
                        : require_float_output(op, "Stats", row_dims(op, 1));
  for (const char* port : {"Max", "Sum_exp"}) require_float_output(op, port, row_dims(op, 1));
  for (const char* port : {"Amax_S", "Amax_O"}) require_float_output(op, port, {1, 1, 1, 1});
  require_scalars(op, {"DESCALE_Q", "DESCALE_K", "DESCALE_V", "DESCALE_S", "SCALE_S", "SCALE_O"});
  if (op.has("BLOCK_MASK")) {
    using kernels::attention::kMaskBlock;
    const Dims scores = score_dims(op);
    op.require_type("BLOCK_MASK", {DataType::UINT8});
    op.require_dims("BLOCK_MASK", {scores[kBatchAxis], scores[kHeadAxis], ceil_div(scores[kTokenAxis], kMaskBlock),
                                   ceil_div(scores.back(), 8 * kMaskBlock)});
  }
}

void lower_forward(Lowering& op, const std::shared_ptr<AttentionForward>& attention, const Scales& scales) {
  lower_options(op, *attention, scales);
  if (op.has("BLOCK_MASK")) attention->block_mask = op.view("BLOCK_MASK");
  attention->o = token_output(op, "O");
  const Dims rows = row_dims(op, 1);
  attention->stats = has_rounded_stats(op)
                         ? TokenTensor{op.builder().allocate(Dtype::kFloat32, rows, row_major_strides(rows))}
                         : optional_token_output(op, "Stats");
  attention->score_max = optional_token_output(op, "Max");
  attention->score_sum_exp = optional_token_output(op, "Sum_exp");
  attention->stats_use_log2 = op.flag("stats_use_log2");
  if (op.has("Amax_S")) attention->probability_amax = op.destination("Amax_S");
  if (op.has("Amax_O")) attention->output_amax = op.destination("Amax_O");
  fill_padding(op, "O", attention->queries);
  fill_padding(op, "Stats", attention->queries);
  op.builder().run(attention);
  if (has_rounded_stats(op)) op.out("Stats", op.builder().load(attention->stats->view));
}

std::vector<InputDef> forward_inputs(std::vector<InputDef> own) {
  return with_common_inputs(joined(std::move(own), {input("BLOCK_MASK").optional(), input("PAGE_TABLE_K").optional(),
                                                    input("PAGE_TABLE_V").optional()}));
}

std::vector<AttributeDef> forward_attributes() {
  return with_common_attributes({attribute<bool>("generate_stats"), attribute<bool>("is_inference"),
                                 attribute<int64_t>("max_seq_len_kv"), attribute<bool>("stats_use_log2"),
                                 attribute<AttentionImplementation_t>("implementation"),
                                 attribute<bool>("unfuse_fma")});
}

std::vector<OutputDef> forward_outputs(const std::vector<OutputDef>& own) {
  return joined(joined({"O", output("Stats").when(generates_stats)}, own),
                {output("Max").given(), output("Sum_exp").given(), output("RNG_DUMP").given()});
}

namespace {

void decompose(Lowering& op) {
  const auto attention = std::make_shared<AttentionForward>();
  attention->q = token_input(op, "Q");
  attention->k = token_input(op, "K");
  attention->v = token_input(op, "V");
  lower_forward(op, attention,
                {.score = product_of(op, {"ATTN_SCALE", "DESCALE_Q", "DESCALE_K"}),
                 .kept = product_of(op, {"SCALE_S", "DESCALE_S", "DESCALE_V"}),
                 .output = product_of(op, {"SCALE_O"})});
}

const std::string kPythonParameters =
    "(q, k, v, is_inference=None, attn_scale=None, bias=None, block_mask=None, use_alibi_mask: alibi_mask=False, "
    "use_padding_mask: padding_mask=False, seq_len_q=None, seq_len_kv=None, use_causal_mask: causal_mask=False, "
    "use_causal_mask_bottom_right: causal_mask_bottom_right=False, sliding_window_length=None, "
    "diagonal_alignment=TOP_LEFT, diagonal_band_left_bound: left_bound=None, "
    "diagonal_band_right_bound: right_bound=None, "
    "dropout: (dropout_probability, SEED, OFFSET) | (DROPOUT_MASK, DROPOUT_SCALE)=None, rng_dump=None, "
    "paged_attention_k_table: PAGE_TABLE_K=None, paged_attention_v_table: PAGE_TABLE_V=None, "
    "paged_attention_max_seq_len_kv: max_seq_len_kv=None, ..., score_mod=None, generate_stats=None, "
    "implementation=AUTO, score_max: Max=None, score_sum_exp: Sum_exp=None, sink_token=None, unfuse_fma=False, "
    "cu_seq_len_q=None, cu_seq_len_kv=None, max_total_seq_len_q=None, max_total_seq_len_kv=None, "
    "stats_use_log2=False, " +
    std::string(kSparsePythonOptions) + ", zero_padding=None, use_deterministic_algorithm: deterministic=False)";
const std::string kPython = "sdpa" + kPythonParameters;
const std::string kOldPython = "scaled_dot_product_flash_attention" + kPythonParameters;

}  // namespace
}  // namespace sdpa

extern const OpDef kSdpa{
    .name = "sdpa",
    .summary =
        "softmax(attn_scale * Q * K^T) * V, for Q [B, Hq, Sq, D], K [B, Hk, Skv, D] and V [B, Hv, Skv, Dv]. Stats is "
        "the logarithm of each row's sum of exponentials, which sdpa_backward needs. See docs/attention.md.",
    .inputs = sdpa::forward_inputs({"Q", "K", "V"}),
    .attributes = sdpa::forward_attributes(),
    .outputs = sdpa::forward_outputs({}),
    .spellings = {.python = {sdpa::kPython, sdpa::kOldPython},
                  .cpp_class = "SDPA_attributes",
                  .cpp_calls = {"sdpa(Q, K, V)", "scaled_dot_product_flash_attention(Q, K, V)"},
                  .cpp_setters = sdpa::with_common_setters(
                      {"set_generate_stats(generate_stats)",
                       "set_is_inference(bool value) { set_generate_stats(!value); }",
                       "set_dropout(DROPOUT_MASK, DROPOUT_SCALE)", "set_block_mask(BLOCK_MASK)", "set_logit_max(Max)",
                       "set_score_max(Max)", "set_score_sum_exp(Sum_exp)", "set_stats_use_log2(stats_use_log2)",
                       "set_paged_attention_k_table(PAGE_TABLE_K)", "set_paged_attention_v_table(PAGE_TABLE_V)",
                       "set_paged_attention_max_seq_len_kv(max_seq_len_kv)", "set_implementation(implementation)",
                       "set_unfuse_fma(unfuse_fma)"})},
    .check = sdpa::check_forward,
    .infer = sdpa::infer_forward,
    .decompose = sdpa::decompose,
};

extern const OpDef kSdpaFp8{
    .name = "sdpa_fp8",
    .summary =
        "sdpa on fp8 tensors with one scale each: a real value is the stored one times its descale, and O is stored "
        "times scale_o. Amax_S is the largest probability and Amax_O the largest real magnitude in O.",
    .inputs =
        sdpa::forward_inputs({"Q", "K", "V", "DESCALE_Q", "DESCALE_K", "DESCALE_V", "DESCALE_S", "SCALE_S", "SCALE_O"}),
    .attributes = sdpa::forward_attributes(),
    .outputs = sdpa::forward_outputs({"Amax_S", "Amax_O"}),
    .spellings =
        {.python =
             {"sdpa_fp8(q, k, v, descale_q, descale_k, descale_v, descale_s, scale_s, scale_o, is_inference=None, "
              "attn_scale=None, bias=None, use_alibi_mask: alibi_mask=False, use_padding_mask: padding_mask=False, "
              "seq_len_q=None, seq_len_kv=None, use_causal_mask: causal_mask=False, "
              "use_causal_mask_bottom_right: causal_mask_bottom_right=False, "
              "sliding_window: sliding_window_length=None, diagonal_alignment=TOP_LEFT, left_bound=None, "
              "right_bound=None, dropout: (dropout_probability, SEED, OFFSET) | (DROPOUT_MASK, DROPOUT_SCALE)=None, "
              "rng_dump=None, paged_attention_k_table: PAGE_TABLE_K=None, "
              "paged_attention_v_table: PAGE_TABLE_V=None, paged_attention_max_seq_len_kv: max_seq_len_kv=None, "
              "..., fn: SCORE_MOD=None, generate_stats=None, score_max: Max=None, score_sum_exp: Sum_exp=None, "
              "sink_token=None, cu_seq_len_q=None, cu_seq_len_kv=None, use_deterministic_algorithm: "
              "deterministic=False)"},
         .cpp_class = "SDPA_fp8_attributes = SDPA_attributes",
         .cpp_calls = {"sdpa_fp8(Q, K, V, DESCALE_Q, DESCALE_K, DESCALE_V, DESCALE_S, SCALE_S, SCALE_O)"}},
    .check = sdpa::check_forward,
    .infer = sdpa::infer_forward,
    .decompose = sdpa::decompose,
};

}  // namespace treadle
