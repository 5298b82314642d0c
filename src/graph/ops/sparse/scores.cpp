// Scores by which keys are chosen: the indexer's, and the attention that keys got, which trains it.
#include <cmath>

#include "graph/ops/sparse/passes.h"

namespace treadle {
namespace sparse {
namespace {

/// The port of the row terms.
std::string_view terms_port(const NodeReader& op) { return op.has("WEIGHTS") ? "WEIGHTS" : "Stats"; }

void infer_terms(Inference& op) {
  infer_batch(op);
  require_real(op, {"WEIGHTS", "Stats"});
  op.require_dims(terms_port(op), sdpa::row_dims(op, 1));
}

/// Returns the dims of the scores.
Dims infer_inputs(Inference& op) {
  infer_terms(op);
  if (bounded(op, "causal_ratio", 0, 0) > 1 && op.has("INDICES"))
    op.fail(Status::INVALID_VALUE, "with indices, causal_ratio must be 0 or 1");
  return list_dims(op, infer_lists(op));
}

/// A key stands for `ratio` positions. The last query is at the last position, and sees the keys that have ended.
Value causal_counts(Builder& builder, const Batch& batch, int64_t ratio) {
  const Value step = builder.integer_parameter(ratio, Dtype::kInt32);
  const Value later = batch.queries.for_tokens(batch.queries.length(builder)) - 1 - batch.queries.place(builder);
  return batch.queries.for_tokens(batch.keys.length(builder)) - (later + step - 1) / step;
}

void lower_inputs(Lowering& op, ListedWithTerms& anchor, const Batch& batch) {
  describe_attention(op, anchor.attention, batch, op.raw("Q"), op.raw("K"), op.raw("K"));
  Value counts = input_if_given(op, "COUNTS");
  const int64_t ratio = bounded(op, "causal_ratio", 0, 0);
  if (ratio == 1) anchor.attention.band = kCausal;
  if (ratio > 1) {
    const Value causal = causal_counts(op.builder(), batch, ratio);
    counts = counts ? minimum(counts, causal) : causal;
  }
  anchor.lists = lists_of(batch, anchor.attention.k.heads(), input_if_given(op, "INDICES"), counts);
  anchor.weighting = op.has("WEIGHTS") ? Weighting::kIndexer : Weighting::kSoftmax;
  anchor.row_terms = batch.queries.of(cast(op.raw(terms_port(op)), Dtype::kFloat32));
}

void infer_scores(Inference& op) { sdpa::require_float_output(op, "SCORES", infer_inputs(op)); }

void decompose_scores(Lowering& op) {
  const Batch batch = Batch::of(op);
  const auto anchor = std::make_shared<ListedScores>();
  lower_inputs(op, *anchor, batch);
  anchor->scores = batch.queries.result(op.builder(), sdpa::real_destination(op, "SCORES"),
                                        anchor->weighting == Weighting::kIndexer ? -INFINITY : 0);
  op.builder().run(anchor);
}

void infer_choice(Inference& op) {
  infer_terms(op);
  bounded(op, "causal_ratio", 0, 0);
  bounded(op, "queries_per_pass", 1);
  op.require_rank("COUNTS", 4, 4);
  op.require_type("COUNTS", {DataType::INT32, DataType::INT64});
  op.require_broadcasts_to("COUNTS", list_dims(op, 1));
  infer_chosen(op, list_dims(op, 1), DataType::FLOAT);
}

void decompose_choice(Lowering& op) {
  Builder& builder = op.builder();
  const Batch batch = Batch::of(op);
  Value counts = select(batch.queries.is_used(builder), batch.queries.for_tokens(batch.keys.length(builder)), 0);
  if (const int64_t ratio = bounded(op, "causal_ratio", 0, 0); ratio > 0)
    counts = minimum(counts, causal_counts(builder, batch, ratio));
  if (op.has("COUNTS")) counts = minimum(counts, cast(op.raw("COUNTS"), Dtype::kInt32));
  counts = builder.load(builder.stored(counts));
  const Value weights = builder.load(builder.stored(cast(op.raw("WEIGHTS"), Dtype::kFloat32)));
  const Chosen chosen = choose_in_passes(op, batch, [&](const Pass& pass) {
    const Value scores =
        pass.scores(batch.keys, op.raw("K"), Weighting::kIndexer, weights, counts, batch.keys.lengths.capacity);
    return top_k(scores, op.get<int64_t>("k"), pass.part_of(counts), op.has("VALUES"));
  });
  op.out("INDICES", chosen.indices);
  op.out("VALUES", chosen.values);
}

void infer_backward(Inference& op) {
  require_real(op, {"dSCORES"});
  op.require_dims("dSCORES", infer_inputs(op));
  op.shape_like("dQ", "Q");
  op.shape_like("dK", "K");
  op.shape_like("dWEIGHTS", "WEIGHTS");
}

void decompose_backward(Lowering& op) {
  Builder& builder = op.builder();
  const Batch batch = Batch::of(op);
  const auto anchor = std::make_shared<ListedBackward>();
  const View d_weights = temporary(builder, Dtype::kFloat32, op.dims("WEIGHTS"));
  lower_inputs(op, *anchor, batch);
  anchor->d_scores = batch.queries.of(cast(op.raw("dSCORES"), Dtype::kFloat32));
  anchor->d_row_terms = batch.queries.result(builder, d_weights);
  anchor->d_q = batch.queries.result(builder, sdpa::real_destination(op, "dQ"));
  anchor->d_k = batch.keys.result(builder, sdpa::real_destination(op, "dK"));
  anchor->total_keys = batch.keys.tokens;
  builder.run(anchor);
  op.out("dWEIGHTS", builder.load(d_weights));
}

std::vector<InputDef> inputs(const std::vector<InputDef>& own) {
  return with_batch_inputs(sdpa::joined({"Q", "K", input("INDICES").optional(), input("COUNTS").optional()}, own));
}

std::vector<std::string_view> setters(const std::vector<std::string_view>& own) {
  return with_batch_setters(
      sdpa::joined({"set_indices(INDICES)", "set_counts(COUNTS)", "set_causal_ratio(causal_ratio)"}, own));
}

std::string python(std::string_view head, std::string_view tail = "") {
  return with_batch_parameters(format("{}, indices=None, counts=None, causal_ratio=0{}", head, tail));
}

const std::string kIndexerPython = python("indexer_scores(q, k, weights", ", page_table=None");
const std::string kChoicePython = with_batch_parameters(
    "indexer_top_k(q, k: K, weights, top_k: k, counts=None, causal_ratio=0, page_table=None, generate_values=False, "
    "queries_per_pass=None");
const std::string kBackwardPython = python("indexer_scores_backward(q, k, weights, d_scores: dSCORES");
const std::string kImportancePython = python("key_importance(q, k, stats", ", page_table=None");

}  // namespace
}  // namespace sparse

extern const OpDef kIndexerScores{
    .name = "indexer_scores",
    .summary =
        "For each query and key, the sum of WEIGHTS[h] * relu(attn_scale * Q[h] . K) over the query heads h of the "
        "key's head, in fp32. SCORES is [B, Hk, Sq, Skv], or with INDICES has one entry for each of those. Masked "
        "entries are -inf. With a causal_ratio, each key stands for so many positions, and a query sees those that "
        "have ended.",
    .inputs = sparse::inputs({"WEIGHTS", input("PAGE_TABLE").optional()}),
    .attributes = sparse::with_batch_attributes({attribute<int64_t>("causal_ratio")}),
    .outputs = {"SCORES"},
    .spellings = {.python = {sparse::kIndexerPython},
                  .cpp_class = "Indexer_scores_attributes",
                  .cpp_calls = {"indexer_scores(Q, K, WEIGHTS)"},
                  .cpp_setters = sparse::setters({"set_page_table(PAGE_TABLE)"})},
    .infer = sparse::infer_scores,
    .decompose = sparse::decompose_scores,
};

extern const OpDef kIndexerTopK{
    .name = "indexer_top_k",
    .summary =
        "top_k of indexer_scores, with INDICES [B, Hk, Sq, k]. It stores the scores of only queries_per_pass tokens at "
        "a time: by default, as many as fit in the size of Q or in 256 MB.",
    .inputs =
        sparse::with_batch_inputs({"Q", "K", "WEIGHTS", input("COUNTS").optional(), input("PAGE_TABLE").optional()}),
    .attributes =
        sparse::with_batch_attributes({required<int64_t>("k"), attribute<int64_t>("causal_ratio"),
                                       attribute<bool>("generate_values"), attribute<int64_t>("queries_per_pass")}),
    .outputs = {"INDICES", output("VALUES").when([](const NodeReader& op) { return op.flag("generate_values"); })},
    .spellings = {.python = {sparse::kChoicePython},
                  .cpp_class = "Indexer_top_k_attributes",
                  .cpp_calls = {"indexer_top_k(Q, K, WEIGHTS)"},
                  .cpp_setters = sparse::with_batch_setters(
                      {"set_k(k)", "set_counts(COUNTS)", "set_causal_ratio(causal_ratio)", "set_page_table(PAGE_TABLE)",
                       "set_generate_values(generate_values)", "set_queries_per_pass(queries_per_pass)"})},
    .infer = sparse::infer_choice,
    .decompose = sparse::decompose_choice,
};

extern const OpDef kIndexerScoresBackward{
    .name = "indexer_scores_backward",
    .summary = "The gradients of indexer_scores. Masked entries of dSCORES are ignored.",
    .inputs = sparse::inputs({"WEIGHTS", "dSCORES"}),
    .attributes = sparse::with_batch_attributes({attribute<int64_t>("causal_ratio")}),
    .outputs = {"dQ", "dK", "dWEIGHTS"},
    .spellings = {.python = {sparse::kBackwardPython},
                  .cpp_class = "Indexer_scores_backward_attributes",
                  .cpp_calls = {"indexer_scores_backward(Q, K, WEIGHTS, dSCORES)"},
                  .cpp_setters = sparse::setters({})},
    .infer = sparse::infer_backward,
    .decompose = sparse::decompose_backward,
};

extern const OpDef kKeyImportance{
    .name = "key_importance",
    .summary =
        "For each query and key, the attention probabilities exp(attn_scale * Q[h] . K - Stats[h]) summed over the "
        "query heads h of the key's head. It is otherwise as indexer_scores, but masked entries are 0.",
    .inputs = sparse::inputs({"Stats", input("PAGE_TABLE").optional()}),
    .attributes = sparse::with_batch_attributes({attribute<int64_t>("causal_ratio")}),
    .outputs = {"SCORES"},
    .spellings = {.python = {sparse::kImportancePython},
                  .cpp_class = "Key_importance_attributes",
                  .cpp_calls = {"key_importance(Q, K, Stats)"},
                  .cpp_setters = sparse::setters({"set_page_table(PAGE_TABLE)"})},
    .infer = sparse::infer_scores,
    .decompose = sparse::decompose_scores,
};

}  // namespace treadle
