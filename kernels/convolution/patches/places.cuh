// Convolutions of images with few channels, where a block of depth for each tap would be nearly empty. TMA loads the
// patch under a box of pixels once, and the windows are picked from it in shared memory.
#pragma once

#include "convolution/pixels.cuh"

namespace treadle::kernels::convolution {

/// The patch under the box whose first pixel is `first`.
struct PatchPlace {
  static constexpr int kElementBytes = 2, kPieceElements = 16 / kElementBytes;
  const WindowParams& p;
  Pixel first;

  TREADLE_DEVICE int start(int axis) const {
    return first.positions[axis] * p.axes[axis].stride - p.patch.padding[axis];
  }
  /// TMA starts each row on a multiple of 16 bytes, this many elements early.
  TREADLE_DEVICE int skipped() const { return start(0) * p.patch.row_channels & (kPieceElements - 1); }

  /// One thread calls it.
  TREADLE_DEVICE void load(uint32_t address, const TensorMap& map, uint32_t barrier) const {
    const int at[] = {start(0) * p.patch.row_channels - skipped(), start(1), start(2), 0, first.positions[kSampleAxis]};
    ptx::mbarrier_arrive_expect_bytes(barrier, p.patch.bytes);
    ptx::tma_load(address, map, at, barrier);
  }
};

/// The bytes from the first window of a patch to that of a pixel within the box.
TREADLE_DEVICE int window_corner(const WindowParams& p, const Pixel& pixel) {
  int corner = pixel.positions[kSampleAxis] * p.patch.strides[kSampleAxis];
#pragma unroll
  for (int axis = 0; axis < kSpatialAxes; ++axis)
    corner += pixel.positions[axis] * p.axes[axis].stride * p.patch.strides[axis];
  return corner;
}

/// The bytes from a window's corner to one of its elements.
TREADLE_DEVICE int element_offset(const WindowParams& p, int tap, int channel) {
  const TapOffsets offsets(p, tap);
  int offset = channel * p.patch.channel_stride;
#pragma unroll
  for (int axis = 0; axis < kSpatialAxes; ++axis)
    offset += (offsets.along[axis] + p.patch.padding[axis]) * p.patch.strides[axis];
  return offset;
}

}  // namespace treadle::kernels::convolution
