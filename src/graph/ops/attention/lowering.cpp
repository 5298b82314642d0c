// From the options of an attention op to its anchor.
#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>

#include "graph/anchors/padding.h"
#include "graph/ops/attention/common.h"

namespace treadle::sdpa {
namespace {

using kernels::attention::Band;

Value scalar(Lowering& op, std::string_view port, Dtype dtype) { return reshape(cast(op.raw(port), dtype), {1}); }

SequenceLengths lengths(Lowering& op, std::string_view plain, std::string_view cumulative, int64_t capacity) {
  if (!op.has(plain) && !op.has(cumulative)) return {capacity};
  const Value values = op.raw(op.has(plain) ? plain : cumulative);
  return {capacity, op.builder().stored(cast(values, Dtype::kInt32)), !op.has(plain)};
}

/// The slopes of the first 2^n heads fall geometrically to 2^-8. Those of the other heads lie between them.
Value alibi(Builder& builder, const Dims& dims) {
  const auto regular = static_cast<double>(std::bit_floor(static_cast<uint64_t>(dims[kHeadAxis])));
  const Value count = builder.parameter(regular, Dtype::kFloat32);
  const Value head = cast(builder.coordinate(dims, kHeadAxis), Dtype::kFloat32);
  const Value steps = select(head < count, head + 1.0, head - count + 0.5);
  const Value slope = exp(steps * builder.parameter(-8 * std::numbers::ln2 / regular, Dtype::kFloat32));
  return slope * cast(builder.index({1, 1, dims[kTokenAxis], dims.back()}, {0, 0, -1, 1}), Dtype::kFloat32);
}

std::optional<Expression> score_function(Lowering& op, const Dims& dims) {
  if (!op.has("SCORE_MOD") && !op.has("BIAS") && !op.flag("alibi_mask")) return std::nullopt;
  auto [product, score] = score_modification(op);
  if (op.has("BIAS")) score = score + cast(op.raw("BIAS"), Dtype::kFloat32);
  if (op.flag("alibi_mask")) score = score + alibi(op.builder(), dims);
  return op.builder().function(dims, {product}, {broadcast(score, dims)});
}

/// The engines hold tokens as fp32.
void require_narrow_real(const NodeReader& op, std::string_view port) {
  if (const Tensor& tensor = op.tensor(port); widened(tensor.dtype) != Dtype::kFloat32) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} has type {}, but must be floating-point, of at most 32 bits",
            op.describe(port), tensor.data_type);
  }
}

TokenTensor token_tensor(Lowering& op, std::string_view port, View view) {
  return {std::move(view), op.ragged_offsets(port), op.tensor(port).ragged_multiplier};
}

}  // namespace

Band band_of(const NodeReader& op) {
  const auto bound = [&](std::string_view name) {
    return static_cast<int>(std::min<int64_t>(op.get_or<int64_t>(name, Band::kUnbounded), Band::kUnbounded));
  };
  const int left = std::min(bound("left_bound"), bound("sliding_window_length"));
  if (op.flag("causal_mask") || op.flag("causal_mask_bottom_right")) return {left, 0, !op.flag("causal_mask")};
  const auto alignment = op.get_or("diagonal_alignment", DiagonalAlignment_t::TOP_LEFT);
  return {left, bound("right_bound"), alignment == DiagonalAlignment_t::BOTTOM_RIGHT};
}

TokenTensor token_input(Lowering& op, std::string_view port) {
  require_narrow_real(op, port);
  TokenTensor tensor = token_tensor(op, port, op.view(port));
  if (const std::string table = format("PAGE_TABLE_{}", port); op.has(table)) {
    tensor.page_table = std::make_shared<TokenTensor>(token_tensor(op, table, op.view(table)));
  }
  return tensor;
}

View real_destination(Lowering& op, std::string_view port) {
  require_narrow_real(op, port);
  return op.destination(port);
}

TokenTensor token_output(Lowering& op, std::string_view port) {
  return token_tensor(op, port, real_destination(op, port));
}

std::optional<TokenTensor> optional_token_output(Lowering& op, std::string_view port) {
  return op.has(port) ? std::optional(token_output(op, port)) : std::nullopt;
}

