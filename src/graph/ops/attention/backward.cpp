// The backward attention op.
#include <algorithm>

#include "graph/derivative.h"
#include "graph/ops/attention/common.h"

namespace treadle {
namespace sdpa {
namespace {

std::optional<Expression> score_gradient(Lowering& op, const Dims& dims) {
  if (!op.has("SCORE_MOD") && !op.has("SCORE_MOD_BPROP")) return std::nullopt;
  const auto [product, score] = score_modification(op);
  const bool is_given = op.has("SCORE_MOD_BPROP");
  const Value outer = is_given ? op.raw("SCORE_MOD_BPROP_ARGUMENT") : op.builder().placeholder(dims, Dtype::kFloat32);
  const Value inner = is_given ? op.raw("SCORE_MOD_BPROP") : outer * derivative(score, product);
  return op.builder().function(dims, {product, outer}, {broadcast(cast(inner, Dtype::kFloat32), dims)});
}

/// Sums `parts` over the axes that the output lacks.
void sum_into(Lowering& op, std::string_view port, const View& parts) {
  const Dims dims = padded_to_rank(op.dims(port), 4);
  op.out(port, reshape(sum(op.builder().load(parts), all_axes(4) & ~spanned_axes(dims)), op.dims(port)));
}

}  // namespace

void infer_backward(Inference& op) {
  infer_common(op);
  for (const char* port : {"O", "dO"}) {
    if (op.has(port)) op.require_dims(port, row_dims(op, op.dims("V").back()));
  }
  for (const char* port : {"Stats", "dStats"}) {
    if (!op.has(port)) continue;
    op.require_dims(port, row_dims(op, 1));
    op.require_type(port, {DataType::FLOAT});
  }
  op.shape_like("dQ", "Q");
  op.shape_like("dK", "K");
  op.shape_like("dV", "V");
  if (op.has("dBias")) {
    if (!op.has("BIAS")) op.fail(Status::ATTRIBUTE_NOT_SET, "{} needs a bias", op.describe("dBias"));
    // It sums over the axes where it has extent 1, which need not be those of the bias.
    op.shape_like("dBias", "BIAS", op.dims("dBias").empty() ? op.dims("BIAS") : op.dims("dBias"));
    op.require_broadcasts_to("dBias", score_dims(op));
  }
  if (op.has("DSINK_TOKEN")) {
    if (!op.has("SINK_TOKEN")) op.fail(Status::ATTRIBUTE_NOT_SET, "{} needs a sink_token", op.describe("DSINK_TOKEN"));
    require_float_output(op, "DSINK_TOKEN", op.dims("SINK_TOKEN"));
  }
  if (op.get_or<int64_t>("max_total_seq_len_q", 0) < 0) {
    op.fail(Status::INVALID_VALUE, "max_total_seq_len_q is {}; it must be at least 0",
            op.get<int64_t>("max_total_seq_len_q"));
  }
}

bool sums_bias_gradient(const NodeReader& op) {
  return op.has("dBias") && padded_to_rank(op.dims("dBias"), 4) != score_dims(op);
}

TokenTensor temporary(Builder& builder, const Dims& dims) {
  return {builder.allocate(Dtype::kFloat32, dims, row_major_strides(dims))};
}

void lower_backward(Lowering& op, const std::shared_ptr<AttentionBackward>& attention) {
  attention->stats = token_input(op, "Stats");
  if (op.has("dStats")) attention->d_stats = token_input(op, "dStats");
  lower_backward(op, attention, {product_of(op, {"ATTN_SCALE"}), product_of(op, {}), product_of(op, {})});
}

void lower_backward(Lowering& op, const std::shared_ptr<AttentionBackward>& attention, const Scales& scales) {
  Builder& builder = op.builder();
  const Dims dims = score_dims(op);
  lower_options(op, *attention, scales);
  attention->score_gradient = score_gradient(op, dims);
  attention->total_queries = dims[kBatchAxis] * dims[kTokenAxis];
  if (attention->q.offsets && op.has("max_total_seq_len_q")) {
    attention->total_queries = std::min(attention->total_queries, op.get<int64_t>("max_total_seq_len_q"));
  }

  const bool sums_bias = sums_bias_gradient(op);
  View bias_parts;
  if (op.has("dBias")) {
    const Dims parts = attention->sums_d_score ? padded_to_rank(op.dims("dBias"), 4) : dims;
    bias_parts = sums_bias ? temporary(builder, parts).view : op.destination("dBias");
    builder.store(builder.constant(0, Dtype::kFloat32), bias_parts);
    attention->d_score = {bias_parts.broadcast_to(dims)};
  }
  if (op.has("DSINK_TOKEN")) attention->d_sink = temporary(builder, row_dims(op, 1));
  if (op.has("Amax_dP")) attention->score_gradient_amax = op.destination("Amax_dP");
  fill_padding(op, "dQ", attention->queries);
  for (const char* port : {"dK", "dV"}) fill_padding(op, port, attention->keys);
  builder.run(attention);
  if (sums_bias) sum_into(op, "dBias", bias_parts);
  if (attention->d_sink) sum_into(op, "DSINK_TOKEN", attention->d_sink->view);
}

std::vector<InputDef> backward_inputs(std::vector<InputDef> own) {
  return with_common_inputs(joined(
      std::move(own), {input("DROPOUT_SCALE_INV").optional(), input("SCORE_MOD_BPROP").callback("attention_score"),
                       input("SCORE_MOD_BPROP_ARGUMENT").optional(), input("dStats").optional()}));
}

std::vector<OutputDef> backward_outputs(const std::vector<OutputDef>& own) {
  return joined(joined({"dQ", "dK", "dV"}, own),
                {output("dBias").given(), output("RNG_DUMP").given(), output("DSINK_TOKEN").given()});
}

std::vector<std::string_view> backward_setters() {
  return with_common_setters({"set_dbias(dBias)", "set_dropout(DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV)",
                              "set_score_mod_bprop(SCORE_MOD_BPROP)", "set_dsink_token(DSINK_TOKEN)",
                              "set_dstats(dStats)"});
}

namespace {

void lower(Lowering& op, bool sums_d_score) {
  const auto attention = std::make_shared<AttentionBackward>();
  attention->sums_d_score = sums_d_score;
  attention->q = token_input(op, "Q");
  attention->k = token_input(op, "K");
  attention->v = token_input(op, "V");
  attention->o = token_input(op, "O");
  attention->d_o = token_input(op, "dO");
  attention->d_q = token_output(op, "dQ");
  attention->d_k = token_output(op, "dK");
  attention->d_v = token_output(op, "dV");
  lower_backward(op, attention);
}

bool specialize(Lowering& op) {
  if (sums_bias_gradient(op)) lower(op, true);
  return sums_bias_gradient(op);
}

const std::string kPythonParameters =
    "(q, k, v, o, dO, stats, attn_scale=None, bias=None, dBias=None, use_alibi_mask: alibi_mask=False, "
    "use_padding_mask: padding_mask=False, seq_len_q=None, seq_len_kv=None, max_total_seq_len_q=None, "
    "max_total_seq_len_kv=None, use_causal_mask: causal_mask=False, "
    "use_causal_mask_bottom_right: causal_mask_bottom_right=False, sliding_window_length=None, "
    "diagonal_alignment=TOP_LEFT, diagonal_band_left_bound: left_bound=None, "
    "diagonal_band_right_bound: right_bound=None, "
    "dropout: (dropout_probability, SEED, OFFSET) | (DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV)=None, "
    "rng_dump=None, use_deterministic_algorithm: deterministic=False, ..., score_mod=None, score_mod_bprop=None, "
    "sink_token=None, dSink_token=None, cu_seq_len_q=None, cu_seq_len_kv=None, " +
    std::string(kSparsePythonOptions) + ", dStats=None, zero_padding=None)";
const std::string kPython = "sdpa_backward" + kPythonParameters;
const std::string kOldPython = "scaled_dot_product_flash_attention_backward" + kPythonParameters;

}  // namespace
}  // namespace sdpa

extern const OpDef kSdpaBackward{
    .name = "sdpa_backward",
    .summary =
        "The gradients of sdpa, from its inputs, its O and Stats, and the same options. Without a score_mod_bprop, the "
        "gradient of the score_mod is derived. See docs/attention.md.",
    .inputs = sdpa::backward_inputs({"Q", "K", "V", "O", "dO", "Stats"}),
    .attributes = sdpa::with_common_attributes({}),
    .outputs = sdpa::backward_outputs({}),
    .spellings = {.python = {sdpa::kPython, sdpa::kOldPython},
                  .cpp_class = "SDPA_backward_attributes",
                  .cpp_calls = {"sdpa_backward(Q, K, V, O, dO, Stats)",
                                "scaled_dot_product_flash_attention_backward(Q, K, V, O, dO, Stats)"},
                  .cpp_setters = sdpa::backward_setters()},
    .check = sdpa::check_common,
    .infer = sdpa::infer_backward,
    .decompose = [](Lowering& op) { sdpa::lower(op, false); },
    .specialize = sdpa::specialize,
};

}  // namespace treadle
