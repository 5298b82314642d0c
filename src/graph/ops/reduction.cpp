// Reductions and softmax.
#include <cmath>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

void infer_reduction(Inference& op) {
  const Dims& dims = op.dims("X");
  const Dims& built = op.tensor("Y").built_dims;
  op.default_dims("Y", built.size() == dims.size() ? reduced(dims, ~spanned_axes(built)) : dims);
  if (op.tensor("Y").rank() != rank_of(dims) || !broadcasts_to(op.dims("Y"), dims)) {
    op.fail(kMismatch, "{} must have the dims of {}, with 1 on the axes to reduce", op.describe("Y"), op.describe("X"));
  }
  op.default_layout("Y", channels_last_order(rank_of(dims)));
}

Value squared_magnitude(Value x) {
  if (!is_complex(x.dtype())) return x * x;
  const Value imaginary = apply(Function::kImag, {x}), real = cast(x, imaginary.dtype());
  return real * real + imaginary * imaginary;
}

Value magnitude(Value x) { return is_complex(x.dtype()) ? sqrt(squared_magnitude(x)) : abs(x); }

Value reduce_by_mode(ReductionMode_t mode, Value x, AxisSet axes) {
  using enum ReductionMode_t;
  switch (mode) {
    case MUL: return reduce(Reducer::kProduct, x, axes);
    case MUL_NO_ZEROS: return reduce(Reducer::kProduct, select(cast(x, Dtype::kBool), x, 1), axes);
    case MIN: return reduce(Reducer::kMin, x, axes);
    case MAX: return reduce(Reducer::kMax, x, axes);
    case AMAX: return volume(x.dims()) == 0 ? sum(magnitude(x), axes) : reduce(Reducer::kMax, magnitude(x), axes);
    case AVG: return mean(x, axes);
    case NORM1: return sum(magnitude(x), axes);
    case NORM2: return sqrt(sum(squared_magnitude(x), axes));
    default: return sum(x, axes);
  }
}

void infer_softmax(Inference& op) {
  const Dims rows = reduced(op.dims("P"), axis_bit(op.axis("axis", "P")));
  op.require_broadcasts_to("SINK", rows);
  op.shape_like("S", "P");
  for (const char* port : {"Stats", "Max", "Sum_exp"}) op.shape_like(port, "P", rows);
}

void decompose_softmax(Lowering& op) {
  const AxisSet axes = axis_bit(op.axis("axis", "P"));
  const Value x = op.in("P");
  Value largest = reduce(Reducer::kMax, x, axes);
  if (op.has("SINK")) largest = maximum(largest, op.in("SINK"));
  // A row that is masked throughout has nothing to subtract, and gives zeros.
  const Value is_empty = equal(largest, -INFINITY), shift = select(is_empty, 0, largest);
  const Value weights = exp(x - shift);
  Value total = sum(weights, axes);
  if (op.has("SINK")) total = total + exp(op.in("SINK") - shift);
  op.out("Max", largest);
  op.out("Sum_exp", total);
  op.out("Stats", shift + log(total));
  op.out("S", weights * select(is_empty, 0, 1 / total));
}

}  // namespace

extern const OpDef kReductionOp{
    .name = "reduction",
    .summary =
        "Reduces over the axes on which the program gives Y extent 1. The order of the sum is fixed, so the result is "
        "repeatable.",
    .inputs = {"X"},
    .attributes = {required<ReductionMode_t>("mode"), attribute<bool>("is_deterministic")},
    .outputs = {"Y"},
    .spellings = {{"reduction(input: X, mode, ...)"},
                  "Reduction_attributes",
                  {"reduction(X)"},
                  {"set_mode(mode)", "set_is_deterministic(is_deterministic)"}},
    .infer = infer_reduction,
    .decompose =
        [](Lowering& op) {
          op.out("Y", reduce_by_mode(op.get<ReductionMode_t>("mode"), op.in("X"), ~spanned_axes(op.dims("Y"))));
        },
};

extern const OpDef kSoftmax{
    .name = "softmax",
    .summary =
        "Softmax along one axis, by default the last. A row of -inf gives zeros. SINK is one more logit for each row. "
        "On request it also "
        "writes each row's Max, its Sum_exp about that, and Stats = Max + log(Sum_exp).",
    .inputs = {"P", input("SINK").optional()},
    .attributes = {attribute<int64_t>("axis")},
    .outputs = {"S", output("Stats").given(), output("Max").given(), output("Sum_exp").given()},
    .spellings = {{"softmax(input: P, axis=-1, sink=None, stats=None, max=None, sum_exp=None, ...)"},
                  "Softmax_attributes",
                  {"softmax(P)"},
                  {"set_axis(axis)", "set_sink(SINK)", "set_stats(Stats)", "set_max(Max)", "set_sum_exp(Sum_exp)"}},
    .infer = infer_softmax,
    .decompose = decompose_softmax,
};

}  // namespace treadle
