// The fifty pointwise modes, in terms of the few functions that kernels have.
#include <numbers>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

using Mode = PointwiseMode_t;

constexpr std::array kPorts{"IN_0", "IN_1", "IN_2"};

size_t input_count(Mode mode) {
  using enum Mode;
  switch (mode) {
    case BINARY_SELECT: return 3;
    case SQRT:
    case RELU_FWD:
    case TANH_FWD:
    case SIGMOID_FWD:
    case ELU_FWD:
    case GELU_FWD:
    case SOFTPLUS_FWD:
    case SWISH_FWD:
    case ERF:
    case IDENTITY:
    case GELU_APPROX_TANH_FWD:
    case GEN_INDEX:
    case EXP:
    case LOG:
    case NEG:
    case ABS:
    case CEIL:
    case COS:
    case FLOOR:
    case RSQRT:
    case SIN:
    case LOGICAL_NOT:
    case TAN:
    case RECIPROCAL: return 1;
    default: return 2;
  }
}

void infer(Inference& op) {
  const Mode mode = op.get<Mode>("mode");
  const std::span ports(kPorts.data(), input_count(mode));
  // The original ignores a second input to IDENTITY, and programs pass one.
  if (mode != Mode::IDENTITY && ports.size() < kPorts.size() && op.has(kPorts[ports.size()])) {
    op.fail(kMismatch, "mode {} takes {} inputs, but {} is set", mode, ports.size(), kPorts[ports.size()]);
  }
  Dims dims;
  for (const char* port : ports) {
    // A scalar that carries its value takes the rank of its neighbours.
    const auto joint = op.tensor(port).embedded ? dims : broadcast_dims(dims, op.dims(port));
    if (!joint) {
      op.fail(Status::SHAPE_DEDUCTION_FAILED,
              "{} does not broadcast with the dims {} of the inputs before it: on each axis the "
              "extents must be equal, or one of them 1",
              op.describe(port), dims);
    }
    dims = *joint;
  }
  op.default_dims("OUT_0", dims.empty() ? op.dims("IN_0") : dims);
  dims = op.dims("OUT_0");
  const char* model = "IN_0";
  for (const char* port : ports) {
    op.require_broadcasts_to(port, dims);
    if (volume(op.dims(port)) > volume(op.dims(model))) model = port;
  }
  op.shape_like("OUT_0", model, dims);
  if (mode == Mode::GEN_INDEX) op.axis("axis", "OUT_0", op.get<int64_t>("axis"));
}

/// Each activation beside its derivative. An attribute that is not set adds no term to the kernel.
class Activations {
 public:
  Activations(Lowering& op, Value x) : op_(op), x_(x) {}

  Value relu() {
    Value y = op_.has("relu_lower_clip_slope") ? select(x_ > lower(), x_, leak()) : maximum(x_, lower());
    return op_.has("relu_upper_clip") ? minimum(y, setting("relu_upper_clip")) : y;
  }
  Value relu_gradient(Value loss) {
    const Argument below = op_.has("relu_lower_clip_slope") ? Argument(loss * setting("relu_lower_clip_slope")) : 0.0;
    const Value gradient = select(x_ > lower(), loss, below);
    return op_.has("relu_upper_clip") ? select(x_ < setting("relu_upper_clip"), gradient, 0) : gradient;
  }

  Value elu() { return select(x_ > 0, x_, times("elu_alpha", apply(Function::kExpm1, {x_}))); }
  Value elu_slope() { return select(x_ > 0, 1, times("elu_alpha", exp(x_))); }

