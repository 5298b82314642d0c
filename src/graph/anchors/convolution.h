// Convolutions and their gradients.
#pragma once

#include "graph/value.h"

namespace treadle {

/// The extents that follow the first two.
inline Dims spatial_dims(const Dims& dims) { return {dims.begin() + 2, dims.end()}; }

/// On each spatial axis, tap t of position p of the result meets position p * stride + t * dilation - padding of the
/// image.
struct ConvolutionGeometry {
  Dims image;                  ///< (N, C, spatial...).
  Dims filter;                 ///< (K, C / groups, spatial...).
  Dims result;                 ///< (N, K, spatial...).
  Dims padding, post_padding;  ///< They may be negative.
  Dims stride, dilation;
  int64_t groups = 1;
  bool is_flipped = false;  ///< The filter lists its taps backwards.

  int spatial_rank() const { return rank_of(image) - 2; }
  int64_t taps() const { return volume(spatial_dims(filter)); }
  /// Whether each window is the one pixel at its own position.
  bool is_pointwise() const;
  bool is_depthwise() const { return filter[1] == 1 && filter[0] == groups; }
  /// Whether its pixels and the elements of its filter number at most 2^30, so that kernels can count them in an int.
  bool has_short_positions() const;

  struct TapPositions {
    int first, step;
  };
  /// Where the filter's taps meet the image, from position 0 of the result. It must have short positions.
  TapPositions tap_positions(int axis) const;
};

/// The step's body is its epilogue, over the dims of the tensor that the pass computes. No tensor is empty.
struct Convolution : Anchor {
  enum class Pass : uint8_t {
    kForward,         ///< The result, from a = the image and b = the filter.
    kDataGradient,    ///< The image's gradient, from a = the result's gradient and b = the filter.
    kWeightGradient,  ///< The filter's gradient, from a = the result's gradient and b = the image.
  };

  Pass pass = Pass::kForward;
  ConvolutionGeometry geometry;
  View a, b;                          ///< In any layout, but not broadcast.
  Dtype sum_dtype = Dtype::kFloat32;  ///< As in a Matmul.

  const Dims& output_dims() const;
  std::string describe() const override;
  std::vector<BufferId> reads() const override { return {a.buffer, b.buffer}; }
};

/// Only for an op's `specialize`. The result has the widened type `accumulate`.
Value convolve(Convolution::Pass pass, const ConvolutionGeometry& geometry, Value a, Value b, Dtype accumulate);

}  // namespace treadle
