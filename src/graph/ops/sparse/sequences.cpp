#include "graph/ops/sparse/sequences.h"

#include <algorithm>

namespace treadle::sparse {
namespace {

using kernels::attention::kMaxLength;

int64_t sequence_count(const NodeReader& op) {
  return op.has("CU_SEQ_LEN_Q") ? volume(op.dims("CU_SEQ_LEN_Q")) - 1 : op.dims("Q")[kBatchAxis];
}

int64_t query_capacity(const NodeReader& op) {
  const int64_t tokens = op.dims("Q")[kTokenAxis];
  return op.has("CU_SEQ_LEN_Q") ? std::min(tokens, bounded(op, "max_seq_len_q", tokens, 0)) : tokens;
}

Value vector_at(Lowering& op, std::string_view port) {
  return reshape(cast(op.raw(port), Dtype::kInt32), {volume(op.dims(port))});
}

Sequences sequences_of(Lowering& op, std::string_view port, std::string_view cumulative, int64_t capacity) {
  Sequences sequences{sequence_count(op), op.dims(port)[kTokenAxis], {capacity}};
  if (op.has(cumulative)) {
    sequences.starts = clamped(vector_at(op, cumulative), sequences.tokens);
    sequences.lengths = {capacity, sequences.starts, true};
  }
  return sequences;
}

void require_entries(const Inference& op, std::string_view port, int64_t entries) {
  op.require_type(port, {DataType::INT32, DataType::INT64});
  if (op.has(port) && (entries < 0 || volume(op.dims(port)) != entries))
    op.fail(kMismatch, "{} must have {} elements", op.describe(port), entries);
}

void require_batch(const Inference& op, std::string_view port, int64_t extent, std::string_view reason) {
  if (op.dims(port)[kBatchAxis] != extent)
    op.fail(kMismatch, "{} must have {} on axis 0, {}", op.describe(port), extent, reason);
}

void infer_sequences(Inference& op) {
  const int64_t count = sequence_count(op);
  if (count < 0) op.fail(kMismatch, "{} must have at least one element", op.describe("CU_SEQ_LEN_Q"));
  require_entries(op, "CU_SEQ_LEN_Q", count + 1);
  require_entries(op, "CU_SEQ_LEN_KV", count + 1);
  require_entries(op, "SEQ_LEN_KV", count);
  if (op.has("CU_SEQ_LEN_Q")) require_batch(op, "Q", 1, "as it is packed");
  if (op.has("CU_SEQ_LEN_KV")) {
    if (op.has("SEQ_LEN_KV") || op.has("PAGE_TABLE"))
      op.fail(Status::INVALID_VALUE, "with cu_seq_len_kv, there can be no seq_len_kv or page_table");
    require_batch(op, "K", 1, "as it is packed");
  } else if (op.has("PAGE_TABLE")) {
    if (!op.has("SEQ_LEN_KV")) op.fail(Status::ATTRIBUTE_NOT_SET, "a page table needs seq_len_kv");
    if (op.dims("K")[kBatchAxis] == 0) op.fail(kMismatch, "{} must have at least one page", op.describe("K"));
    op.require_rank("PAGE_TABLE", 4, 4);
    op.require_type("PAGE_TABLE", {DataType::INT32});
    op.require_dims("PAGE_TABLE", {count, 1, op.dims("PAGE_TABLE")[kTokenAxis], 1});
  } else {
    require_batch(op, "K", count, "one for each sequence of Q");
  }
}

}  // namespace

View clamped(Value indices, int64_t highest) {
  Builder& builder = *indices.builder;
  return builder.stored(minimum(maximum(indices, 0), builder.integer_parameter(highest, Dtype::kInt32)));
}

TokenTensor Sequences::of(View view) const {
  if (!starts) return {std::move(view)};
  const int64_t token_stride = view.strides[kTokenAxis];
  view.dims[kBatchAxis] = count;
  view.dims[kTokenAxis] = lengths.capacity;
  view.strides[kBatchAxis] = 0;
  return {std::move(view), starts, token_stride};
}

TokenTensor Sequences::result(Builder& builder, const View& view, double unused) const {
  if (starts) builder.store(builder.constant(unused, Dtype::kFloat32), view);
  return of(view);
}

Value Sequences::length(Builder& builder) const {
  const Value capacity = builder.integer_parameter(lengths.capacity, Dtype::kInt32);
  if (!lengths.values) return broadcast(capacity, {count});
  const Value values = builder.load(*lengths.values);
  const Value given = lengths.is_cumulative ? slice(values, 0, 1, count) - slice(values, 0, 0, count) : values;
  return minimum(maximum(given, 0), capacity);
}

Value Sequences::start(Builder& builder) const {
  return starts ? builder.load(starts->slice(0, 0, count)) : broadcast(builder.constant(0, Dtype::kInt32), {count});
}

Value Sequences::for_tokens(Value of_sequences) const {
  if (!starts) return reshape(of_sequences, {count, 1, 1, 1});
  Builder& builder = *of_sequences.builder;
  const Value ends = reshape(builder.load(starts->slice(0, 1, count)), {1, 1, 1, count});
  const Value has_ended = ends <= builder.coordinate({1, 1, tokens, 1}, kTokenAxis);
  return gather(of_sequences, {sum(cast(has_ended, Dtype::kInt32), axis_bit(kFeatureAxis))});
}

Value Sequences::place(Builder& builder) const {
  const Value token = builder.coordinate({1, 1, tokens, 1}, kTokenAxis);
  return starts ? token - for_tokens(start(builder)) : token;
}

Value Sequences::is_used(Builder& builder) const {
  const Value own = place(builder);
  return own >= 0 && own < for_tokens(length(builder));
}

Batch Batch::of(Lowering& op) {
  Batch batch{sequences_of(op, "Q", "CU_SEQ_LEN_Q", query_capacity(op)),
              sequences_of(op, "K", "CU_SEQ_LEN_KV", key_capacity(op))};
  if (op.has("SEQ_LEN_KV")) batch.keys.lengths.values = op.builder().stored(vector_at(op, "SEQ_LEN_KV"));
  return batch;
}

void describe_attention(Lowering& op, Attention& attention, const Batch& batch, Value q, Value k, Value v) {
  Builder& builder = op.builder();
  attention.q = batch.queries.of(q);
  attention.k = batch.keys.of(k);
  attention.v = batch.keys.of(v);
  if (op.has("PAGE_TABLE")) {
    const View table = clamped(op.raw("PAGE_TABLE"), op.dims("K")[kBatchAxis] - 1);
    attention.k.page_table = attention.v.page_table = std::make_shared<TokenTensor>(TokenTensor{table});
  }
  attention.queries = batch.queries.lengths;
  attention.keys = batch.keys.lengths;
  const Value one = sdpa::product_of(op, {});
  const Value zero = builder.constant(0, Dtype::kInt64);
  std::vector<Value> scalars{sdpa::product_of(op, {"ATTN_SCALE"}), one, one, zero, zero};
  for (Value& value : scalars) value = broadcast(value, {1});
  attention.scalars = builder.function({1}, {}, scalars);
}

std::vector<InputDef> with_batch_inputs(std::vector<InputDef> own) {
  return sdpa::joined(std::move(own), {input("ATTN_SCALE").optional().or_number(), input("SEQ_LEN_KV").optional(),
                                       input("CU_SEQ_LEN_Q").optional(), input("CU_SEQ_LEN_KV").optional()});
}

std::vector<AttributeDef> with_batch_attributes(std::vector<AttributeDef> own) {
  return sdpa::joined(std::move(own), {attribute<int64_t>("max_seq_len_q"), attribute<int64_t>("max_seq_len_kv")});
}

std::vector<std::string_view> with_batch_setters(const std::vector<std::string_view>& own) {
  return sdpa::joined(own, {"set_attn_scale(ATTN_SCALE)", "set_seq_len_kv(SEQ_LEN_KV)",
                            "set_cu_seq_len_q(CU_SEQ_LEN_Q)", "set_cu_seq_len_kv(CU_SEQ_LEN_KV)",
                            "set_max_seq_len_q(max_seq_len_q)", "set_max_seq_len_kv(max_seq_len_kv)"});
}

std::string with_batch_parameters(std::string_view head) {
  return format(
      "{}, attn_scale=None, seq_len_kv=None, cu_seq_len_q=None, cu_seq_len_kv=None, max_seq_len_q=None, "
      "max_seq_len_kv=None, compute_data_type=FLOAT, name)",
      head);
}

void infer_batch(Inference& op) {
  for (const char* port : {"Q", "K", "V"}) op.require_rank(port, 4, 4);
  require_real(op, {"Q", "K", "V"});
  sdpa::require_scalars(op, {"ATTN_SCALE"});
  const Dims &q = op.dims("Q"), &k = op.dims("K");
  if (q[kHeadAxis] == 0 || k[kHeadAxis] == 0 || q[kHeadAxis] % k[kHeadAxis] != 0 || q.back() != k.back() ||
      q.back() == 0) {
    op.fail(kMismatch, "the heads of {} must divide those of {}, their features must agree, and neither may be 0",
            op.describe("K"), op.describe("Q"));
  }
  if (op.has("V")) op.require_dims("V", {k[kBatchAxis], k[kHeadAxis], k[kTokenAxis], op.dims("V").back()});
  infer_sequences(op);
  if (std::max({q[kTokenAxis], k[kTokenAxis], key_capacity(op), q[kHeadAxis], q.back()}) > kMaxLength) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} and {} may have at most {} heads, tokens or features", op.describe("Q"),
            op.describe("K"), kMaxLength);
  }
  query_capacity(op);
}