  Value gelu() { return x_ * normal_cdf(); }
  Value gelu_slope() {
    return normal_cdf() + x_ * exp(x_ * x_ * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  }

  // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its accuracy in the negative tail.
  Value gelu_tanh() { return x_ * tanh_gate(); }
  Value gelu_tanh_slope() {
    // In this order a saturated gate gives zero before the powers of x can overflow.
    const Value gate = tanh_gate(), first = gate * (1 - gate) * x_;
    return gate + first * kLinear + first * x_ * x_ * (3 * kCubic);
  }

  Value softplus() {
    const Value z = times("softplus_beta", x_);
    const Value y = maximum(z, 0) + apply(Function::kLog1p, {exp(-abs(z))});
    return op_.has("softplus_beta") ? y / setting("softplus_beta") : y;
  }
  Value softplus_slope() { return sigmoid(times("softplus_beta", x_)); }

  Value swish() { return x_ * sigmoid(times("swish_beta", x_)); }
  Value swish_slope() {
    const Value z = times("swish_beta", x_), gate = sigmoid(z);
    return gate + gate * (1 - gate) * z;
  }

 private:
  static constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715 * kLinear;

  Value setting(const char* name) {
    return op_.builder().parameter(op_.get<double>(name), is_floating(x_.dtype()) ? x_.dtype() : Dtype::kFloat64);
  }
  Value times(const char* name, Value value) { return op_.get_or(name, 1.0) == 1 ? value : value * setting(name); }
  Argument lower() { return op_.has("relu_lower_clip") ? Argument(setting("relu_lower_clip")) : 0.0; }
  Value leak() {
    const Value slope = setting("relu_lower_clip_slope");
    return op_.has("relu_lower_clip") ? lower() + slope * (x_ - lower()) : slope * x_;
  }
  Value normal_cdf() { return apply(Function::kErf, {x_ * (1 / std::numbers::sqrt2)}) * 0.5 + 0.5; }
  Value tanh_gate() { return sigmoid(x_ * (x_ * x_ * kCubic + kLinear)); }

  Lowering& op_;
  Value x_;
};

Value unary(Lowering& op, Mode mode, Value x) {
  using enum Mode;
  Activations activations(op, x);
  switch (mode) {
    case ABS: return abs(x);
    case CEIL: return is_integer(x.dtype()) ? x : apply(Function::kCeil, {x});
    case FLOOR: return is_integer(x.dtype()) ? x : floor(x);
    case NEG: return -x;
    case EXP: return exp(x);
    case LOG: return log(x);
    case SQRT: return sqrt(x);
    case RSQRT: return rsqrt(x);
    case RECIPROCAL: return 1 / x;
    case SIN: return sin(x);
    case COS: return cos(x);
    case TAN: return apply(Function::kTan, {x});
    case ERF: return apply(Function::kErf, {x});
    case LOGICAL_NOT: return !x;
    case TANH_FWD: return tanh(x);
    case SIGMOID_FWD: return sigmoid(x);
    case RELU_FWD: return activations.relu();
    case ELU_FWD: return activations.elu();
    case GELU_FWD: return activations.gelu();
    case GELU_APPROX_TANH_FWD: return activations.gelu_tanh();
    case SOFTPLUS_FWD: return activations.softplus();
    case SWISH_FWD: return activations.swish();
    default: return x;
  }
}

Value binary(Lowering& op, Mode mode, Value a, Value b) {
  using enum Mode;
  Activations activations(op, b);
  switch (mode) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case MOD: return a % b;
    case POW: return apply(Function::kPow, {a, b});
    case MAX: return maximum(a, b);
    case MIN: return minimum(a, b);
    case ADD_SQUARE: return a + b * b;
    case CMP_EQ: return equal(a, b);
    case CMP_NEQ: return not_equal(a, b);
    case CMP_GT: return a > b;
    case CMP_GE: return a >= b;
    case CMP_LT: return a < b;
    case CMP_LE: return a <= b;
    case LOGICAL_AND: return a && b;
    case LOGICAL_OR: return a || b;
    case TANH_BWD: return a * (1 - tanh(b) * tanh(b));
    case SIGMOID_BWD: return a * (sigmoid(b) * sigmoid(-b));
    case RELU_BWD: return activations.relu_gradient(a);
    case ELU_BWD: return a * activations.elu_slope();
    case GELU_BWD: return a * activations.gelu_slope();
    case GELU_APPROX_TANH_BWD: return a * activations.gelu_tanh_slope();
    case SOFTPLUS_BWD: return a * activations.softplus_slope();
    default: return a * activations.swish_slope();
  }
}

