#include "graph/anchors/convolution.h"

#include <algorithm>

#include "graph/anchors/matmul.h"
#include "graph/builder.h"
#include "support/format.h"

namespace treadle {
namespace {

View operand_of(Value value, Dtype accumulate) {
  View view = factor_of(value, accumulate).view;
  if (!surely_overlaps(view.dims, view.strides)) return view;
  Builder& builder = *value.builder;
  return builder.stored(builder.load(view), packed_strides(view.dims, channels_last_order(rank_of(view.dims))));
}

}  // namespace

bool ConvolutionGeometry::is_pointwise() const {
  const auto all = [](const Dims& values, int64_t wanted) {
    return std::ranges::count(values, wanted) == std::ssize(values);
  };
  return taps() == 1 && all(stride, 1) && all(padding, 0) && spatial_dims(image) == spatial_dims(result);
}

bool ConvolutionGeometry::has_short_positions() const {
  return std::max({volume(image, ~axis_bit(1)), volume(result, ~axis_bit(1)), volume(filter)}) <= int64_t{1} << 30;
}

ConvolutionGeometry::TapPositions ConvolutionGeometry::tap_positions(int axis) const {
  const int64_t first = (is_flipped ? (filter[2 + axis] - 1) * dilation[axis] : 0) - padding[axis];
  return {static_cast<int>(first), static_cast<int>(is_flipped ? -dilation[axis] : dilation[axis])};
}

const Dims& Convolution::output_dims() const {
  return pass == Pass::kForward ? geometry.result : pass == Pass::kDataGradient ? geometry.image : geometry.filter;
}

std::string Convolution::describe() const {
  constexpr std::string_view kNames[] = {"convolution", "convolution data gradient", "convolution weight gradient"};
  return format("{} {} {} x {} {}", kNames[static_cast<int>(pass)], name_of(a.dtype), a.dims, name_of(b.dtype), b.dims);
}

Value convolve(Convolution::Pass pass, const ConvolutionGeometry& geometry, Value a, Value b, Dtype accumulate) {
  auto convolution = std::make_shared<Convolution>();
  convolution->pass = pass;
  convolution->geometry = geometry;
  convolution->sum_dtype = sum_dtype_of(accumulate, a, b);
  convolution->a = operand_of(a, convolution->sum_dtype);
  convolution->b = operand_of(b, convolution->sum_dtype);
  const Value result = a.builder->anchor(convolution, convolution->output_dims(), convolution->sum_dtype);
  a.builder->prefer_layout(result, channels_last_order(rank_of(geometry.image)));
  return result;
}

}  // namespace treadle