void fill_padding(Lowering& op, std::string_view port, const SequenceLengths& lengths) {
  if (!op.flag("zero_padding") || !op.has(port) || !op.tensor(port).ragged_offset || op.tensor(port).is_virtual) return;
  const char* const total = port == "dK" || port == "dV" ? "max_total_seq_len_kv" : "max_total_seq_len_q";
  const auto fill = std::make_shared<PaddingFill>();
  fill->tensor = token_output(op, port);
  fill->lengths = lengths;
  fill->tokens = op.get_or<int64_t>(total, -1);
  if (fill->tokens == 0) return;
  if (fill->tokens < 0 || fill->tensor.view.strides[kTokenAxis] <= 0 ||
      (port == "Stats" && fill->tensor.view.dtype != Dtype::kFloat32)) {
    op.fail(Status::INVALID_VALUE,
            "zero_padding needs {}, the tokens that {} has room for, a positive stride between them, and Stats in fp32",
            total, op.describe(port));
  }
  if (port == "Stats") fill->bits = std::bit_cast<uint32_t>(-std::numeric_limits<float>::infinity());
  op.builder().run(fill);
}

Value product_of(Lowering& op, std::initializer_list<std::string_view> ports) {
  Value product = op.builder().constant(1, Dtype::kFloat32);
  for (const std::string_view port : ports) {
    if (op.has(port)) product = product * scalar(op, port, Dtype::kFloat32);
  }
  return product;
}

ScoreModification score_modification(Lowering& op) {
  if (op.has("SCORE_MOD")) return {op.raw("SCORE_MOD_ARGUMENT"), cast(op.raw("SCORE_MOD"), Dtype::kFloat32)};
  const Value product = op.builder().placeholder(score_dims(op), Dtype::kFloat32);
  return {product, product};
}

void lower_options(Lowering& op, Attention& attention, const Scales& scales) {
  Builder& builder = op.builder();
  const Dims dims = score_dims(op);
  attention.queries = lengths(op, "SEQ_LEN_Q", "CU_SEQ_LEN_Q", dims[kTokenAxis]);
  attention.keys = lengths(op, "SEQ_LEN_KV", "CU_SEQ_LEN_KV", dims.back());
  attention.band = band_of(op);
  attention.is_deterministic = op.flag("deterministic");
  attention.score = score_function(op, dims);
  lower_sparsity(op, attention);
  if (op.has("SINK_TOKEN")) attention.sink = builder.stored(cast(op.raw("SINK_TOKEN"), Dtype::kFloat32));
  Value kept = scales.kept;
  const bool scale_varies = op.has("DROPOUT_SCALE") && volume(op.dims("DROPOUT_SCALE")) != 1;
  if (!scale_varies) kept = kept * product_of(op, {"DROPOUT_SCALE"});
  if (op.has("DROPOUT_MASK") || scale_varies) {
    Value weight = builder.constant(1, Dtype::kFloat32);
    if (op.has("DROPOUT_MASK")) weight = cast(op.raw("DROPOUT_MASK"), Dtype::kFloat32);
    if (scale_varies) weight = weight * cast(op.raw("DROPOUT_SCALE"), Dtype::kFloat32);
    attention.weight = builder.function(dims, {}, {broadcast(weight, dims)});
  }

  Value seed = builder.constant(0, Dtype::kInt64);
  Value offset = seed;
  if (const double dropped = op.get_or("dropout_probability", 0.0); dropped > 0) {
    attention.drop_probability = dropped;
    attention.dropout_dump = optional_token_output(op, "RNG_DUMP");
    kept = kept * builder.parameter(1 / (1 - dropped), Dtype::kFloat32);
    seed = scalar(op, "SEED", Dtype::kInt64);
    offset = scalar(op, "OFFSET", Dtype::kInt64);
  } else if (op.has("RNG_DUMP")) {
    op.out("RNG_DUMP", builder.constant(1, Dtype::kFloat32));
  }
  std::vector<Value> scalars{scales.score, kept, scales.output, seed, offset};
  if (op.has("SCALE_dP") || op.has("SCALES_dO")) {
    constexpr double kMxProbabilityScale = 256;
    scalars.push_back(op.has("SCALE_S") ? kept * product_of(op, {"SCALE_S"}) : kept * kMxProbabilityScale);
    scalars.push_back(scales.score * product_of(op, {"SCALE_dP"}));
  }
  for (Value& value : scalars) value = broadcast(value, {1});
  attention.scalars = builder.function({1}, {}, scalars);
}

}  // namespace treadle::sdpa