void decompose(Lowering& op) {
  const Mode mode = op.get<Mode>("mode");
  const auto in = [&](const char* port) {
    // Programs name BOOLEAN as the compute type of a comparison, and mean its result.
    return op.compute_dtype() == Dtype::kBool ? op.raw(port) : op.in(port);
  };
  Value result;
  if (mode == Mode::GEN_INDEX) {
    result = op.builder().coordinate(op.dims("OUT_0"), op.axis("axis", "OUT_0"));
  } else if (mode == Mode::BINARY_SELECT) {
    result = select(op.raw("IN_2"), in("IN_0"), in("IN_1"));
  } else {
    result = input_count(mode) == 1 ? unary(op, mode, in("IN_0")) : binary(op, mode, in("IN_0"), in("IN_1"));
  }
  op.out("OUT_0", result);
}

}  // namespace

// NOLINTBEGIN(bugprone-suspicious-missing-comma): the long signatures take two lines.
extern const OpDef kPointwiseOp{
    .name = "pointwise",
    .summary =
        "Applies one function to each element. Inputs broadcast as in NumPy and are converted to the compute type. A "
        "backward "
        "mode gives loss * f'(input), where input is the forward input.",
    .inputs = {"IN_0", input("IN_1").optional(), input("IN_2").optional()},
    .attributes = {required<Mode>("mode"), attribute<int64_t>("axis"), attribute<double>("relu_lower_clip"),
                   attribute<double>("relu_upper_clip"), attribute<double>("relu_lower_clip_slope"),
                   attribute<double>("swish_beta"), attribute<double>("elu_alpha"), attribute<double>("softplus_beta")},
    .outputs = {"OUT_0"},
    .spellings = {.python =
                      {
                          "add(a: IN_0, b: IN_1, ...) with mode=ADD",
                          "sub(a: IN_0, b: IN_1, ...) with mode=SUB",
                          "mul(a: IN_0, b: IN_1, ...) with mode=MUL",
                          "div(a: IN_0, b: IN_1, ...) with mode=DIV",
                          "add_square(a: IN_0, b: IN_1, ...) with mode=ADD_SQUARE",
                          "logical_and(a: IN_0, b: IN_1, ...) with mode=LOGICAL_AND",
                          "logical_or(a: IN_0, b: IN_1, ...) with mode=LOGICAL_OR",
                          "bias(input: IN_0, bias: IN_1, ...) with mode=ADD",
                          "scale(input: IN_0, scale: IN_1, ...) with mode=MUL",
                          "max(input0: IN_0, input1: IN_1, ...) with mode=MAX",
                          "min(input0: IN_0, input1: IN_1, ...) with mode=MIN",
                          "mod(input0: IN_0, input1: IN_1, ...) with mode=MOD",
                          "pow(input0: IN_0, input1: IN_1, ...) with mode=POW",
                          "cmp_eq(input: IN_0, comparison: IN_1, ...) with mode=CMP_EQ",
                          "cmp_neq(input: IN_0, comparison: IN_1, ...) with mode=CMP_NEQ",
                          "cmp_gt(input: IN_0, comparison: IN_1, ...) with mode=CMP_GT",
                          "cmp_ge(input: IN_0, comparison: IN_1, ...) with mode=CMP_GE",
                          "cmp_lt(input: IN_0, comparison: IN_1, ...) with mode=CMP_LT",
                          "cmp_le(input: IN_0, comparison: IN_1, ...) with mode=CMP_LE",
                          "abs(input: IN_0, ...) with mode=ABS",
                          "ceil(input: IN_0, ...) with mode=CEIL",
                          "floor(input: IN_0, ...) with mode=FLOOR",
                          "neg(input: IN_0, ...) with mode=NEG",
                          "exp(input: IN_0, ...) with mode=EXP",
                          "log(input: IN_0, ...) with mode=LOG",
                          "sqrt(input: IN_0, ...) with mode=SQRT",
                          "rsqrt(input: IN_0, ...) with mode=RSQRT",
                          "reciprocal(input: IN_0, ...) with mode=RECIPROCAL",
                          "sin(input: IN_0, ...) with mode=SIN",
                          "cos(input: IN_0, ...) with mode=COS",
                          "tan(input: IN_0, ...) with mode=TAN",
                          "erf(input: IN_0, ...) with mode=ERF",
                          "identity(input: IN_0, ...) with mode=IDENTITY",
                          "logical_not(input: IN_0, ...) with mode=LOGICAL_NOT",
                          "tanh(input: IN_0, ...) with mode=TANH_FWD",
                          "sigmoid(input: IN_0, ...) with mode=SIGMOID_FWD",
                          "elu(input: IN_0, ...) with mode=ELU_FWD",
                          "gelu(input: IN_0, ...) with mode=GELU_FWD",
                          "gelu_approx_tanh(input: IN_0, ...) with mode=GELU_APPROX_TANH_FWD",
                          "softplus(input: IN_0, ...) with mode=SOFTPLUS_FWD",
                          "relu(input: IN_0, negative_slope: relu_lower_clip_slope=None, lower_clip: "
                          "relu_lower_clip=None, upper_clip: relu_upper_clip=None, ...) with mode=RELU_FWD",
                          "leaky_relu(input: IN_0, negative_slope: relu_lower_clip_slope, ...) with mode=RELU_FWD",
                          "swish(input: IN_0, swish_beta=None, ...) with mode=SWISH_FWD",
                          "tanh_backward(loss: IN_0, input: IN_1, ...) with mode=TANH_BWD",
                          "sigmoid_backward(loss: IN_0, input: IN_1, ...) with mode=SIGMOID_BWD",
                          "elu_backward(loss: IN_0, input: IN_1, ...) with mode=ELU_BWD",
                          "gelu_backward(loss: IN_0, input: IN_1, ...) with mode=GELU_BWD",
                          "gelu_approx_tanh_backward(loss: IN_0, input: IN_1, ...) with mode=GELU_APPROX_TANH_BWD",
                          "softplus_backward(loss: IN_0, input: IN_1, ...) with mode=SOFTPLUS_BWD",
                          "relu_backward(loss: IN_0, input: IN_1, negative_slope: relu_lower_clip_slope=None, "
                          "lower_clip: relu_lower_clip=None, upper_clip: relu_upper_clip=None, ...) with mode=RELU_BWD",
                          "leaky_relu_backward(loss: IN_0, input: IN_1, negative_slope: relu_lower_clip_slope, ...) "
                          "with mode=RELU_BWD",
                          "swish_backward(loss: IN_0, input: IN_1, compute_data_type, swish_beta=None, name) with "
                          "mode=SWISH_BWD",
                          "gen_index(input: IN_0, axis, ...) with mode=GEN_INDEX",
                          "binary_select(input0: IN_0, input1: IN_1, mask: IN_2, ...) with mode=BINARY_SELECT",
                      },
                  .cpp_class = "Pointwise_attributes",
                  .cpp_calls = {"pointwise(IN_0)", "pointwise(IN_0, IN_1)", "pointwise(IN_0, IN_1, IN_2)"},
                  .cpp_setters = {"set_mode(mode)", "set_axis(axis)", "set_relu_lower_clip(relu_lower_clip)",
                                  "set_relu_upper_clip(relu_upper_clip)",
                                  "set_relu_lower_clip_slope(relu_lower_clip_slope)", "set_swish_beta(swish_beta)",
                                  "set_elu_alpha(elu_alpha)", "set_softplus_beta(softplus_beta)"}},
    .infer = infer,
    .decompose = decompose,
};
// NOLINTEND(bugprone-suspicious-missing-comma)

}  // namespace treadle
