#include "graph/ops/normalization.h"

namespace treadle::normalization {
namespace {

void require_inputs_fit(Inference& op) {
  for (const char* port : {"SCALE", "BIAS"}) op.require_broadcasts_to(port, op.dims("X"));
  op.require_broadcasts_to("EPSILON", Dims(op.dims("X").size(), 1));
}

Statistics statistics_of(Lowering& op, Value x, Form form) {
  Statistics statistics;
  if (form.is_centered) {
    statistics.mean = mean(x, form.axes);
    statistics.variance = reduce(Reducer::kSquaredDeviation, x, form.axes) *
                          op.number(1.0 / static_cast<double>(volume(x.dims(), form.axes)));
  } else {
    statistics.variance = mean(x * x, form.axes);
  }
  statistics.inverse_deviation = rsqrt(statistics.variance + op.in("EPSILON"));
  return statistics;
}

void require_real_compute_type(const Inference& op) {
  if (is_floating(op.compute_dtype())) return;
  op.fail(Status::GRAPH_NOT_SUPPORTED, "the compute type is {}, but a norm needs a real floating-point one",
          op.node().compute_type);
}

}  // namespace

void infer_forward(Inference& op, Form form) {
  require_real_compute_type(op);
  require_inputs_fit(op);
  op.shape_like("Y", "X");
  for (const char* port : {"MEAN", "INV_VARIANCE"}) op.shape_like(port, "X", reduced(op.dims("X"), form.axes));
}

Value normalize(Lowering& op, Value x, const Statistics& statistics) {
  Value y = (statistics.mean ? x - statistics.mean : x) * statistics.inverse_deviation;
  if (op.has("SCALE")) y = y * op.in("SCALE");
  return op.has("BIAS") ? y + op.in("BIAS") : y;
}

Statistics decompose_forward(Lowering& op, Form form) {
  const Value x = op.in("X");
  const Statistics statistics = statistics_of(op, x, form);
  op.out("MEAN", statistics.mean);
  op.out("INV_VARIANCE", statistics.inverse_deviation);
  op.out("Y", normalize(op, x, statistics));
  return statistics;
}

void infer_backward(Inference& op, Form form, GradientPorts ports) {
  require_real_compute_type(op);
  require_inputs_fit(op);
  op.require_dims("DY", op.dims("X"));
  for (const char* port : {"MEAN", "INV_VARIANCE"}) op.require_dims(port, reduced(op.dims("X"), form.axes));
  if (!op.has("EPSILON") && !(op.has("INV_VARIANCE") && (op.has("MEAN") || !form.is_centered))) {
    op.fail(Status::ATTRIBUTE_NOT_SET,
            "it needs the statistics that the forward pass saved, or an epsilon to compute them again");
  }
  op.shape_like("DX", "X");
  for (const char* port : {ports.scale, ports.bias}) {
    op.require_dims(port, op.dims("SCALE"));
    op.default_layout(port, layout_order(op.dims("SCALE"), op.tensor("SCALE").strides));
  }
}

void decompose_backward(Lowering& op, Form form, GradientPorts ports) {
  const Value x = op.in("X"), dy = op.in("DY"), scale = op.in("SCALE");
  const bool is_saved = op.has("INV_VARIANCE") && (op.has("MEAN") || !form.is_centered);
  const Statistics statistics = is_saved ? Statistics{.mean = form.is_centered ? op.in("MEAN") : Value{},
                                                      .inverse_deviation = op.in("INV_VARIANCE")}
                                         : statistics_of(op, x, form);
  const Value normal = (form.is_centered ? x - statistics.mean : x) * statistics.inverse_deviation;
  const Dims dims = x.dims();
  const AxisSet scale_axes = spanned_axes(padded_to_rank(scale.dims(), rank_of(dims)));

  // A scale that is constant along the row comes out of the row sums, which then serve its gradient too.
  const bool scale_is_per_row = (scale_axes & form.axes) == 0;
  const Value weighted = scale_is_per_row ? dy : dy * scale;
  // Both sums come before any use of either, so that one pass serves them if the rows are too long to hold.
  const Value slope = mean(weighted * normal, form.axes);
  const Value level = form.is_centered ? mean(weighted, form.axes) : Value{};
  Value dx = weighted - normal * slope;
  if (form.is_centered) dx = dx - level;
  op.out("DX", dx * (scale_is_per_row ? statistics.inverse_deviation * scale : statistics.inverse_deviation));

  const auto gradient = [&](Value terms) {
    return reshape(sum(scale_is_per_row ? sum(terms, form.axes) : terms, ~scale_axes), op.dims("SCALE"));
  };
  op.out(ports.scale, gradient(dy * normal));
  if (op.has(ports.bias)) op.out(ports.bias, gradient(dy));
}

Dims default_input_dims(const NodeReader& op, std::string_view port, AxisSet scale_axes, AxisSet statistics_axes) {
  const Dims& dims = op.dims("X");
  if (port == "DY") return dims;
  if (port == "SCALE" || port == "BIAS") return reduced(dims, ~scale_axes);
  return reduced(dims, port == "EPSILON" || port == "MOMENTUM" ? ~AxisSet{0} : ~statistics_axes);
}

}  // namespace treadle::normalization
