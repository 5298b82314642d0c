// Lists of keys, and top_k, which makes them.
#include "graph/ops/sparse/lists.h"

#include <utility>

#include "graph/anchors/top_k.h"

namespace treadle {
namespace sparse {

using kernels::attention::kMaxLength;

int64_t infer_lists(Inference& op) {
  op.require_rank("INDICES", 4, 4);
  op.require_rank("COUNTS", 4, 4);
  const int64_t entries = op.has("INDICES") ? op.dims("INDICES").back() : key_capacity(op);
  for (const char* port : {"INDICES", "COUNTS"}) op.require_type(port, {DataType::INT32, DataType::INT64});
  op.require_broadcasts_to("INDICES", list_dims(op, entries));
  op.require_broadcasts_to("COUNTS", list_dims(op, 1));
  if (const int64_t block_size = bounded(op, "block_size", 1); entries > kMaxLength / block_size) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "a list has {} entries of {} keys, and the most is {} keys", entries,
            block_size, kMaxLength);
  }
  return entries;
}

KeyLists lists_of(const Batch& batch, int64_t key_heads, Value indices, Value counts, int64_t block_size) {
  const Sequences& queries = batch.queries;
  const auto in_memory = [&](Value value) -> std::optional<TokenTensor> {
    if (value.builder == nullptr) return std::nullopt;
    const View view = value.builder->stored(cast(value, Dtype::kInt32));
    return queries.of(
        view.broadcast_to({queries.starts ? 1 : queries.count, key_heads, queries.tokens, view.dims.back()}));
  };
  const bool is_uneven = queries.starts && queries.count + queries.tokens < queries.count * queries.lengths.capacity;
  return {in_memory(indices), in_memory(counts), indices ? indices.dims().back() : batch.keys.lengths.capacity,
          block_size, is_uneven ? queries.tokens : 0};
}

void infer_chosen(Inference& op, Dims dims, DataType value_type) {
  dims.back() = bounded(op, "k", 0, 0);
  for (const char* port : {"INDICES", "VALUES"}) op.require_dims(port, dims);
  op.default_type("INDICES", DataType::INT32);
  op.require_type("INDICES", {DataType::INT32, DataType::INT64});
  op.default_type("VALUES", value_type);
}

Chosen top_k(Value values, int64_t k, Value counts, bool wants_values, kernels::ForcedColumns forced) {
  Builder& builder = *values.builder;
  Dims dims = values.dims();
  const int64_t columns = std::exchange(dims.back(), 1);
  const int64_t rows = volume(dims);
  const auto anchor = std::make_shared<TopK>();
  anchor->values = builder.stored(reshape(values, {rows, columns}));
  if (counts) anchor->counts = builder.stored(reshape(broadcast(cast(counts, Dtype::kInt32), dims), {rows}));
  anchor->forced = forced;
  dims.back() = k;
  const auto as_matrix = [&](View view) {
    view.dims = {rows, k};
    view.strides = {k, 1};
    return view;
  };
  const View indices = temporary(builder, Dtype::kInt32, dims);
  const View chosen = wants_values ? temporary(builder, Dtype::kFloat32, dims) : View{};
  anchor->chosen_indices = as_matrix(indices);
  if (wants_values) anchor->chosen_values = as_matrix(chosen);
  builder.run(anchor);
  return {builder.load(indices), wants_values ? builder.load(chosen) : Value{}};
}

namespace {

void infer_top_k(Inference& op) {
  require_real(op, {"X"});
  Dims dims = op.dims("X");
  if (dims.back() > kMaxLength)
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} has rows of more than {} elements", op.describe("X"), kMaxLength);
  dims.back() = 1;
  op.require_type("COUNTS", {DataType::INT32, DataType::INT64});
  op.require_broadcasts_to("COUNTS", dims);
  infer_chosen(op, dims, op.tensor("X").data_type);
}

void decompose_top_k(Lowering& op) {
  const Chosen chosen = top_k(op.raw("X"), op.get<int64_t>("k"), input_if_given(op, "COUNTS"), op.has("VALUES"));
  op.out("INDICES", chosen.indices);
  op.out("VALUES", chosen.values);
}

}  // namespace
}  // namespace sparse

extern const OpDef kTopK{
    .name = "top_k",
    .summary =
        "The INDICES of the k largest elements along the last axis, in ascending order of index. Only the first COUNTS "
        "elements of a row take part, and -inf never does; a row with fewer than k is filled with the index -1 and the "
        "value -inf. Among equals the first are taken, and NaN is the largest.",
    .inputs = {"X", input("COUNTS").optional()},
    .attributes = {required<int64_t>("k"), attribute<bool>("generate_values")},
    .outputs = {"INDICES", output("VALUES").when([](const NodeReader& op) { return op.flag("generate_values"); })},
    .spellings = {.python = {"top_k(input: X, k, counts=None, generate_values=False, compute_data_type=FLOAT, name)"},
                  .cpp_class = "Top_k_attributes",
                  .cpp_calls = {"top_k(X)"},
                  .cpp_setters = {"set_k(k)", "set_counts(COUNTS)", "set_generate_values(generate_values)"}},
    .infer = sparse::infer_top_k,
    .decompose = sparse::decompose_top_k,
};

}  // namespace treadle
