#include <algorithm>

#include "graph/ops/linear_attention/layer.h"

namespace treadle::linear {
namespace {

int token_axes(const NodeReader& op, Roles roles) {
  return op.has("CU_SEQLENS") && op.tensor(roles.q).rank() < 4 ? 1 : 2;
}

void require_real_type(Inference& op, std::string_view port) {
  using enum DataType;
  op.require_type(port, {HALF, BFLOAT16, FLOAT, DOUBLE, FP8_E4M3, FP8_E5M2});
}

void check_ranks(Inference& op, Roles roles) {
  op.require_rank("CU_SEQLENS", 1, 1);
  op.require_type("CU_SEQLENS", {DataType::INT32, DataType::INT64});
  if (op.has("CU_SEQLENS") && op.dims("CU_SEQLENS")[0] == 0)
    op.fail(kMismatch, "{} must have one entry more than there are sequences", op.describe("CU_SEQLENS"));
  for (const char* port : {roles.q, roles.k, roles.v}) {
    if (op.tensor(port).rank() == token_axes(op, roles) + 2) continue;
    op.fail(kMismatch, "{} must be [batch, tokens, heads, size]; with CU_SEQLENS, all tensors may lack the batch axis",
            op.describe(port));
  }
}

/// Returns the dims of the tensors of states.
Dims check_state_indices(Inference& op, const Sizes& sizes) {
  Dims dims = sizes.state_dims();
  if (!op.has("STATE_INDICES")) return dims;
  if (!op.has("INITIAL_STATE"))
    op.fail(Status::INVALID_VALUE, "STATE_INDICES picks from INITIAL_STATE, which is missing");
  op.require_dims("STATE_INDICES", {sizes.sequences});
  op.require_type("STATE_INDICES", {DataType::INT32, DataType::INT64});
  dims[0] = op.dims("INITIAL_STATE")[0];
  return dims;
}

}  // namespace

Sizes::Sizes(const NodeReader& op, Roles roles)
    : key_size(op.dims(roles.q).back()), value_size(op.dims(roles.v).back()) {
  const Dims& q = op.dims(roles.q);
  const int axes = token_axes(op, roles);
  token_dims.assign(q.begin(), q.begin() + axes);
  sequences = op.has("CU_SEQLENS") ? op.dims("CU_SEQLENS")[0] - 1 : q[0];
  heads = std::max({q[axes], op.dims(roles.k)[axes], op.dims(roles.v)[axes]});
}

Dims Sizes::for_tokens(const Dims& rest) const {
  Dims dims = token_dims;
  dims.insert(dims.end(), rest.begin(), rest.end());
  return dims;
}

Sizes Sizes::infer(Inference& op, Roles roles) {
  check_ranks(op, roles);
  Sizes sizes(op, roles);
  for (const auto& [port, size] :
       {std::pair{roles.q, sizes.key_size}, {roles.k, sizes.key_size}, {roles.v, sizes.value_size}}) {
    const int64_t heads = op.dims(port)[token_axes(op, roles)];
    require_reals(op, port, sizes.for_tokens({heads, size}));
    if (heads == 0 || sizes.heads % heads != 0)
      op.fail(kMismatch, "{} has {} heads, which must divide the largest count, {}", op.describe(port), heads,
              sizes.heads);
    if (size == 0 || size > Recurrence::kMostFeatures) {
      op.fail(Status::GRAPH_NOT_SUPPORTED, "{} has a head size of {}, which must be from 1 to {}", op.describe(port),
              size, Recurrence::kMostFeatures);
    }
  }
  constexpr int64_t kMostCount = int64_t{1} << 30;
  if (std::max({volume(sizes.token_dims), sizes.sequences, sizes.heads}) > kMostCount)
    op.fail(Status::GRAPH_NOT_SUPPORTED, "there can be at most 2^30 tokens, sequences and heads");
  if (!is_floating(op.compute_dtype()))
    op.fail(Status::GRAPH_NOT_SUPPORTED, "the compute type must be FLOAT or DOUBLE");

  require_reals(op, "DO", sizes.output_dims());
  const Dims states = check_state_indices(op, sizes);
  for (const char* port : {"INITIAL_STATE", "D_FINAL_STATE"}) require_reals(op, port, states);
  op.require_dims("O", sizes.output_dims());
  op.default_type("O", op.tensor(roles.v).data_type);
  op.require_dims("FINAL_STATE", states);
  op.default_type("FINAL_STATE", op.has("INITIAL_STATE")                 ? op.tensor("INITIAL_STATE").data_type
                                 : op.compute_dtype() == Dtype::kFloat64 ? DataType::DOUBLE
                                                                         : DataType::FLOAT);
  for (const char* port : {"O", "FINAL_STATE"}) require_real_type(op, port);
  infer_gradients(op, {{"D_INITIAL_STATE", "INITIAL_STATE"}});
  return sizes;
}

void require_reals(Inference& op, std::string_view port, const Dims& dims) {
  op.require_dims(port, dims);
  require_real_type(op, port);
}

void infer_gradients(Inference& op, std::initializer_list<std::pair<const char*, const char*>> outputs_and_inputs) {
  for (const auto& [output, input] : outputs_and_inputs) {
    if (!op.has(output)) continue;
    op.default_type(output, op.tensor(input).data_type);
    require_reals(op, output, op.dims(input));
  }
}

bool wants_final_state(const NodeReader& op) { return op.flag("output_final_state"); }

bool has_initial_state(const NodeReader& op) { return op.has("INITIAL_STATE"); }

}  // namespace treadle::linear
