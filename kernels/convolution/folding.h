// The launch arguments of folding.cuh.
#pragma once

#include "convolution/depthwise/params.h"

namespace treadle::kernels::convolution {

inline constexpr int kFoldingWarps = 8;
inline constexpr int kFoldedPixels = 64;  ///< Of the gradient's row, for one segment of the image's.
inline constexpr int kFoldingDepth = 32;  ///< The filters that a warp takes at once.
/// Of the products of one tile of 8 columns: the filter's part for one such step.
inline constexpr int kFoldingFragmentBytes = 8 * kFoldingDepth * 2;

/// In floats. An odd number spreads the pixels over the banks.
TREADLE_HOST_DEVICE constexpr int folding_pitch(int tiles) { return 8 * tiles + 1; }

/// Warps count through (sample, segment, outer axes).
struct FoldingParams {
  depthwise::ImageParams gradient;
  depthwise::WindowParams windows;
  depthwise::OuterAxis row;
  const void* filter;
  int filter_strides[3];  ///< Of filter, channel and tap.
  int filters;
  Divisor steps;  ///< Through the filters.
  int fragments;
  Divisor segments;
  int segment_columns, segment_pixels;
  int items;
};

}  // namespace treadle::kernels::convolution
