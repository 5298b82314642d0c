// The launch arguments of the depthwise kernels. A row runs along the last spatial axis, and the others are outer axes.
#pragma once

#include "numeric/divisor.h"

namespace treadle::kernels::depthwise {

inline constexpr int kThreads = 128;
inline constexpr int kMaxOuterAxes = 2;  ///< The faster one first.

struct ImageParams {
  void* data;
  int64_t sample_stride, channel_stride;
  int64_t outer_strides[kMaxOuterAxes];
  uint32_t column_bytes;
  int width;
};

/// Tap t of position p meets position (p * numerator + first + t * step) / denominator of the source, if that is whole.
struct OuterAxis {
  int taps, source_extent;
  int numerator, first, step;
  Divisor denominator;
  Divisor positions;
};

/// The taps along a row are taken a chunk at a time. How one chunk lies on the source is compiled in.
struct WindowParams {
  OuterAxis outer[kMaxOuterAxes];
  int row_taps, chunks;
  int origin, chunk_step;  ///< In the source's columns.
};

/// The forward pass and the data gradient. Threads count through (sample, strip, channels, outer axes, innermost), and
/// the innermost are strips or channels, whichever are neighbours in memory.
struct CorrelationParams {
  ImageParams source;
  const void* filter;
  int filter_channel_stride, filter_tap_stride;
  WindowParams windows;
  Divisor innermost, channel_groups, strips;
  int threads, width;
};

/// Sums over all pixels. Warps count through (slice, channels, part), and leave [slice][sum][channel].
struct SliceParams {
  float* sums;
  int sum_count, channels;
  Divisor parts, channel_groups;
  int warps;
  int strips, slice_strips;
  Divisor row_strips;
};

/// A part is one chunk of taps.
struct WeightGradientParams {
  ImageParams image, gradient;
  WindowParams windows;
  SliceParams slices;
};

inline constexpr int kTileRows = 8, kTileChannels = 64, kTilePixelBytes = 2 * kTileChannels;

/// Blocks count through (slice, channels), and tiles through (sample, rows, columns).
struct TiledGradientParams {
  TensorMap image, gradient;
  float* sums;  ///< [slice][tap][channel].
  int channels, tiles, slices;
  int width, height;  ///< Of the gradient.
  int origins[2];     ///< The first column and row of the image that a window meets.
  Divisor channel_groups, column_tiles, row_tiles;
};

/// The sums are those of the taps, and then that of the bias.
struct CausalBackwardParams {
  ImageParams x, dy, dx;
  const void *filter, *bias;
  int64_t filter_channel_stride, filter_tap_stride, bias_stride;
  SliceParams slices;
};

}  // namespace treadle::kernels::depthwise
