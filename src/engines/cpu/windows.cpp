#include "engines/cpu/windows.h"

namespace treadle::cpu {
namespace {

using Position = std::array<int64_t, 3>;

/// On the spatial axes of a tensor with these dims, for a row-major number that may include the first two.
Position position_of(int64_t number, const Dims& dims) {
  Position position{};
  for (int axis = rank_of(dims) - 1; axis >= 2; number /= dims[axis--]) position[axis - 2] = number % dims[axis];
  return position;
}

/// The least whole number of steps that covers a distance, or 0 if that is negative.
int64_t steps_to(int64_t distance, int64_t step) { return ceil_div(std::max<int64_t>(distance, 0), step); }

}  // namespace

Windows Windows::of_pixels(const View& tensor) {
  const Dims planes{tensor.dims[0], tensor.dims[1], volume(spatial_dims(tensor.dims))};
  const View view = tensor.reshape(planes).value_or(tensor);
  const Dims zeros(view.dims.size() - 2, 0), ones(zeros.size(), 1);
  return {{view.dims, Dims(view.dims.size(), 1), view.dims, zeros, zeros, ones, ones}, view.strides};
}

void Windows::find_runs(Interval rows, Interval columns) {
  const ConvolutionGeometry& g = geometry_;
  const int last = g.spatial_rank() - 1;
  const int64_t taps = g.taps(), pixels = volume(g.result, ~AxisSet{3});
  runs_.clear();
  for (int64_t column = columns.begin, count = 0; column < columns.end; column += count) {
    const Position pixel = position_of(column, g.result);
    count = std::min(columns.end - column, g.result.back() - pixel[last]);
    for (int64_t row = rows.begin; row < std::min(rows.end, rows.begin + taps); ++row) {
      const Position tap = position_of(g.is_flipped ? taps - 1 - row % taps : row, g.filter);
      const auto start = [&](int axis) {
        return pixel[axis] * g.stride[axis] + tap[axis] * g.dilation[axis] - g.padding[axis];
      };
      const int64_t skipped = steps_to(-start(last), g.stride[last]);
      Run run{.at = (row - rows.begin) * columns.size() + column - columns.begin + skipped,
              .offset = column / pixels * strides_[0] + row / taps * strides_[1],
              .count = std::min(count, steps_to(g.image.back() - start(last), g.stride[last])) - skipped,
              .channels = ceil_div(rows.end - row, taps)};
      for (int axis = 0; axis <= last && run.count > 0; ++axis) {
        const int64_t position = start(axis) + (axis == last ? skipped * g.stride[last] : 0);
        if (position < 0 || position >= g.image[2 + axis]) run.count = 0;
        run.offset += run.count > 0 ? position * strides_[2 + axis] : 0;
      }
      if (run.count > 0) runs_.push_back(run);
    }
  }
}

}  // namespace treadle::cpu
