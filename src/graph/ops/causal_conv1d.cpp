// The short depthwise convolution of state-space and linear-attention layers.
#include <algorithm>

#include "graph/anchors/causal_backward.h"
#include "graph/anchors/convolution.h"
#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

using Pass = Convolution::Pass;

bool has_silu(const NodeReader& op) {
  const auto activation = op.get_or("activation", PointwiseMode_t::IDENTITY);
  if (activation != PointwiseMode_t::IDENTITY && activation != PointwiseMode_t::SWISH_FWD)
    op.fail(Status::INVALID_VALUE, "the activation must be IDENTITY or SWISH_FWD");
  return activation == PointwiseMode_t::SWISH_FWD;
}

void check(const NodeReader& op) { has_silu(op); }

void check_inputs(Inference& op) {
  op.require_rank("X", 3, 3);
  op.require_rank("W", 2, 2);
  const int64_t channels = op.dims("X")[1];
  if (op.dims("W")[0] != channels || op.dims("W")[1] == 0) {
    op.fail(kMismatch, "{} must have one or more taps for each of the {} channels of {}", op.describe("W"), channels,
            op.describe("X"));
  }
  if (op.has("BIAS")) op.require_dims("BIAS", {channels});
}

/// One pass of the convolution. A filter is (D, 1, K) here.
using Convolve = Value (*)(Lowering& op, Pass pass, Value a, Value b);

Value as_anchor(Lowering& op, Pass pass, Value a, Value b) {
  const Dims& dims = op.dims("X");
  const int64_t taps = op.dims("W")[1];
  const ConvolutionGeometry geometry{dims, {dims[1], 1, taps}, dims, {taps - 1}, {0}, {1}, {1}, dims[1]};
  const Value result = convolve(pass, geometry, a, b, op.compute_dtype());
  if (pass != Pass::kWeightGradient) op.builder().prefer_layout(result, op.builder().layout_of(a));
  return result;
}

/// A sum over the box (B, D, K, L).
Value as_reduction(Lowering& op, Pass pass, Value a, Value b) {
  Builder& builder = op.builder();
  const Dims& dims = op.dims("X");
  const int64_t taps = op.dims("W")[1], direction = pass == Pass::kDataGradient ? -1 : 1;
  const Dims box{dims[0], dims[1], taps, dims[2]};
  const auto windows = [&](Value source) {
    const Value position = builder.index({1, 1, taps, dims[2]}, {0, 0, direction, 1}, direction * (1 - taps));
    return cast(gather(source, {builder.coordinate(box, 0), builder.coordinate(box, 1), position}), op.compute_dtype());
  };
  const auto spread = [&](Value value, AxisSet axes) {
    return cast(reshape(value, reduced(box, axes)), op.compute_dtype());
  };
  const AxisSet tap_axis = axis_bit(2), token_axes = axis_bit(0) | axis_bit(3);
  if (pass == Pass::kWeightGradient) {
    const Value sequences = windows(b);
    return reshape(sum(sequences * spread(a, tap_axis), token_axes), {dims[1], 1, taps});
  }
  const Value sequences = windows(a);
  return reshape(sum(sequences * spread(b, token_axes), tap_axis), dims);
}

Value filter_of(Lowering& op) { return reshape(op.raw("W"), {op.dims("W")[0], 1, op.dims("W")[1]}); }

Value preactivation(Lowering& op, Convolve run) {
  const Value z = run(op, Pass::kForward, op.raw("X"), filter_of(op));
  return op.has("BIAS") ? z + reshape(op.in("BIAS"), {1, op.dims("BIAS")[0], 1}) : z;
}

void forward(Lowering& op, Convolve run) {
  const Value z = preactivation(op, run);
  op.out("Y", has_silu(op) ? z * sigmoid(z) : z);
}

