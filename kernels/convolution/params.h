// The launch arguments of convolutions on the Hopper matmul's main loop. Pixels are numbered a box at a time, so that
// one TMA box holds a tile's pixels for one tap, and TMA's filling with zeros is the padding.
#pragma once

#include "matmul/params.h"

namespace treadle::kernels::convolution {

/// Axes run from the fastest outwards: up to three spatial ones, and then the samples.
inline constexpr int kSpatialAxes = 3;
inline constexpr int kPixelAxes = kSpatialAxes + 1;
inline constexpr int kSampleAxis = kSpatialAxes;

/// A box has 2^bits pixels: more where they are the product's rows than where they are its depth.
inline constexpr int kRowBoxBits = 7;
inline constexpr int kDepthBoxBits = 6;

struct BoxAxis {
  Divisor boxes;
  int shift, bits;  ///< The field of a pixel's number that counts along this axis within its box.
};

inline constexpr int kMaxPhases = 8;

/// The positions of a strided data gradient that leave one remainder. They have taps of their own, perhaps none.
/// Other passes have one phase.
struct Phase {
  int taps;
  int first_tap;  ///< Its number among all the filter's taps.
  int offset;
};

/// Tap t of position i of a phase meets position i * stride + offset + t * tap_step of the source.
struct WindowAxis {
  int extent;  ///< All phases together.
  int stride, tap_step;
  int filter_step;  ///< Between the numbers of a phase's taps.
  Divisor filter_taps;
  Divisor phase_count;
  Phase phases[kMaxPhases];
};

/// An image's tensor map is over its channels and the pixel axes. Groups and planes lie along some of those.
struct ImageParams {
  int group_steps[matmul::kMapRank];
  int plane_step;  ///< Along the samples.
};

/// A box with a halo is wider along axis 0 by what its taps reach. That axis is then the outermost of the box and of
/// its tensor map, so each tap's pixels are consecutive rows.
struct HaloParams {
  int bytes;
  int before;  ///< The positions ahead of those that the first tap meets.
};

inline constexpr int kMostHaloBytes = 3 * (matmul::kDepthBytes << kRowBoxBits) / 2;
inline constexpr int kHaloStorageBytes = matmul::kMaxStages * sizeof(uint32_t);
inline constexpr int kGradientStorageBytes = matmul::kMaxStages * sizeof(uint64_t);

/// A patch is all that the windows of a box cover. Its tensor map is over (row, two spatial axes, channel, sample).
struct PatchParams {
  int bytes;
  int row_channels;  ///< Those that lie within a row: all or one.
  int padding[kSpatialAxes];
  int strides[kPixelAxes], channel_stride;  ///< Bytes of shared memory.
};

/// The forward pass cuts a window into lines along axis 0, and gives each a whole number of slots of the depth.
struct SlotParams {
  const void* filter;
  int64_t filter_strides[kPixelAxes], filter_channel_stride;
  int lead;  ///< An empty slot ahead of each line lets pairs of elements be read as aligned words.
  Divisor line_slots;
  int rounds;
};

inline constexpr int kRoundSlots = 80;
inline constexpr int kMaxSlots = 12 * kRoundSlots;
inline constexpr int kSlotTableBytes = kMaxSlots * 2 * sizeof(uint16_t) + (sizeof(uint32_t) << kRowBoxBits);

inline constexpr int kPatchBytesPerPixel = 96;  ///< The room for a patch.
inline constexpr int kPatchRingBytes = 4 * kPatchBytesPerPixel << kRowBoxBits;
inline constexpr int kMaxWindowElements = 1024;
inline constexpr int kPatchBarrierBytes = 128;
inline constexpr int kPatchStorageBytes = kPatchRingBytes + kMaxWindowElements * sizeof(int) + kPatchBarrierBytes;

struct alignas(matmul::HopperParams) WindowParams {
  BoxAxis boxes[kPixelAxes];
  Divisor phase_boxes;  ///< The rows of a product hold one phase after another.
  int samples;
  int taps;
  /// Of a group of the source. Where they come by TMA, each tap has whole blocks of them.
  Divisor channels;
  int batch_taps;  ///< In a weight gradient, the taps in the columns of one batch entry: all or one.
  Divisor group_batches;
  ImageParams images[2];
  HaloParams halo;
  PatchParams patch;
  SlotParams slots;
  WindowAxis axes[kSpatialAxes];
};

struct ConvolutionParams : matmul::HopperParams {
  WindowParams windows;
};

}  // namespace treadle::kernels::convolution