void require_real(const Inference& op, std::initializer_list<const char*> ports) {
  for (const char* port : ports) op.require_type(port, {DataType::HALF, DataType::BFLOAT16, DataType::FLOAT});
}

int64_t bounded(const NodeReader& op, std::string_view name, int64_t fallback, int64_t least) {
  const int64_t value = op.get_or(name, fallback);
  if (op.has(name) && (value < least || value > kMaxLength))
    op.fail(Status::INVALID_VALUE, "{} is {}, but must be from {} to {}", name, value, least, kMaxLength);
  return value;
}

Dims list_dims(const NodeReader& op, int64_t entries) {
  Dims dims = sdpa::row_dims(op, entries);
  dims[kHeadAxis] = op.dims("K")[kHeadAxis];
  return dims;
}

int64_t key_capacity(const NodeReader& op) {
  const int64_t tokens = op.dims("K")[kTokenAxis];
  const int64_t room = op.has("PAGE_TABLE") ? tokens * op.dims("PAGE_TABLE")[kTokenAxis] : tokens;
  const bool is_bounded = op.has("PAGE_TABLE") || op.has("CU_SEQ_LEN_KV");
  return is_bounded ? std::min(room, bounded(op, "max_seq_len_kv", room, 0)) : room;
}

}  // namespace treadle::sparse
