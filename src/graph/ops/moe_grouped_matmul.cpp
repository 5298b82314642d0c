// Products in which runs of rows, whose bounds are on the device, each meet their own expert's matrix.
#include "graph/anchors/matmul.h"
#include "graph/inference.h"
#include "graph/lowering.h"
#include "graph/ops/block_scale.h"

namespace treadle {
namespace {

using Mode = MoeGroupedMatmulMode_t;

Mode mode_of(const NodeReader& op) {
  const Mode mode = op.get_or("mode", Mode::NONE);
  return mode == Mode::NOT_SET ? Mode::NONE : mode;
}

bool scatters(Mode mode) { return mode == Mode::SCATTER || mode == Mode::COMBINE; }

/// One more offset than a multiple of the experts is the end of the last group.
int64_t group_count(const NodeReader& op, int64_t experts) {
  return op.dims("FirstTokenOffset")[0] / experts * experts;
}

void require_rows(Inference& op, std::string_view port) {
  op.require_rank(port, 3, 3);
  op.require_dims(port, {1, op.dims(port)[1], op.dims(port)[2]});
}

void require_offsets(Inference& op, int64_t experts, std::string_view source_of_experts) {
  const int64_t count = op.dims("FirstTokenOffset")[0];
  op.require_dims("FirstTokenOffset", {count, 1, 1});
  op.require_type("FirstTokenOffset", {DataType::INT32, DataType::INT64});
  if (experts == 0 || count < experts || count % experts > 1) {
    op.fail(kMismatch,
            "{} has {} offsets, but {} has {} experts; there must be a whole number of groups for each, and "
            "at most one offset more",
            op.describe("FirstTokenOffset"), count, op.describe(source_of_experts), experts);
  }
}

void require_input(const Inference& op, std::string_view port) {
  if (!op.has(port)) op.fail(Status::ATTRIBUTE_NOT_SET, "mode {} needs the input {}", mode_of(op), port);
}

void require_index(Inference& op, std::string_view port, int64_t rows) {
  require_input(op, port);
  op.require_dims(port, {1, rows, 1});
  op.require_type(port, {DataType::INT32});
}

void infer_forward(Inference& op) {
  require_rows(op, "Token");
  op.require_rank("Weight", 3, 3);
  op.require_rank("FirstTokenOffset", 3, 3);
  const Dims& weight = op.dims("Weight");
  op.require_dims("Weight", {weight[0], op.dims("Token")[2], weight[2]});
  require_offsets(op, weight[0], "Weight");

  const Mode mode = mode_of(op);
  int64_t rows = op.dims("Token")[1];
  if (mode == Mode::GATHER) {
    require_input(op, "TokenIndex");
    op.require_rank("TokenIndex", 3, 3);
    rows = op.dims("TokenIndex")[1];
  }
  if (mode != Mode::NONE) require_index(op, "TokenIndex", rows);
  if (scatters(mode)) {
    require_index(op, "TokenKs", rows);
    const auto top = op.get_or<int64_t>("top_k", 0);
    if (top <= 0 || top > INT32_MAX)
      op.fail(Status::INVALID_VALUE, "top_k is {}, but mode {} needs a positive int32", top, mode);
    if (mode == Mode::COMBINE) {
      require_input(op, "TopKScores");
      op.require_rank("TopKScores", 3, 3);
      rows = op.dims("TopKScores")[1];
      op.require_dims("TopKScores", {1, rows, top});
    } else if (op.dims("Output").size() == 3) {
      rows = op.dims("Output")[1];
    }
  }
  op.require_dims("Output", {1, rows, weight[2]});
}

View flat_view(Value value) { return value.builder->stored(reshape(value, {volume(value.dims())})); }

/// token * top_k + k for each row, or -1 if that is not one of `slots`.
Value slots_of_rows(Lowering& op, int64_t slots) {
  Builder& builder = op.builder();
  const Value top = builder.integer_parameter(op.get<int64_t>("top_k"), Dtype::kInt64);
  const Value k = op.raw("TokenKs");
  const Value slot = op.raw("TokenIndex") * top + k;
  const Value exists = k >= 0 && k < top && slot >= 0 && slot < builder.integer_parameter(slots, Dtype::kInt64);
  return cast(select(exists, slot, -1), Dtype::kInt32);
}

/// Each row goes to its own slot and the slots of a token are summed afterwards, in an order that is always the same.
Value combine(Lowering& op, Matmul product) {
  Builder& builder = op.builder();
  const int64_t tokens = op.dims("TopKScores")[1];
  const int64_t top = op.dims("TopKScores")[2];
  const int64_t columns = product.columns();
  const Value slots = slots_of_rows(op, tokens * top);
  product.result_rows = flat_view(slots);

  // A slot that no group's row fills holds whatever the workspace did.
  const View is_filled = builder.allocate(Dtype::kBool, {tokens, top, 1}, {top, 1, 1});
  builder.store(builder.constant(0, Dtype::kBool), is_filled);
  const Value offsets = op.raw("FirstTokenOffset");
  const Value row = builder.coordinate(slots.dims(), 1);
  Value is_routed = slots >= 0 && row >= slice(offsets, 0, 0, 1);
  if (const int64_t count = product.groups->count; offsets.dims()[0] > count) {
    is_routed = is_routed && row < slice(offsets, 0, count, 1);
  }
  builder.scatter(builder.constant(1, Dtype::kBool), is_filled, slots, is_routed);

  const Value results = read_back(grouped_matmul(builder, std::move(product), tokens * top), {tokens, top, columns});
  const Value weighted = results * reshape(op.in("TopKScores"), {tokens, top, 1});
  return reshape(sum(select(builder.load(is_filled), weighted, 0), axis_bit(1)), {1, tokens, columns});
}

void lower_forward(Lowering& op, Matmul product) {
  const Mode mode = mode_of(op);
  product.groups = {Groups::Axis::kRows, flat_view(op.raw("FirstTokenOffset")), group_count(op, op.dims("Weight")[0])};
  if (mode == Mode::COMBINE) return op.out("Output", combine(op, std::move(product)));
  const int64_t rows = op.dims("Output")[1];
  if (mode == Mode::GATHER) product.a = select_rows(product.a, flat_view(op.raw("TokenIndex")));
  if (mode == Mode::SCATTER) product.result_rows = flat_view(slots_of_rows(op, rows));
  op.out("Output", grouped_matmul(op.builder(), std::move(product), rows));
}

void decompose_forward(Lowering& op) {
  Matmul product;
  product.sum_dtype = sum_dtype_of(op.compute_dtype(), op.raw("Token"), op.raw("Weight"));
  product.a = factor_of(op.raw("Token"), product.sum_dtype);
  product.b = factor_of(op.raw("Weight"), product.sum_dtype);
  lower_forward(op, std::move(product));
}

bool specialize_forward(Lowering& op) {
  if (!has_dequantized_factor(op, "Token", "Weight")) return false;
  Matmul product;
  product.a = scaled_factor(op, "Token");
  product.b = scaled_factor(op, "Weight");
  lower_forward(op, std::move(product));
  return true;
}

void infer_backward(Inference& op) {
  require_rows(op, "Token");
  op.require_rank("DOutput", 3, 3);
  op.require_rank("FirstTokenOffset", 3, 3);
  const int64_t columns = op.dims("DOutput")[2];
  op.require_dims("DOutput", {1, op.dims("Token")[1], columns});
  const int64_t experts = op.dims(op.dims("DWeight").empty() ? "FirstTokenOffset" : "DWeight")[0];
  op.require_dims("DWeight", {experts, op.dims("Token")[2], columns});
  op.default_layout("DWeight", {0, 2, 1});
  require_offsets(op, experts, "DWeight");
}

void decompose_backward(Lowering& op) {
  const Dims dims = op.dims("DWeight");
  const int64_t groups = group_count(op, dims[0]);
  Matmul product;
  product.sum_dtype = sum_dtype_of(op.compute_dtype(), op.raw("Token"), op.raw("DOutput"));
  product.a = factor_of(op.raw("Token"), product.sum_dtype).transposed();
  product.b = factor_of(op.raw("DOutput"), product.sum_dtype);
  product.groups = {Groups::Axis::kDepth, flat_view(op.raw("FirstTokenOffset")), groups};
  const Value of_groups = grouped_matmul(op.builder(), std::move(product));
  if (groups == dims[0]) return op.out("DWeight", of_groups);
  const Value of_experts = sum(reshape(of_groups, {groups / dims[0], dims[0], dims[1], dims[2]}), axis_bit(0));
  op.out("DWeight", reshape(of_experts, dims));
}

}  // namespace

extern const OpDef kMoeGroupedMatmul{
    .name = "moe_grouped_matmul",
    .summary =
        "Token [1, rows, K] times Weight [E, K, N]. Group g has the rows from FirstTokenOffset[g] to the next offset, "
        "and uses expert g mod E. GATHER reads row TokenIndex[r]; SCATTER writes row TokenIndex[r] * top_k + "
        "TokenKs[r]; COMBINE sums a token's rows, weighted by TopKScores [1, tokens, top_k].",
    .inputs = {"Token", "Weight", "FirstTokenOffset", input("TokenIndex").optional(), input("TokenKs").optional(),
               input("TopKScores").optional()},
    .attributes = {attribute<Mode>("mode"), attribute<int64_t>("top_k")},
    .outputs = {"Output"},
    .spellings = {.python = {"moe_grouped_matmul(token, weight, first_token_offset: FirstTokenOffset, token_index: "
                             "TokenIndex=None, token_ks: TokenKs=None, mode=NONE, compute_data_type=FLOAT, top_k=0, "
                             "name, top_k_scores: TopKScores=None)"},
                  .cpp_class = "Moe_grouped_matmul_attributes",
                  .cpp_calls = {"moe_grouped_matmul(Token, Weight, FirstTokenOffset, TokenIndex, TokenKs)",
                                "moe_grouped_matmul(Token, Weight, FirstTokenOffset, TokenIndex, TokenKs, TopKScores)"},
                  .cpp_setters = {"set_mode(mode)", "set_top_k(top_k)"}},
    .infer = infer_forward,
    .decompose = decompose_forward,
    .specialize = specialize_forward,
};

extern const OpDef kMoeGroupedMatmulBackward{
    .name = "moe_grouped_matmul_bwd",
    .summary =
        "The gradient of moe_grouped_matmul's weights: DWeight[e] is Token transposed times DOutput, over the rows "
        "of expert e.",
    .inputs = {"DOutput", "Token", "FirstTokenOffset"},
    .outputs = {"DWeight"},
    .spellings = {.python = {"moe_grouped_matmul_bwd(doutput, token, first_token_offset: FirstTokenOffset, "
                             "compute_data_type=FLOAT, name)"},
                  .cpp_class = "Moe_grouped_matmul_bwd_attributes",
                  .cpp_calls = {"moe_grouped_matmul_bwd(DOutput, Token, FirstTokenOffset)"}},
    .infer = infer_backward,
    .decompose = decompose_backward,
};

}  // namespace treadle
