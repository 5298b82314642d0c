// Convolutions as implicit matrix products. For each tap, TMA loads the box of pixels again, moved by that tap.
#pragma once

#include "convolution/pixels.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

/// `a` is the source, and `b` the filter: a matrix for each group and tap.
template <class T>
class TapLoader : public ImageLoader<T> {
 public:
  using ImageLoader<T>::ImageLoader;

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    if (work.blocks == 0) return;
    const Pixel pixel =
        Pixel::numbered<kRowBoxBits>(this->windows(), work.row + this->template own_part<T::kTileRows>(0));
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, pixel, plane_of_a, plane_of_b); });
  }

 private:
  /// A place along the depth. It moves by additions alone, since one thread must keep up with the tensor cores.
  struct Cursor {
    Coordinates source;
    int filter_tap = 0;
    int channel;
    int taps[kSpatialAxes] = {}, tap_counts[kSpatialAxes];

    TREADLE_DEVICE Cursor(const WindowParams& p, const Pixel& pixel, Coordinates corner, int depth)
        : source(corner), channel(take_digit(depth, p.channels)) {
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis) {
        const Phase& phase = pixel.phase(p, axis);
        tap_counts[axis] = phase.taps;
        source.along(axis) += phase.offset;
        filter_tap += phase.first_tap;
        if (depth == 0) continue;  // Only the later parts of a split tile have to divide.
        move(p, axis, uint32_t(depth) % phase.taps);
        depth = uint32_t(depth) / phase.taps;
      }
    }

    TREADLE_DEVICE void move(const WindowParams& p, int axis, int steps) {
      taps[axis] += steps;
      source.along(axis) += steps * p.axes[axis].tap_step;
      filter_tap += steps * p.axes[axis].filter_step;
    }

    TREADLE_DEVICE void advance(const WindowParams& p) {
      channel += T::kBlockDepth;
      if (channel < p.channels.value) return;
      channel = 0;
      bool carries = true;
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis) {
        const bool wraps = carries && taps[axis] + 1 == tap_counts[axis];
        move(p, axis, wraps ? -taps[axis] : carries);
        carries = wraps;
      }
    }
  };

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, const Pixel& pixel, int plane_of_a,
                                  int plane_of_b) const {
    const WindowParams& p = this->windows();
    Work first_tap = work;
    first_tap.batch *= p.taps;
    const auto filter = this->source_of(1, first_tap, plane_of_b);
    Cursor cursor(p, pixel, this->origin(0, work.batch, plane_of_a, 0).template moved<true>(p, pixel),
                  work.first_depth);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, cursor.advance(p)) {
      Coordinates place = cursor.source;
      place.channel() += cursor.channel;
      auto matrix = filter;
      matrix.batch[0] += cursor.filter_tap;  // The taps lie along the first batch axis of the filter's map.
      const Stage stage = ring.pipeline.acquire();
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, (T::kTileRows + filter.lines) * matmul::kDepthBytes);
        this->copy_box(0, ring.a[stage], place, stage.full);
        this->template copy<T::kMajorB>(ring.b[stage], matrix, cursor.channel, stage.full);
      }
    }
  }
};

/// `a` is the result's gradient, and `b` the image. Each panel of a tile's columns has one tap.
template <class T>
class GradientLoader : public ImageLoader<T> {
 public:
  static constexpr int kRegisters = 72;

  using ImageLoader<T>::ImageLoader;

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, plane_of_a, plane_of_b); });
  }

 private:
  static constexpr int kPanels = T::TileB::Shared::kPanels;
  static constexpr int kPanelColumns = T::TileB::Shared::kPanelColumns;

  /// Within a box.
  TREADLE_DEVICE Pixel own_pixel(int factor) const {
    return Pixel::numbered<kDepthBoxBits>(this->windows(), this->template own_part<T::kBlockDepth>(factor));
  }

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b) const {
    const WindowParams& p = this->windows();
    int group = work.batch;
    const int first_tap = take_digit(group, p.group_batches) * p.batch_taps;
    const Coordinates gradient = this->origin(0, group, plane_of_a, work.row).template moved<false>(p, own_pixel(0));
    Coordinates panels[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      int tap = work.column + i * kPanelColumns;
      panels[i] = this->origin(1, group, plane_of_b, take_digit(tap, p.channels)).template moved<true>(p, own_pixel(1));
      const TapOffsets offsets(p, first_tap + tap);
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis) panels[i].along(axis) += offsets.along[axis];
    }

    Pixel box = Pixel::numbered<kDepthBoxBits>(p, work.first_depth);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, box.advance(p)) {
      const Stage stage = ring.pipeline.acquire();
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, (T::kTileRows + T::kTileColumns) * matmul::kDepthBytes);
        this->copy_box(0, ring.a[stage], gradient.moved<false>(p, box), stage.full);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          const auto panel = ring.b[stage].template columns<kPanelColumns>(i * kPanelColumns);
          this->copy_box(1, panel, panels[i].template moved<true>(p, box), stage.full);
        }
      }
    }
  }
};

struct BoxRows : PixelRows {
  template <class T>
  using Loader = TapLoader<T>;
};

struct BoxDepth : PixelDepth {
  template <class T>
  using Loader = GradientLoader<T>;
};

}  // namespace treadle::kernels::convolution
