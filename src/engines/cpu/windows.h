// The windows of a convolution as a matrix, which is never whole in memory. It has a row for each channel and tap, and
// a column for each sample and pixel of the result.
#pragma once

#include "engines/cpu/indices.h"
#include "engines/cpu/product.h"
#include "graph/anchors/convolution.h"

namespace treadle::cpu {

class Windows {
 public:
  /// Consecutive elements of a row that lie inside the image, and the same of each later channel among the rows.
  struct Run {
    int64_t at;      ///< In a row-major block of the matrix.
    int64_t offset;  ///< In the image.
    int64_t count, channels;
  };

  /// `strides` are the image's.
  Windows(ConvolutionGeometry geometry, Dims strides) : geometry_(std::move(geometry)), strides_(std::move(strides)) {}

  /// Windows of one pixel: a row is a channel of the tensor.
  static Windows of_pixels(const View& tensor);

  /// Padding reads as zero.
  template <class T>
  void read(Dtype dtype, const std::byte* image, Interval rows, Interval columns, Aligned<T>& block) {
    block.assign(rows.size() * columns.size(), T{});
    for_each_run(rows, columns, [&](int64_t at, int64_t offset, int64_t step, int64_t count) {
      read_factor(dtype, image, offset, step, count, &block[at]);
    });
  }

  /// Adds each element of the block to the one of the image that it would be read from.
  template <class T>
  void add_to(T* image, Interval rows, Interval columns, const Aligned<T>& block) {
    for_each_run(rows, columns, [&](int64_t at, int64_t offset, int64_t step, int64_t count) {
      const T* __restrict from = &block[at];
      for (int64_t i = 0; i < count; ++i) image[offset + i * step] += from[i];
    });
  }

  /// Calls `visit(tap, column, offset)` wherever a tap meets the image's first channel. Columns count from the first.
  template <class Visit>
  void for_each_tap(Interval columns, Visit visit) {
    for_each_run({0, geometry_.taps()}, columns, [&](int64_t at, int64_t offset, int64_t step, int64_t count) {
      const int64_t tap = at / columns.size(), column = at % columns.size();
      for (int64_t i = 0; i < count; ++i) visit(tap, column + i, offset + i * step);
    });
  }

 private:
  template <class Visit>
  void for_each_run(Interval rows, Interval columns, Visit visit) {
    find_runs(rows, columns);
    const int64_t step = geometry_.stride.back() * strides_.back(), channel_pitch = geometry_.taps() * columns.size();
    for (const Run& run : runs_) {
      for (int64_t channel = 0; channel < run.channels; ++channel)
        visit(run.at + channel * channel_pitch, run.offset + channel * strides_[1], step, run.count);
    }
  }

  void find_runs(Interval rows, Interval columns);

  ConvolutionGeometry geometry_;
  Dims strides_;
  std::vector<Run> runs_;
};

}  // namespace treadle::cpu
