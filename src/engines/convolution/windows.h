// How the windows of a pass lie on their source, and the boxes in which a kernel takes the pixels.
#pragma once

#include <array>

#include "convolution/params.h"
#include "engines/matmul/problem.h"
#include "graph/anchors/convolution.h"

namespace treadle::convolutions {

using namespace kernels::convolution;  // NOLINT(google-build-using-namespace): the two sides of one interface.
using Pass = Convolution::Pass;

/// A number for each pixel axis, from the fastest outwards.
using PixelDims = std::array<int64_t, kPixelAxes>;

/// From the extents or strides of (N, C, spatial...). The axes that it lacks get `absent`.
PixelDims pixel_dims(const Dims& dims, int64_t absent);

class Windows {
 public:
  /// Why the kernels cannot count this convolution's positions or phases; empty if they can.
  static std::string obstacle(const Convolution& convolution);

  explicit Windows(const Convolution& convolution);

  /// Takes the box with the least cost in all. `cost_of` gives that of one box, or infinity. Returns whether any suits.
  bool choose_box(const std::function<double(const PixelDims& box)>& cost_of);
  /// Numbers the pixels of a box so that axis 0 is the slowest.
  void put_axis_0_last();

  /// The first `pixels` of the box.
  PixelDims box(int pixels) const;
  int box_pixels() const { return 1 << box_bits_; }
  /// The product's rows or depth: all the boxes, with their overhang.
  int64_t numbered_pixels() const;
  int64_t phases() const;

  WindowParams params{};

 private:
  int box_bits_;
  int spatial_rank_;
  PixelDims positions_{};  ///< Of one phase.
  int64_t boxes_ = 0;      ///< Likewise.
};

}  // namespace treadle::convolutions
