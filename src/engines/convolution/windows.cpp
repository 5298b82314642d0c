#include "engines/convolution/windows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace treadle::convolutions {
namespace {

using kernels::Divisor;

/// `inner_taps` is the number of the filter's taps on the faster axes.
WindowAxis window_axis(const Convolution& convolution, int axis, int inner_taps) {
  const ConvolutionGeometry& geometry = convolution.geometry;
  const auto taps = static_cast<int>(geometry.filter[2 + axis]), stride = static_cast<int>(geometry.stride[axis]);
  const auto [first, step] = geometry.tap_positions(axis);
  if (convolution.pass != Pass::kDataGradient) {
    return {static_cast<int>(geometry.result[2 + axis]),
            stride,
            step,
            inner_taps,
            Divisor::of(taps),
            Divisor::of(1),
            {{taps, 0, first}}};
  }

  // Position x of the image is met by the taps for which x - first - tap * step is a multiple of the stride.
  const int period = stride / std::gcd(stride, step);
  WindowAxis window{static_cast<int>(geometry.image[2 + axis]),
                    1,
                    -step / (stride / period),
                    period * inner_taps,
                    Divisor::of(taps),
                    Divisor::of(stride)};
  for (int phase = 0; phase < stride; ++phase) {
    for (int tap = 0; tap < std::min(period, taps); ++tap) {
      const int distance = phase - first - tap * step;
      if (distance % stride == 0)
        window.phases[phase] = {ceil_div(taps - tap, period), tap * inner_taps, distance / stride};
    }
  }
  return window;
}

}  // namespace

PixelDims pixel_dims(const Dims& dims, int64_t absent) {
  PixelDims result{absent, absent, absent, dims[0]};
  std::copy(dims.rbegin(), dims.rend() - 2, result.begin());
  return result;
}

std::string Windows::obstacle(const Convolution& convolution) {
  const ConvolutionGeometry& geometry = convolution.geometry;
  if (!geometry.has_short_positions() || geometry.taps() * products::kDepthBytes > INT32_MAX / 4)
    return "its pixels, or the elements of its filter, are over 2^30";
  if (convolution.pass == Pass::kDataGradient && std::ranges::max(geometry.stride) > kMaxPhases)
    return format("it takes data gradients with strides up to {}", kMaxPhases);
  return "";
}

Windows::Windows(const Convolution& convolution)
    : box_bits_(convolution.pass == Pass::kWeightGradient ? kDepthBoxBits : kRowBoxBits),
      spatial_rank_(convolution.geometry.spatial_rank()) {
  params.samples = static_cast<int>(convolution.geometry.image[0]);
  params.taps = 1;
  positions_[kSampleAxis] = params.samples;
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    WindowAxis& window = params.axes[axis];
    window = axis < spatial_rank_ ? window_axis(convolution, spatial_rank_ - 1 - axis, params.taps)
                                  : WindowAxis{1, 1, 0, 0, Divisor::of(1), Divisor::of(1), {{1, 0, 0}}};
    params.taps *= window.filter_taps.value;
    positions_[axis] = ceil_div(window.extent, window.phase_count.value);
  }
}

bool Windows::choose_box(const std::function<double(const PixelDims&)>& cost_of) {
  const auto most_bits = [&](int axis, int left) { return axis < spatial_rank_ ? left : 0; };
  double least = INFINITY;
  PixelDims best{};
  // Of boxes that cost the same, the one with the longest runs of memory comes first.
  for (int x = box_bits_; x >= 0; --x) {
    for (int y = most_bits(1, box_bits_ - x); y >= 0; --y) {
      for (int z = most_bits(2, box_bits_ - x - y); z >= 0; --z) {
        const PixelDims box{1 << x, 1 << y, 1 << z, 1 << (box_bits_ - x - y - z)};
        int64_t boxes = 1;
        for (int axis = 0; axis < kPixelAxes; ++axis) boxes *= ceil_div(positions_[axis], box[axis]);
        const double cost = static_cast<double>(boxes) * cost_of(box);
        if (cost >= least) continue;
        least = cost;
        best = box;
        boxes_ = boxes;
      }
    }
  }
  if (least == INFINITY) return false;
  for (int axis = 0, shift = 0; axis < kPixelAxes; shift += params.boxes[axis++].bits) {
    params.boxes[axis] = {Divisor::of(ceil_div(positions_[axis], best[axis])), shift,
                          std::countr_zero(static_cast<uint64_t>(best[axis]))};
  }
  // The two blocks of a cluster must have the same taps.
  params.phase_boxes = Divisor::of(round_up(boxes_, 2));
  return true;
}

void Windows::put_axis_0_last() {
  BoxAxis& moved = params.boxes[0];
  for (BoxAxis& along : params.boxes) along.shift -= moved.bits;
  moved.shift = box_bits_ - moved.bits;
}

PixelDims Windows::box(int pixels) const {
  PixelDims box{};
  for (int axis = 0; axis < kPixelAxes; ++axis)
    box[axis] = std::clamp(pixels >> params.boxes[axis].shift, 1, 1 << params.boxes[axis].bits);
  return box;
}

int64_t Windows::phases() const {
  int64_t phases = 1;
  for (const WindowAxis& window : params.axes) phases *= window.phase_count.value;
  return phases;
}

int64_t Windows::numbered_pixels() const { return ((phases() - 1) * params.phase_boxes.value + boxes_) << box_bits_; }

}  // namespace treadle::convolutions
