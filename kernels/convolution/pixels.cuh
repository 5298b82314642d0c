// From the numbers of pixels and taps to their places.
#pragma once

#include "convolution/params.h"
#include "matmul/loader.cuh"

namespace treadle::kernels::convolution {

using matmul::Ring;
using matmul::Work;

struct Pixel {
  int positions[kPixelAxes];  ///< Within its phase.
  int phases[kSpatialAxes];

  /// The first of its box.
  template <bool kHasPhases = false>
  static TREADLE_DEVICE Pixel of_box(const WindowParams& p, int box) {
    Pixel pixel{};
    if constexpr (kHasPhases) {
      int phase = box;
      box = take_digit(phase, p.phase_boxes);
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis) pixel.phases[axis] = take_digit(phase, p.axes[axis].phase_count);
    }
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis)
      pixel.positions[axis] = (axis == kSampleAxis ? box : take_digit(box, p.boxes[axis].boxes)) << p.boxes[axis].bits;
    return pixel;
  }

  template <int kBoxBits, bool kHasPhases = false>
  static TREADLE_DEVICE Pixel numbered(const WindowParams& p, int number) {
    Pixel pixel = of_box<kHasPhases>(p, number >> kBoxBits);
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis)
      pixel.positions[axis] += number >> p.boxes[axis].shift & ((1 << p.boxes[axis].bits) - 1);
    return pixel;
  }

  /// From the first pixel of a box to that of the next, in a pass without phases.
  TREADLE_DEVICE void advance(const WindowParams& p) {
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis) {
      const BoxAxis& along = p.boxes[axis];
      positions[axis] += 1 << along.bits;
      if (axis == kSampleAxis || positions[axis] >> along.bits < along.boxes.value) return;
      positions[axis] = 0;
    }
  }

  /// Whether it lies past the result's far edges, in a pass without phases. Its window may still lie on the image.
  TREADLE_DEVICE bool overhangs(const WindowParams& p) const {
    bool beyond = false;
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis) beyond |= positions[axis] >= p.axes[axis].extent;
    return beyond;
  }

  /// Of the box whose first pixel this is.
  TREADLE_DEVICE Pixel last_of_box(const WindowParams& p) const {
    Pixel last = *this;
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis) last.positions[axis] += (1 << p.boxes[axis].bits) - 1;
    return last;
  }

  TREADLE_DEVICE const Phase& phase(const WindowParams& p, int axis) const { return p.axes[axis].phases[phases[axis]]; }
};

/// Where a tap lies from a position times its stride, in a pass without phases.
struct TapOffsets {
  int along[kSpatialAxes];

  TREADLE_DEVICE TapOffsets(const WindowParams& p, int tap) {
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      const WindowAxis& window = p.axes[axis];
      along[axis] = window.phases[0].offset + take_digit(tap, window.filter_taps) * window.tap_step;
    }
  }
};

/// The forward pass and the data gradient: the rows are pixels, and the depth runs over taps and their channels.
/// A tile's place is worked out on the slow uniform datapath, so only the kernels that need phases pay for them.
template <bool kHasPhases_>
struct PixelRows : matmul::MatrixForm {
  using Params = ConvolutionParams;
  static constexpr bool kHasPhases = kHasPhases_;

  static TREADLE_DEVICE int depth_of(const Params& p, const Work& work) {
    if constexpr (!kHasPhases) return work.depth_end;
    const Pixel pixel = Pixel::of_box<true>(p.windows, work.row >> kRowBoxBits);
    int depth = p.windows.channels.value;
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis) depth *= pixel.phase(p.windows, axis).taps;
    return depth;
  }

  static TREADLE_DEVICE int result_row(const Params& p, int row, bool inside) {
    const Pixel pixel = Pixel::numbered<kRowBoxBits, kHasPhases>(p.windows, row);
    uint32_t flat = pixel.positions[kSampleAxis];
    inside &= pixel.positions[kSampleAxis] < p.windows.samples;
#pragma unroll
    for (int axis = kSpatialAxes - 1; axis >= 0; --axis) {
      const WindowAxis& window = p.windows.axes[axis];
      const int position = pixel.positions[axis] * (kHasPhases ? window.phase_count.value : 1) + pixel.phases[axis];
      inside &= position < window.extent;
      flat = flat * window.extent + position;
    }
    return inside ? int(flat) : matmul::kNowhere;
  }
};

/// The weight gradient: the depth runs over pixels, and the columns over taps and their channels.
struct PixelDepth : matmul::MatrixForm {
  using Params = ConvolutionParams;
};

/// A place in an image's tensor map.
struct Coordinates {
  int at[matmul::kMapRank];

  TREADLE_DEVICE int& channel() { return at[0]; }
  TREADLE_DEVICE int& along(int pixel_axis) { return at[1 + pixel_axis]; }

  TREADLE_DEVICE Coordinates with_axis_0_last() const { return {{at[0], at[2], at[3], at[4], at[1]}}; }

  /// Adds a pixel of the result, or the corner of its window on the source.
  template <bool kIsSource>
  TREADLE_DEVICE Coordinates moved(const WindowParams& p, const Pixel& pixel) const {
    Coordinates sum = *this;
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis)
      sum.along(axis) += pixel.positions[axis] * (kIsSource && axis != kSampleAxis ? p.axes[axis].stride : 1);
    return sum;
  }
};

/// Loads boxes of images by TMA.
template <class T>
class ImageLoader : public matmul::TmaLoader<T> {
 public:
  static constexpr int kRegisters = 56;

  using matmul::TmaLoader<T>::TmaLoader;

 protected:
  TREADLE_DEVICE const WindowParams& windows() const { return static_cast<const ConvolutionParams&>(this->p_).windows; }

  /// The first of a tile's kPixels pixels that this block loads.
  template <int kPixels>
  TREADLE_DEVICE int own_part(int factor) const {
    return this->is_shared(factor) ? this->rank_ * kPixels / T::kCluster : 0;
  }

  TREADLE_DEVICE Coordinates origin(int factor, int group, int plane, int channel) const {
    const ImageParams& image = windows().images[factor];
    Coordinates place{{channel}};
#pragma unroll
    for (int axis = 0; axis < matmul::kMapRank; ++axis) place.at[axis] += group * image.group_steps[axis];
    place.along(kSampleAxis) += plane * image.plane_step;
    return place;
  }

  /// The tile's rows are pixels.
  template <class Tile>
  TREADLE_DEVICE void copy_box(int factor, Tile tile, const Coordinates& place, uint32_t barrier) const {
    this->copy_rows(tile, own_part<Tile::kRows>(factor), this->p_.factor_maps[factor][0], place.at,
                    this->is_shared(factor), barrier);
  }
};

}  // namespace treadle::kernels::convolution
