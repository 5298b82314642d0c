// Attention over listed tokens or blocks of tokens.
#include <cmath>

#include "graph/ops/sparse/lists.h"

namespace treadle {
namespace sparse {
namespace {

int64_t value_features(const NodeReader& op) {
  return op.has("V") ? op.dims("V").back() : bounded(op, "value_features", op.dims("K").back());
}

void infer_inputs(Inference& op) {
  infer_batch(op);
  infer_lists(op);
  if (op.has("V") && op.has("value_features"))
    op.fail(Status::INVALID_VALUE, "v and value_features cannot both be given");
  if (value_features(op) == 0 ||
      value_features(op) > (op.has("V") ? kernels::attention::kMaxLength : op.dims("K").back())) {
    op.fail(kMismatch, "V would have {} features, with {}", value_features(op), op.describe("K"));
  }
  op.require_dims("SINK_TOKEN", {1, op.dims("Q")[kHeadAxis], 1, 1});
}

KeyLists lower_inputs(Lowering& op, Attention& attention, const Batch& batch) {
  const Value k = op.builder().load(op.view("K"));
  const Value v = op.has("V") ? op.raw("V") : slice(k, kFeatureAxis, 0, value_features(op));
  describe_attention(op, attention, batch, op.raw("Q"), k, v);
  if (op.flag("is_causal")) attention.band = kCausal;
  return lists_of(batch, attention.k.heads(), op.raw("INDICES"), input_if_given(op, "COUNTS"),
                  bounded(op, "block_size", 1));
}

void infer_forward(Inference& op) {
  infer_inputs(op);
  op.shape_like("O", "Q", sdpa::row_dims(op, value_features(op)));
  for (const char* port : {"Stats", "Max", "Sum_exp"}) sdpa::require_float_output(op, port, sdpa::row_dims(op, 1));
}

void decompose_forward(Lowering& op) {
  const Batch batch = Batch::of(op);
  const auto anchor = std::make_shared<ListedForward>();
  AttentionForward& attention = anchor->attention;
  anchor->lists = lower_inputs(op, attention, batch);
  if (op.has("SINK_TOKEN")) attention.sink = op.builder().stored(cast(op.raw("SINK_TOKEN"), Dtype::kFloat32));
  attention.o = batch.queries.result(op.builder(), sdpa::real_destination(op, "O"));
  if (op.has("Stats")) attention.stats = batch.queries.result(op.builder(), op.destination("Stats"), -INFINITY);
  if (op.has("Max")) attention.score_max = batch.queries.result(op.builder(), op.destination("Max"), -INFINITY);
  if (op.has("Sum_exp")) attention.score_sum_exp = batch.queries.result(op.builder(), op.destination("Sum_exp"));
  op.builder().run(anchor);
}

void infer_backward(Inference& op) {
  infer_inputs(op);
  require_real(op, {"O", "dO"});
  for (const char* port : {"O", "dO"}) op.require_dims(port, sdpa::row_dims(op, value_features(op)));
  op.require_dims("Stats", sdpa::row_dims(op, 1));
  op.require_type("Stats", {DataType::FLOAT});
  op.shape_like("dQ", "Q");
  op.shape_like("dK", "K");
  if (op.has("V")) op.shape_like("dV", "V");
  if (op.has("SINK_TOKEN")) sdpa::require_float_output(op, "DSINK_TOKEN", op.dims("SINK_TOKEN"));
}

void decompose_backward(Lowering& op) {
  const Batch batch = Batch::of(op);
  const auto anchor = std::make_shared<ListedBackward>();
  const Value deltas = deltas_of(op.raw("dO"), op.raw("O"));
  anchor->lists = lower_inputs(op, anchor->attention, batch);
  anchor->row_terms = batch.queries.of(op.raw("Stats"));
  anchor->d_o = batch.queries.of(op.raw("dO"));
  anchor->deltas = batch.queries.of(deltas);
  anchor->d_q = batch.queries.result(op.builder(), sdpa::real_destination(op, "dQ"));
  anchor->d_k = batch.keys.result(op.builder(), sdpa::real_destination(op, "dK"));
  if (op.has("V")) anchor->d_v = batch.keys.result(op.builder(), sdpa::real_destination(op, "dV"));
  anchor->total_keys = batch.keys.tokens;
  op.builder().run(anchor);
  if (!op.has("SINK_TOKEN")) return;
  const Value sink = cast(op.raw("SINK_TOKEN"), Dtype::kFloat32);
  const Value stats = op.raw("Stats");  // With a finite sink, only those of tokens in no sequence are -inf.
  const Value shares = select(equal(sink, -INFINITY) || equal(stats, -INFINITY), 0, exp(sink - stats) * deltas);
  op.out("DSINK_TOKEN", -sum(shares, axis_bit(kBatchAxis) | axis_bit(kTokenAxis)));
}

std::vector<InputDef> inputs(const std::vector<InputDef>& own) {
  return with_batch_inputs(sdpa::joined(
      {"Q", "K", input("V").optional(), "INDICES", input("COUNTS").optional(), input("SINK_TOKEN").optional()}, own));
}

std::vector<AttributeDef> attributes(const std::vector<AttributeDef>& own) {
  return with_batch_attributes(sdpa::joined(
      {attribute<int64_t>("block_size"), attribute<int64_t>("value_features"), attribute<bool>("is_causal")}, own));
}

std::vector<std::string_view> setters(const std::vector<std::string_view>& own) {
  return with_batch_setters(
      sdpa::joined({"set_counts(COUNTS)", "set_block_size(block_size)", "set_value_features(value_features)",
                    "set_is_causal(is_causal)", "set_sink_token(SINK_TOKEN)"},
                   own));
}

constexpr std::string_view kOptions =
    "counts=None, block_size=1, value_features=None, is_causal=False, sink_token=None";
const std::string kForwardPython = with_batch_parameters(
    format("sparse_attention(q, k, v=None, indices, {}, generate_stats=False, score_max: Max=None, "
           "score_sum_exp: Sum_exp=None, page_table=None",
           kOptions));
const std::string kBackwardPython =
    with_batch_parameters(format("sparse_attention_backward(q, k, v=None, indices, o, dO, stats, {}", kOptions));

}  // namespace
}  // namespace sparse

extern const OpDef kSparseAttention{
    .name = "sparse_attention",
    .summary =
        "Attention in which each query has its own list of keys for each head of K: INDICES [B, Hk or 1, Sq, n] names "
        "blocks of block_size tokens. An entry that is negative, outside the sequence or past COUNTS [B, Hk or 1, Sq, "
        "1] is masked. Without V, the values are the first value_features of K. See docs/listed_attention.md.",
    .inputs = sparse::inputs({input("PAGE_TABLE").optional()}),
    .attributes = sparse::attributes({attribute<bool>("generate_stats")}),
    .outputs = {"O", output("Stats").when([](const NodeReader& op) { return op.flag("generate_stats"); }),
                output("Max").given(), output("Sum_exp").given()},
    .spellings = {.python = {sparse::kForwardPython},
                  .cpp_class = "Sparse_attention_attributes",
                  .cpp_calls = {"sparse_attention(Q, K, V, INDICES)"},
                  .cpp_setters = sparse::setters({"set_generate_stats(generate_stats)", "set_score_max(Max)",
                                                  "set_score_sum_exp(Sum_exp)", "set_page_table(PAGE_TABLE)"})},
    .infer = sparse::infer_forward,
    .decompose = sparse::decompose_forward,
};

extern const OpDef kSparseAttentionBackward{
    .name = "sparse_attention_backward",
    .summary = "The gradients of sparse_attention. Without V, dK includes the gradient of the values.",
    .inputs = sparse::inputs({"O", "dO", "Stats"}),
    .attributes = sparse::attributes({}),
    .outputs = {"dQ", "dK", output("dV").when([](const NodeReader& op) { return op.has("V"); }),
                output("DSINK_TOKEN").when([](const NodeReader& op) { return op.has("SINK_TOKEN"); })},
    .spellings = {.python = {sparse::kBackwardPython},
                  .cpp_class = "Sparse_attention_backward_attributes",
                  .cpp_calls = {"sparse_attention_backward(Q, K, V, INDICES, O, dO, Stats)"},
                  .cpp_setters = sparse::setters({})},
    .infer = sparse::infer_backward,
    .decompose = sparse::decompose_backward,
};

}  // namespace treadle