void backward(Lowering& op, Convolve run) {
  Value dz = op.raw("DY");
  if (has_silu(op)) {
    const Value z = preactivation(op, run), gate = sigmoid(z);
    dz = op.in("DY") * gate * (1 + z * (1 - gate));
  }
  op.out("DX", run(op, Pass::kDataGradient, dz, filter_of(op)));
  op.out("DW", reshape(run(op, Pass::kWeightGradient, dz, op.raw("X")), op.dims("W")));
  if (op.has("DBIAS"))
    op.out("DBIAS", reshape(sum(cast(dz, op.compute_dtype()), axis_bit(0) | axis_bit(2)), op.dims("BIAS")));
}

bool specialize_forward(Lowering& op) {
  if (volume(op.dims("X")) == 0) return false;
  forward(op, as_anchor);
  return true;
}

bool suits_one_pass(const Lowering& op) {
  const auto is_taken = [&](std::string_view port) {
    return !op.has(port) || is_16_bit_float(op.tensor(port).dtype) || op.tensor(port).dtype == Dtype::kFloat32;
  };
  return op.dims("W")[1] <= CausalBackward::kMaxTaps && op.compute_dtype() == Dtype::kFloat32 &&
         std::ranges::all_of(std::array{"DY", "X", "W", "BIAS", "DX", "DW", "DBIAS"}, is_taken);
}

bool specialize_backward(Lowering& op) {
  if (volume(op.dims("X")) == 0) return false;
  if (!suits_one_pass(op)) {
    backward(op, as_anchor);
    return true;
  }
  auto all = std::make_shared<CausalBackward>();
  all->x = op.view("X");
  all->dy = op.view("DY");
  all->filter = op.view("W");
  all->dx = op.destination("DX");
  all->filter_gradient = op.destination("DW");
  if (op.has("BIAS")) {
    all->bias = op.view("BIAS");
    all->bias_gradient = op.destination("DBIAS");
  }
  all->has_silu = has_silu(op);
  op.builder().run(std::move(all));
  return true;
}

}  // namespace

extern const OpDef kCausalConv1d{
    .name = "causal_conv1d",
    .summary =
        "Y[b, d, t] = activation(BIAS[d] + the sum over k of W[d, k] * X[b, d, t - (K - 1) + k]), with zeros "
        "before the start. X is (B, D, L) with any strides, W is (D, K) and BIAS is (D). The activation is "
        "IDENTITY, or SWISH_FWD for SiLU.",
    .inputs = {"X", "W", input("BIAS").optional()},
    .attributes = {attribute<PointwiseMode_t>("activation")},
    .outputs = {"Y"},
    .spellings = {{"causal_conv1d(x, weight: W, bias=None, activation=IDENTITY, ...)"},
                  "Causal_conv1d_attributes",
                  {"causal_conv1d(X, W)"},
                  {"set_bias(BIAS)", "set_activation(activation)"}},
    .check = check,
    .infer =
        [](Inference& op) {
          check_inputs(op);
          op.shape_like("Y", "X");
        },
    .decompose = [](Lowering& op) { forward(op, as_reduction); },
    .specialize = specialize_forward,
};

extern const OpDef kCausalConv1dBackward{
    .name = "causal_conv1d_backward",
    .summary = "The gradients of causal_conv1d. There is a DBIAS if there is a BIAS.",
    .inputs = {"DY", "X", "W", input("BIAS").optional()},
    .attributes = {attribute<PointwiseMode_t>("activation")},
    .outputs = {"DX", "DW", output("DBIAS").when([](const NodeReader& op) { return op.has("BIAS"); })},
    .spellings = {{"causal_conv1d_backward(grad: DY, x, weight: W, bias=None, activation=IDENTITY, ...)"},
                  "Causal_conv1d_backward_attributes",
                  {"causal_conv1d_backward(DY, X, W)"},
                  {"set_bias(BIAS)", "set_activation(activation)"}},
    .check = check,
    .infer =
        [](Inference& op) {
          check_inputs(op);
          op.require_dims("DY", op.dims("X"));
          op.shape_like("DX", "X");
          op.shape_like("DW", "W");
          if (op.has("BIAS")) op.shape_like("DBIAS", "BIAS");
        },
    .decompose = [](Lowering& op) { backward(op, as_reduction); },
    .specialize = specialize_backward,
};

}  // namespace treadle
