// Pooling and interpolation over the spatial axes.
#include <cmath>
#include <utility>

#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

using Mode = ResampleMode_t;

constexpr int64_t kLargestSetting = 1 << 20;

Mode mode_of(const NodeReader& op) { return op.get<Mode>("resampling_mode"); }
bool interpolates(const NodeReader& op) { return mode_of(op) == Mode::BILINEAR || mode_of(op) == Mode::NEAREST; }

/// One value of a list of fractions. Pooling takes only whole numbers.
double setting(const NodeReader& op, const char* name, int axis, bool must_be_positive) {
  const Dims pairs = op.get_or(name, Dims{});
  if (pairs.empty() && !must_be_positive) return 0;
  if (rank_of(pairs) != 2 * (op.tensor("X").rank() - 2)) {
    op.fail(pairs.empty() ? Status::ATTRIBUTE_NOT_SET : kMismatch,
            "{} has {} entries, but needs one for each spatial axis of {}", name, pairs.size() / 2, op.describe("X"));
  }
  const int64_t numerator = pairs[2 * static_cast<size_t>(axis - 2)],
                denominator = pairs[2 * static_cast<size_t>(axis - 2) + 1];
  if (numerator < (must_be_positive ? 1 : 0) || denominator < 1 || std::max(numerator, denominator) > kLargestSetting ||
      (numerator % denominator != 0 && !interpolates(op))) {
    op.fail(Status::INVALID_VALUE,
            "{} is {}/{} on axis {}, but must be {} and at most {}, and for pooling a whole number", name, numerator,
            denominator, axis, must_be_positive ? "positive" : "zero or more", kLargestSetting);
  }
  return static_cast<double>(numerator) / static_cast<double>(denominator);
}

void infer(Inference& op) {
  op.require_rank("X", 3, 5);
  Dims dims = op.dims("X");
  for (int axis = 2; axis < rank_of(dims); ++axis) {
    const double window = setting(op, "window", axis, true);
    const double room = static_cast<double>(dims[axis]) + setting(op, "pre_padding", axis, false) +
                        setting(op, "post_padding", axis, false) - window;
    if (room < 0 || dims[axis] == 0)
      op.fail(kMismatch, "on axis {}, a window of {} does not fit into {} with its padding", axis, window,
              op.describe("X"));
    // The margin is far below the least fraction, and far above the rounding error.
    dims[axis] = 1 + static_cast<int64_t>(std::min(room / setting(op, "stride", axis, true) + 1e-9, 0x1p60));
  }
  if (interpolates(op)) {
    op.default_dims("Y", dims);
    if (op.tensor("Y").rank() == rank_of(dims))
      std::copy(op.dims("Y").begin() + 2, op.dims("Y").end(), dims.begin() + 2);
  }
  for (const char* port : {"Y", "Index"}) {
    op.require_dims(port, dims);
    op.default_layout(port, channels_last_order(rank_of(dims)));
  }
  op.default_type("Index", DataType::INT32);
  double taps = 1;
  for (int axis = 2; axis < rank_of(dims); ++axis) taps *= setting(op, "window", axis, true);
  if (taps * static_cast<double>(volume(dims)) > 0x1p50)
    op.fail(Status::GRAPH_NOT_SUPPORTED, "its windows cover over the limit of 2^50 elements");
  if (op.has("Index") && op.tensor("Index").data_type == DataType::INT8 && taps > 128) {
    op.fail(Status::INVALID_VALUE, "{} is INT8, which cannot number the {} positions of a window", op.describe("Index"),
            taps);
  }
}

/// For positions on an axis of X and of Y, times the other's extent. Dividing is far cheaper in 32 bits.
Value scaled_integer(Lowering& op, int axis, int64_t number) {
  const double largest = 2 * static_cast<double>(op.dims("X")[axis]) * static_cast<double>(op.dims("Y")[axis]);
  return op.builder().integer_parameter(number, largest < INT32_MAX ? Dtype::kInt32 : Dtype::kInt64);
}

void take_nearest(Lowering& op) {
  const Dims &from = op.dims("X"), &to = op.dims("Y");
  std::vector<Value> indices = op.builder().coordinates(to);
  for (int axis = 2; axis < rank_of(to); ++axis)
    indices[axis] = indices[axis] * scaled_integer(op, axis, from[axis]) / scaled_integer(op, axis, to[axis]);
  op.out("Y", cast(gather(op.raw("X"), indices), op.compute_dtype()));
}

/// An axis at a time, from the last: its neighbours are the costliest to pick, and the value is then smallest.
void interpolate(Lowering& op) {
  const Tensor& y = op.tensor("Y");
  Value value = op.raw("X");
  for (int axis = y.rank() - 1; axis >= 2; --axis) {
    Dims dims = value.dims();
    const int64_t from = std::exchange(dims[axis], y.dims[axis]), to = dims[axis];
    const auto integer = [&](int64_t number) { return scaled_integer(op, axis, number); };
    std::vector<Value> indices = op.builder().coordinates(dims);
    // In units of 1 / (2 * to) pixels, which makes it exact.
    const Value unit = integer(2 * to), centre = maximum(indices[axis] * integer(2 * from) + integer(from - to), 0),
                left = centre / unit;
    const Value weight = cast(centre - left * unit, op.compute_dtype()) / cast(unit, op.compute_dtype());
    const auto sample = [&](Value index) {
      indices[axis] = index;
      return cast(gather(value, indices), op.compute_dtype());
    };
    const Value early = sample(left);
    value = early * (1 - weight) + sample(minimum(left + 1, integer(from - 1))) * weight;
    op.builder().prefer_layout(value, layout_order(y.dims, y.strides));
  }
  op.out("Y", value);
}

