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
///
/// Where a box overhangs the result, TMA gives zeros for the gradient but real pixels for the image, and 0 x NaN would
/// spoil a tap that never meets them. So a second warp waits for the image of such a box, and clears those pixels.
template <class T>
class GradientLoader : public ImageLoader<T> {
 public:
  static constexpr int kWarps = 2;
  static constexpr int kCopiers = 1;
  static constexpr int kRegisters = 72;

  struct Storage {
    static constexpr int kBytes = kGradientStorageBytes;
    static constexpr int kAlignment = sizeof(uint64_t);
    uint32_t address;

    /// The barrier on which the image of an overhanging box lands.
    TREADLE_DEVICE uint32_t landed(int stage) const { return address + stage * kAlignment; }
    TREADLE_DEVICE void initialize() const {
      for (int stage = 0; stage < T::kStages; ++stage) ptx::mbarrier_init(landed(stage), 1);
    }
  };

  TREADLE_DEVICE GradientLoader(const ConvolutionParams& params, int rank, Storage storage)
      : ImageLoader<T>(params, rank), storage_(storage) {}

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) {
      warp == 0 ? load_planes(ring, work, plane_of_a, plane_of_b) : clear_overhangs(ring, work);
    });
  }

 private:
  using Zeros = Vec<uint32_t, 4>;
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

    for_each_box(ring, work, [&](const Pixel& box, int, Stage stage, bool overhangs) {
      if (!ptx::elect_one()) return;
      constexpr int kGradientBytes = T::TileA::Shared::kBytes, kImageBytes = T::TileB::Shared::kBytes;
      const uint32_t image_barrier = overhangs ? storage_.landed(stage) : stage.full;
      ptx::mbarrier_arrive_expect_bytes(stage.full, kGradientBytes + (overhangs ? 0 : kImageBytes));
      if (overhangs) ptx::mbarrier_arrive_expect_bytes(image_barrier, kImageBytes);
      this->copy_box(0, ring.a[stage], gradient.moved<false>(p, box), stage.full);
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        const auto panel = ring.b[stage].template columns<kPanelColumns>(i * kPanelColumns);
        this->copy_box(1, panel, panels[i].template moved<true>(p, box), image_barrier);
      }
    });
  }

  TREADLE_DEVICE void clear_overhangs(Ring<T>& ring, const Work& work) {
    const WindowParams& p = this->windows();
    for_each_box(ring, work, [&](const Pixel&, int depth, Stage stage, bool overhangs) {
      if (overhangs) {
        ptx::mbarrier_wait(storage_.landed(stage), parities_ >> stage & 1);
        parities_ ^= 1 << stage;
#pragma unroll 1
        for (int row = ptx::lane_index(); row < T::kBlockDepth; row += kWarpThreads) {
          if (!Pixel::numbered<kDepthBoxBits>(p, depth + row).overhangs(p)) continue;
#pragma unroll
          for (int column = 0; column < T::kTileColumns; column += sizeof(Zeros) / sizeof(typename T::ElementB))
            ptx::store_shared(ring.b[stage].address_of(row, column), Zeros{});
        }
        matmul::hand_over(stage);
      } else {
        ptx::sync_warp();  // Or a slow lane could miss a whole lap of the ring.
        if (ptx::lane_index() == 0) ring.pipeline.commit(stage);
      }
    });
  }

  /// Calls visit(the box's first pixel, its number, a free stage, whether the box overhangs).
  template <class Visit>
  TREADLE_DEVICE void for_each_box(Ring<T>& ring, const Work& work, Visit visit) const {
    const WindowParams& p = this->windows();
    Pixel box = Pixel::numbered<kDepthBoxBits>(p, work.first_depth);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, box.advance(p))
      visit(box, work.first_depth + block * T::kBlockDepth, ring.pipeline.acquire(), box.last_of_box(p).overhangs(p));
  }

  Storage storage_;
  uint32_t parities_ = 0;  ///< A bit for each stage's barrier.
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
