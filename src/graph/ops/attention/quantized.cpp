// The attention ops that Hopper has no products for: the fp8 gradients, and MXFP8. They dequantise to bf16, which has
// more precision than their inputs, and quantise the results.
#include "graph/ops/attention/common.h"
#include "graph/scale_tiles.h"

namespace treadle {
namespace sdpa {
namespace {

constexpr int kMxBlock = 32;

/// Where a ragged tensor's elements lie, and which of them exist.
struct RaggedElements {
  Value offset, exists;
};

RaggedElements ragged_elements(Lowering& op, std::string_view port, const View& offsets) {
  Builder& builder = op.builder();
  const Tensor& tensor = op.tensor(port);
  const int64_t batches = tensor.dims[kBatchAxis];
  const auto entries = [&](Value values, int first) {
    return reshape(slice(values, 0, first, batches), {batches, 1, 1, 1});
  };
  const std::string_view side = port.ends_with('K') || port.ends_with('V') ? "KV" : "Q";
  const std::string plain = format("SEQ_LEN_{}", side);
  const std::string cumulative = "CU_" + plain;
  const Value lengths =
      op.has(plain) ? entries(op.raw(plain), 0) : entries(op.raw(cumulative), 1) - entries(op.raw(cumulative), 0);
  const Value start = cast(entries(builder.load(offsets), 0), Dtype::kInt64) *
                      builder.integer_parameter(tensor.ragged_multiplier, Dtype::kInt64);
  return {start + builder.index(reduced(tensor.dims, axis_bit(kBatchAxis)), tensor.strides),
          builder.coordinate(tensor.dims, kTokenAxis) < lengths};
}

TokenTensor as_bf16(Lowering& op, Value value) {
  return {op.builder().stored(cast(value, Dtype::kBFloat16), row_major_strides(value.dims()))};
}

TokenTensor dequantized(Lowering& op, std::string_view port) {
  Value stored = op.raw(port);
  if (const std::optional<View> offsets = op.ragged_offsets(port)) {
    const auto [offset, exists] = ragged_elements(op, port, *offsets);
    stored = op.builder().gather(op.view(port), offset, exists);
  }
  return as_bf16(op, cast(stored, Dtype::kFloat32) * product_of(op, {format("DESCALE_{}", port)}));
}

/// The declared strides of the scales say nothing. They are those of one matrix, which has the tokens of all heads,
/// each padded, along one side and the features along the other. `axis` is the side that is cut into blocks.
TokenTensor dequantized_blocks(Lowering& op, std::string_view port, int axis) {
  Builder& builder = op.builder();
  const std::string scales_port = format("SCALES_{}", port);
  Tensor scales = op.tensor(scales_port);
  const Dims given = scales.dims;
  const Dims& dims = op.dims(port);
  scales.dims = {given[kBatchAxis] * given[kHeadAxis] * given[kTokenAxis], given[kFeatureAxis]};
  scales.strides = axis == kFeatureAxis ? Dims{2, 1} : Dims{1, 2};
  std::vector<Value> at{builder.coordinate(dims, kTokenAxis), builder.coordinate(dims, kFeatureAxis)};
  at[axis - kTokenAxis] = at[axis - kTokenAxis] / kMxBlock;
  at[0] = at[0] + builder.index({dims[kBatchAxis], dims[kHeadAxis], 1, 1},
                                {given[kHeadAxis] * given[kTokenAxis], given[kTokenAxis], 0, 0});
  const Value scale =
      builder.gather(op.reordered(scales_port), ScaleTiles(scales).offset(at), builder.constant(1, Dtype::kBool));
  return as_bf16(op, cast(op.raw(port), Dtype::kFloat32) * cast(scale, Dtype::kFloat32));
}

/// Programs declare any strides, but the size of a tiled buffer follows from which axis they make the fastest.
void put_blocks_last(Inference& op, std::string_view scales, int axis) {
  op.require_rank(scales, 4, 4);
  op.replace_strides(scales,
                     packed_strides(op.dims(scales), {kBatchAxis, kHeadAxis, kTokenAxis + kFeatureAxis - axis, axis}));
}

void require_block_scales(Inference& op, std::string_view port, int axis) {
  const std::string scales = format("SCALES_{}", port);
  put_blocks_last(op, scales, axis);
  op.require_type(scales, {DataType::FP8_E8M0});
  Dims needed = op.dims(port);
  needed[axis] = round_up(ceil_div(needed[axis], kMxBlock), 4);
  needed[kTokenAxis + kFeatureAxis - axis] = round_up(needed[kTokenAxis + kFeatureAxis - axis], 128);
  if (!is_tiled(op.tensor(scales)) || op.dims(scales) != needed) {
    op.fail(Status::GRAPH_NOT_SUPPORTED, "{} must have dims {} and the reordering F8_128x4", op.describe(scales),
            needed);
  }
}

/// `factor` is a scale times its descale, which need not be 1.
void write_gradient(Lowering& op, std::string_view port, const TokenTensor& exact, Value factor) {
  Builder& builder = op.builder();
  const Value real = builder.load(exact.view) * factor;
  op.out(format("Amax_{}", port), maximum(reduce(Reducer::kMax, abs(real), all_axes(4)), 0.0));
  const Value scaled = real * product_of(op, {format("SCALE_{}", port)});
  if (const std::optional<View> offsets = op.ragged_offsets(port)) {
    const auto [offset, exists] = ragged_elements(op, port, *offsets);
    builder.scatter(cast(scaled, op.tensor(port).dtype), op.destination(port), offset, exists);
  } else {
    op.out(port, scaled);
  }
}

void lower_quantized_backward(Lowering& op, const std::shared_ptr<AttentionBackward>& attention) {
  attention->d_q = temporary(op.builder(), op.dims("Q"));
  attention->d_k = temporary(op.builder(), op.dims("K"));
  attention->d_v = temporary(op.builder(), op.dims("V"));
  lower_backward(op, attention);
  write_gradient(op, "dQ", attention->d_q, product_of(op, {"SCALE_dP", "DESCALE_dP"}));
  write_gradient(op, "dK", attention->d_k, product_of(op, {"SCALE_dP", "DESCALE_dP"}));
  write_gradient(op, "dV", attention->d_v, product_of(op, {"SCALE_S", "DESCALE_S"}));
}

void infer_quantized_backward(Inference& op) {
  infer_backward(op);
  for (const char* port : {"Amax_dQ", "Amax_dK", "Amax_dV", "Amax_dP"}) require_float_output(op, port, {1, 1, 1, 1});
  require_scalars(op, {"DESCALE_Q", "DESCALE_K", "DESCALE_V", "DESCALE_O", "DESCALE_dO", "SCALE_dQ", "SCALE_dK",
                       "SCALE_dV", "SCALE_S", "DESCALE_S", "SCALE_dP", "DESCALE_dP"});
}

void decompose_fp8_backward(Lowering& op) {
  const auto attention = std::make_shared<AttentionBackward>();
  attention->q = dequantized(op, "Q");
  attention->k = dequantized(op, "K");
  attention->v = dequantized(op, "V");
  attention->o = dequantized(op, "O");
  attention->d_o = dequantized(op, "dO");
  if (is_fp8(op.tensor("Q").dtype) && is_fp8(op.tensor("dO").dtype))
    attention->rounding = {.probabilities = op.tensor("Q").dtype, .gradients = op.tensor("dO").dtype};
  lower_quantized_backward(op, attention);
}

void infer_mxfp8(Inference& op) {
  infer_forward(op);
  require_block_scales(op, "Q", kFeatureAxis);
  require_block_scales(op, "K", kFeatureAxis);
  require_block_scales(op, "V", kTokenAxis);
  for (const char* port : {"PAGE_TABLE_K", "PAGE_TABLE_V"}) {
    if (op.has(port)) op.fail(Status::GRAPH_NOT_SUPPORTED, "{} is given, but MXFP8 cannot be paged", op.describe(port));
  }
}

void decompose_mxfp8(Lowering& op) {
  const auto attention = std::make_shared<AttentionForward>();
  attention->q = dequantized_blocks(op, "Q", kFeatureAxis);
  attention->k = dequantized_blocks(op, "K", kFeatureAxis);
  attention->v = dequantized_blocks(op, "V", kTokenAxis);
  lower_forward(op, attention, {product_of(op, {"ATTN_SCALE"}), product_of(op, {}), product_of(op, {})});
}

void infer_mxfp8_backward(Inference& op) {
  infer_quantized_backward(op);
  for (const char* port : {"Q", "K", "V"}) require_block_scales(op, port, kFeatureAxis);
  put_blocks_last(op, "SCALES_dO", kFeatureAxis);
  for (const char* port : {"SCALES_Q_T", "SCALES_K_T", "SCALES_dO_T"}) put_blocks_last(op, port, kTokenAxis);
}

void decompose_mxfp8_backward(Lowering& op) {
  const auto attention = std::make_shared<AttentionBackward>();
  attention->q = dequantized_blocks(op, "Q", kFeatureAxis);
  attention->k = dequantized_blocks(op, "K", kFeatureAxis);
  attention->v = dequantized_blocks(op, "V", kFeatureAxis);
  attention->o = as_bf16(op, op.raw("O"));
  attention->d_o = as_bf16(op, op.raw("dO"));
  if (is_fp8(op.tensor("Q").dtype)) attention->rounding.probabilities = op.tensor("Q").dtype;
  lower_quantized_backward(op, attention);
}

const std::string kPythonTail =
    "attn_scale=None, use_padding_mask: padding_mask=False, seq_len_q=None, seq_len_kv=None, "
    "use_causal_mask: causal_mask=False, use_causal_mask_bottom_right: causal_mask_bottom_right=False, "
    "diagonal_alignment=TOP_LEFT, left_bound=None, right_bound=None, use_deterministic_algorithm: deterministic=False, "
    "dropout: (dropout_probability, SEED, OFFSET) | (DROPOUT_MASK, DROPOUT_SCALE, DROPOUT_SCALE_INV)=None, ..., "
    "sink_token=None, dSink_token=None)";
const std::string kFp8BackwardPython =
    "sdpa_fp8_backward(q, k, v, o, dO, stats, descale_q, descale_k, descale_v, descale_o, descale_dO, descale_s, "
    "descale_dP, scale_s, scale_dQ, scale_dK, scale_dV, scale_dP, " +
    kPythonTail;
const std::string kMxfp8BackwardPython =
    "sdpa_mxfp8_backward(q, q_T, k, k_T, v, o_f16: O, dO_f16: dO, dO: dO_FP8, dO_T, stats, descale_q: SCALES_Q, "
    "descale_q_T: SCALES_Q_T, descale_k: SCALES_K, descale_k_T: SCALES_K_T, descale_v: SCALES_V, descale_dO: "
    "SCALES_dO, "
    "descale_dO_T: SCALES_dO_T, " +
    kPythonTail;

}  // namespace
}  // namespace sdpa

extern const OpDef kSdpaFp8Backward{
    .name = "sdpa_fp8_backward",
    .summary =
        "The gradients of sdpa_fp8, each stored times its scale. The amaxes are of real values; Amax_dP is that of "
        "the gradient of Q * K^T. That gradient is rounded to the type of dO after scale_dP, and the probabilities "
        "to the type of Q after scale_s.",
    .inputs = sdpa::backward_inputs({"Q", "K", "V", "O", "dO", "Stats", "DESCALE_Q", "DESCALE_K", "DESCALE_V",
                                     "DESCALE_O", "DESCALE_dO", "DESCALE_S", "DESCALE_dP", "SCALE_S", "SCALE_dQ",
                                     "SCALE_dK", "SCALE_dV", "SCALE_dP"}),
    .attributes = sdpa::with_common_attributes({}),
    .outputs = sdpa::backward_outputs({"Amax_dQ", "Amax_dK", "Amax_dV", "Amax_dP"}),
    .spellings =
        {.python = {sdpa::kFp8BackwardPython},
         .cpp_class = "SDPA_fp8_backward_attributes",
         .cpp_calls =
             {"sdpa_fp8_backward(Q, K, V, O, dO, Stats, DESCALE_Q, DESCALE_K, DESCALE_V, DESCALE_O, DESCALE_dO, "
              "DESCALE_S, DESCALE_dP, SCALE_S, SCALE_dQ, SCALE_dK, SCALE_dV, SCALE_dP)"},
         .cpp_setters = sdpa::backward_setters()},
    .check = sdpa::check_common,
    .infer = sdpa::infer_quantized_backward,
    .decompose = sdpa::decompose_fp8_backward,
};

extern const OpDef kSdpaMxfp8{
    .name = "sdpa_mxfp8",
    .summary =
        "sdpa on fp8 tensors with an E8M0 scale for each 32 values, in the F8_128x4 order: along the features of Q and "
        "K, "
        "and along the tokens of V.",
    .inputs = sdpa::forward_inputs({"Q", "K", "V", "SCALES_Q", "SCALES_K", "SCALES_V"}),
    .attributes = sdpa::forward_attributes(),
    .outputs = sdpa::forward_outputs({"Amax_O"}),
    .spellings =
        {.python =
             {"sdpa_mxfp8(q, k, v, descale_q: SCALES_Q, descale_k: SCALES_K, descale_v: SCALES_V, attn_scale=None, "
              "use_causal_mask: causal_mask=False, use_causal_mask_bottom_right: causal_mask_bottom_right=False, "
              "diagonal_alignment=TOP_LEFT, diagonal_band_left_bound: left_bound=None, "
              "diagonal_band_right_bound: right_bound=None, ..., generate_stats=None, sink_token=None, "
              "unfuse_fma=False)"},
         .cpp_class = "SDPA_attributes",
         .cpp_calls = {"sdpa_fp8(Q, K, V, SCALES_Q, SCALES_K, SCALES_V)"}},
    .check = sdpa::check_forward,
    .infer = sdpa::infer_mxfp8,
    .decompose = sdpa::decompose_mxfp8,
};

extern const OpDef kSdpaMxfp8Backward{
    .name = "sdpa_mxfp8_backward",
    .summary =
        "The gradients of sdpa_mxfp8, with Q, K and V all scaled along their features. It reads the 16-bit dO; the fp8 "
        "dO and the _T tensors, which hold the same values quantised along the tokens, are not read.",
    .inputs = sdpa::backward_inputs({"Q", "Q_T", "K", "K_T", "V", "O", "dO", "dO_FP8", "dO_T", "Stats", "SCALES_Q",
                                     "SCALES_Q_T", "SCALES_K", "SCALES_K_T", "SCALES_V", "SCALES_dO", "SCALES_dO_T"}),
    .attributes = sdpa::with_common_attributes({}),
    .outputs = sdpa::backward_outputs({"Amax_dQ", "Amax_dK", "Amax_dV"}),
    .spellings =
        {.python = {sdpa::kMxfp8BackwardPython},
         .cpp_class = "SDPA_fp8_backward_attributes",
         .cpp_calls =
             {"sdpa_fp8_backward(Q, Q_T, K, K_T, V, O, dO, dO_FP8, dO_T, Stats, SCALES_Q, SCALES_Q_T, SCALES_K, "
              "SCALES_K_T, SCALES_V, SCALES_dO, SCALES_dO_T)"}},
    .check = sdpa::check_common,
    .infer = sdpa::infer_mxfp8_backward,
    .decompose = sdpa::decompose_mxfp8_backward,
};

}  // namespace treadle