/// The work runs over the taps and then Y's axes in memory order, so that neighbouring threads read neighbouring
/// elements.
void pool(Lowering& op) {
  Builder& builder = op.builder();
  const Tensor& y = op.tensor("Y");
  const AxisList order = layout_order(y.dims, y.strides), place = inverse(order);
  const int spatial_rank = y.rank() - 2;
  const auto whole = [&](const char* name, int axis, bool is_positive) {
    return static_cast<int64_t>(setting(op, name, axis, is_positive));
  };
  Dims dims;
  for (int axis = 2; axis < y.rank(); ++axis) dims.push_back(whole("window", axis, true));
  const Dims window = dims;
  for (const int axis : order) dims.push_back(y.dims[axis]);

  const bool is_max = mode_of(op) == Mode::MAXPOOL;
  const auto padding = op.get_or("padding_mode", is_max ? PaddingMode_t::NEG_INF_PAD : PaddingMode_t::ZERO_PAD);
  std::vector<Value> indices{builder.coordinate(dims, spatial_rank + place[0]),
                             builder.coordinate(dims, spatial_rank + place[1])};
  Value inside = builder.constant(1, Dtype::kBool);
  for (int axis = 2; axis < y.rank(); ++axis) {
    Dims steps(dims.size(), 0);
    steps[axis - 2] = 1;
    steps[spatial_rank + place[axis]] = whole("stride", axis, true);
    const Value index = builder.index(reduced(dims, ~(axis_bit(axis - 2) | axis_bit(spatial_rank + place[axis]))),
                                      steps, -whole("pre_padding", axis, false));
    const Value last = builder.integer_parameter(op.dims("X")[axis] - 1, index.dtype());
    inside = inside && index >= 0 && index <= last;
    indices.push_back(padding == PaddingMode_t::EDGE_VAL_PAD ? minimum(maximum(index, 0), last) : index);
  }
  const bool excludes_padding = mode_of(op) == Mode::AVGPOOL_EXCLUDE_PADDING;
  Value taps = broadcast(cast(gather(op.raw("X"), indices), op.compute_dtype()), dims);
  if (padding == PaddingMode_t::NEG_INF_PAD)
    taps = select(inside, taps, cast(builder.constant(-INFINITY, Dtype::kFloat32), taps.dtype()));
  const AxisSet axes = all_axes(spatial_rank);
  const auto out = [&](const char* port, Value value) {
    op.out(port, permute(reshape(cast(value, op.tensor(port).dtype), permuted(y.dims, order)), place));
  };

  if (excludes_padding)
    return out("Y", sum(select(inside, taps, 0), axes) / maximum(cast(sum(inside, axes), taps.dtype()), 1));
  if (!is_max) return out("Y", mean(taps, axes));
  const Value largest = reduce(Reducer::kMax, taps, axes);
  out("Y", largest);
  if (!op.has("Index")) return;
  Dims steps = row_major_strides(window);
  steps.resize(dims.size());
  const Value tap = builder.index(reduced(dims, ~axes), steps);
  out("Index", reduce(Reducer::kMin, select(equal(taps, largest) || not_equal(taps, taps), tap, INT32_MAX), axes));
}

void decompose(Lowering& op) {
  if (mode_of(op) == Mode::NEAREST) return take_nearest(op);
  mode_of(op) == Mode::BILINEAR ? interpolate(op) : pool(op);
}

bool has_index(const NodeReader& op) {
  return op.get_or("resampling_mode", Mode::NOT_SET) == Mode::MAXPOOL &&
         op.get_or("generate_index", !op.get_or("is_inference", true));
}

}  // namespace

extern const OpDef kResample{
    .name = "resample",
    .summary =
        "Pools or interpolates over the axes from 2 on. Y has 1 + (extent + paddings - window) / stride positions. "
        "Index is the row-major place "
        "of the first maximum in its window. NEAREST and BILINEAR scale to Y's dims, as PyTorch's interpolate does "
        "without align_corners.",
    .inputs = {"X"},
    .attributes = {required<Mode>("resampling_mode"), attribute<PaddingMode_t>("padding_mode"),
                   required<Dims>("window"), required<Dims>("stride"), attribute<Dims>("pre_padding"),
                   attribute<Dims>("post_padding"), attribute<bool>("generate_index"), attribute<bool>("is_inference")},
    .outputs = {"Y", output("Index").when(has_index)},
    .spellings = {{"resample(input: X, mode: resampling_mode, window: window as fractions, stride: stride as "
                   "fractions, pre_padding: pre_padding as fractions=[], "
                   "post_padding: post_padding as fractions=[], padding_mode=NOT_SET, generate_index=False, ...)"},
                  "Resample_attributes",
                  {"resample(X)"},
                  {"set_resampling_mode(resampling_mode)", "set_padding_mode(padding_mode)",
                   "set_window(window as fractions)", "set_stride(stride as fractions)",
                   "set_pre_padding(pre_padding as fractions)", "set_post_padding(post_padding as fractions)",
                   "set_generate_index(generate_index)", "set_is_inference(is_inference)"}},
    .infer = infer,
    .decompose = decompose,
};

}  // namespace treadle
