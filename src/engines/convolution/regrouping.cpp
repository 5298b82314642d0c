#include "engines/convolution/regrouping.h"

#include <algorithm>

namespace treadle::convolutions {
namespace {

/// Once an axis has been cut in two.
AxisList spatial_axes(int rank) {
  AxisList axes = row_major_order(rank + 1);
  axes.erase(axes.begin(), axes.begin() + 3);
  return axes;
}

View cut(const View& view, int axis, int64_t groups) {
  const int64_t extent = view.dims[axis];
  return view.split(axis, extent == 1 ? Dims{1, 1} : Dims{groups, extent / groups});
}

bool regroup(Expression& expression, const Regrouping& regrouping) {
  expression.dims = regrouping(View{.dims = expression.dims, .strides = Dims(expression.dims.size())}).value().dims;
  for (Operand& operand : expression.operands) {
    std::optional<View> view = regrouping(operand.view);
    if (!view) return false;
    operand.view = std::move(*view);
  }
  return true;
}

}  // namespace

Regrouping Regrouping::of_image(int rank, int64_t groups, bool keeps_samples) {
  AxisList pixels = spatial_axes(rank);
  if (keeps_samples) return {1, groups, {{1}, {0}, pixels, {2}}};
  pixels.insert(pixels.begin(), 0);
  return {1, groups, {{1}, pixels, {2}}};
}

Regrouping Regrouping::of_filter(int rank, int64_t groups, bool keeps_taps) {
  AxisList taps = spatial_axes(rank);
  if (keeps_taps) return {0, groups, {{0}, taps, {1}, {2}}};
  taps.push_back(2);
  return {0, groups, {{0}, {1}, taps}};
}

View Regrouping::ordered(const View& view) const {
  AxisList order;
  for (const AxisList& merged : axes) order.insert(order.end(), merged.begin(), merged.end());
  return cut(view, grouped_axis, groups).permute(order);
}

std::optional<View> Regrouping::operator()(const View& view) const {
  const View apart = ordered(view);
  Dims dims(axes.size(), 1);
  auto extent = apart.dims.begin();
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    for (size_t part = 0; part < axes[axis].size(); ++part) dims[axis] *= *extent++;
  }
  const std::optional<View> merged = apart.reshape(dims);
  return merged ? std::optional(merged->broadcast_to(dims)) : std::nullopt;
}

std::optional<Step> Regrouping::operator()(const Step& step) const {
  Step result{.body = step.body, .reductions = step.reductions};
  if (step.block || step.row_axes != 0 || !regroup(result.body, *this)) return std::nullopt;
  for (Reduction& reduction : result.reductions) {
    if (!regroup(reduction.tail, *this)) return std::nullopt;
    reduction.axes = spanned_axes(result.body.dims) & ~spanned_axes(reduction.tail.dims);
    if (reduction.tail.dims != reduced(result.body.dims, reduction.axes)) return std::nullopt;
  }
  return result;
}

View allocate_channels_last(products::PackedFactors& factors, Dtype dtype, const Dims& dims, int dense_axes) {
  constexpr int64_t kRowBits = 128, kLineBytes = 128;
  View view{.dtype = dtype, .offset = factors.scratch_bytes * 8 / bits_of(dtype), .dims = dims, .strides = dims};
  const AxisList order = channels_last_order(rank_of(dims));
  int64_t elements = 1;
  for (int place = 1; place <= rank_of(dims); ++place) {
    view.strides[order.end()[-place]] = elements;
    elements *= dims[order.end()[-place]];
    if (place == dense_axes) elements = round_up(elements, std::max<int64_t>(kRowBits / bits_of(dtype), 1));
  }
  factors.scratch_bytes += round_up(bytes_of(dtype, elements), kLineBytes);
  factors.repacked_bytes += 2 * bytes_of(dtype, elements);
  return view.broadcast_to(dims);
}

std::optional<Step> regroup_through_copies(Step step, const Regrouping& regrouping, products::PackedFactors& factors,
                                           products::Form& form) {
  const int rank = rank_of(step.body.dims);
  for (Operand& operand : step.body.operands) {
    if (!operand.is_strided_memory()) continue;
    const std::optional<View> matrices = regrouping(operand.view);
    if (matrices && (matrices->strides.back() <= 1 || matrices->strides.end()[-2] == 0)) continue;
    if (operand.is_written() && surely_overlaps(operand.view.dims, operand.view.strides)) return std::nullopt;
    const View copy = allocate_channels_last(factors, operand.view.dtype, step.body.dims, rank);
    operand.is_written() ? form.after.push_back({copy, operand.view}) : form.before.push_back({operand.view, copy});
    operand.view = copy;
  }
  return regrouping(step);
}

}  // namespace treadle::convolutions
