// Convolutions as implicit matrix products. For each tap, TMA loads the box of pixels again, moved by that tap.
#pragma once

#include "convolution/pixels.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

/// The memory of the ring's tiles of `a`, as a ring of boxes with halos. Each serves several stages.
template <class T>
class HaloRing {
 public:
  /// Waits until the stages that read the oldest box are released, and returns its address. The next `stages` read it.
  TREADLE_DEVICE uint32_t acquire(const Ring<T>& ring, int stages) {
    static_assert(kSlots * kMostHaloBytes <= decltype(Ring<T>::a)::kBytes);
    auto ahead = ring.pipeline;
#pragma unroll 1
    for (int waits = waits_[0] > 1 ? waits_[0] : 0; waits > 0; --waits) ahead.acquire();
#pragma unroll
    for (int i = 0; i + 1 < kSlots; ++i) waits_[i] = waits_[i + 1] - stages;
    waits_[kSlots - 1] = T::kStages;
    offset_ = offset_ == (kSlots - 1) * kMostHaloBytes ? 0 : offset_ + kMostHaloBytes;
    return ring.a.address + offset_;
  }

 private:
  /// Enough that three taps never wait for more than their own stage.
  static constexpr int kSlots = (T::kStages + 4) / 3;

  int offset_ = 0;
  int waits_[kSlots] = {};  ///< From the oldest box on: it is free once this many more stages are.
};

/// `a` is the source, and `b` the filter: a matrix for each group and tap. With a halo, the taps along axis 0 share one
/// load of the source, which spares L2: its bandwidth is what limits layers with few filters.
template <class T>
class TapLoader : public ImageLoader<T> {
  static constexpr bool kHasHalo = T::Form::kMovesA;

 public:
  struct Storage {
    static constexpr int kBytes = kHasHalo ? kHaloStorageBytes : 0;
    static constexpr int kAlignment = sizeof(uint32_t);
    uint32_t address;

    TREADLE_DEVICE void initialize() const {}
  };

  TREADLE_DEVICE TapLoader(const ConvolutionParams& params, int rank, Storage) : ImageLoader<T>(params, rank) {}

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) {
    if (work.blocks == 0) return;
    const WindowParams& p = this->windows();
    constexpr bool kLoadsWholeBox = T::kTileRows == 1 << kRowBoxBits && (kHasHalo || T::kCluster == 1);
    const int first = work.row + this->template own_part<T::kTileRows>(0);
    const Pixel pixel = kLoadsWholeBox ? Pixel::of_box<T::Form::kHasPhases>(p, work.row >> kRowBoxBits)
                                       : Pixel::numbered<kRowBoxBits, T::Form::kHasPhases>(p, first);
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, pixel, plane_of_a, plane_of_b); });
  }

 private:
  /// A place along the depth, which runs over the taps of axis 0, then blocks of channels, then the other axes' taps.
  /// It moves by additions alone, since one thread must keep up with the tensor cores.
  struct Cursor {
    Coordinates source;
    int filter_tap = 0;
    int channel = 0;
    int taps[kSpatialAxes] = {}, tap_counts[kSpatialAxes];

    TREADLE_DEVICE Cursor(const WindowParams& p, const Pixel& pixel, Coordinates corner, uint32_t block)
        : source(corner) {
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis) {
        const Phase& phase = pixel.phase(p, axis);
        tap_counts[axis] = phase.taps;
        source.along(axis) += phase.offset;
        filter_tap += phase.first_tap;
        if (block == 0) continue;  // Only the later parts of a split tile have to divide.
        move(p, axis, block % phase.taps);
        block /= phase.taps;
        if (axis > 0) continue;
        channel = p.channels.remainder(block * T::kBlockDepth);
        block = p.channels.quotient(block * T::kBlockDepth);
      }
    }

    TREADLE_DEVICE void move(const WindowParams& p, int axis, int steps) {
      taps[axis] += steps;
      source.along(axis) += steps * p.axes[axis].tap_step;
      filter_tap += steps * p.axes[axis].filter_step;
    }

    /// To the first of the next row of taps along axis 0.
    TREADLE_DEVICE void next_row(const WindowParams& p) {
      if (taps[0] != 0) move(p, 0, -taps[0]);
      channel += T::kBlockDepth;
      if (channel < p.channels.value) return;
      channel = 0;
      const bool wraps = taps[1] + 1 == tap_counts[1];
      move(p, 1, wraps ? -taps[1] : 1);
      if (wraps) move(p, 2, 1);
    }
  };

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, const Pixel& pixel, int plane_of_a, int plane_of_b) {
    const WindowParams& p = this->windows();
    Work first_tap = work;
    first_tap.batch *= p.taps;
    const auto filter = this->source_of(1, first_tap, plane_of_b);
    Cursor cursor(p, pixel, this->origin(0, work.batch, plane_of_a, 0).template moved<true>(p, pixel),
                  uint32_t(work.first_depth) / T::kBlockDepth);
#pragma unroll 1
    for (int left = work.blocks; left > 0; cursor.next_row(p)) {
      const int taps = min(cursor.tap_counts[0] - cursor.taps[0], left);
      load_row(ring, cursor, filter, taps);
      left -= taps;
    }
  }

  template <class Filter>
  TREADLE_DEVICE void load_row(Ring<T>& ring, const Cursor& cursor, Filter filter, int taps) {
    const WindowParams& p = this->windows();
    const WindowAxis& along = p.axes[0];
    Coordinates place = cursor.source;
    place.channel() += cursor.channel;
    filter.batch[0] += cursor.filter_tap;  // The taps lie along the first batch axis of the filter's map.
    const auto load_tap = [&](int source_bytes, auto load_source) {
      const Stage stage = ring.pipeline.acquire();
      if (ptx::elect_one()) {
        load_source(stage);
        ptx::mbarrier_arrive_expect_bytes(stage.full, source_bytes + filter.lines * matmul::kDepthBytes);
        this->template copy<T::kMajorB>(ring.b[stage], filter, cursor.channel, stage.full);
      }
      filter.batch[0] += along.filter_step;
    };

    if constexpr (kHasHalo) {
      const uint32_t halo = halos_.acquire(ring, taps);
      const int skipped = p.halo.before + cursor.taps[0] * along.tap_step;
      const int position_bytes = matmul::kDepthBytes << p.boxes[0].shift;
      uint32_t rows = halo + skipped * position_bytes;
      place.along(0) -= skipped;
      load_tap(p.halo.bytes, [&](Stage stage) {
        ptx::tma_load(halo, this->p_.factor_maps[0][0], place.with_axis_0_last().at, stage.full);
        ring.places_of_a().store(stage, rows);
      });
#pragma unroll 1
      for (int tap = 1; tap < taps; ++tap) {
        rows += along.tap_step * position_bytes;
        load_tap(0, [&](Stage stage) { ring.places_of_a().store(stage, rows); });
      }
    } else {
#pragma unroll 1
      for (int tap = 0; tap < taps; ++tap, place.along(0) += along.tap_step)
        load_tap(T::TileA::Shared::kBytes, [&](Stage stage) { this->copy_box(0, ring.a[stage], place, stage.full); });
    }
  }

  HaloRing<T> halos_;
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

/// The same for a row of taps along axis 0, each of which is a product of its own. Their panels are one box with a
/// halo, each a position further on. No box overhangs the result.
template <class T>
class HaloGradientLoader : public ImageLoader<T> {
 public:
  using ImageLoader<T>::ImageLoader;

  static TREADLE_DEVICE void prefetch_maps(const ConvolutionParams& p) {
    ptx::prefetch_tensor_map(p.factor_maps[0][0]);
    ptx::prefetch_tensor_map(p.factor_maps[1][0]);
  }

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, plane_of_a, plane_of_b); });
  }

 private:
  static_assert(T::kCluster == 1);
  static constexpr int kHaloRows = T::kBlockDepth + (T::kProducts - 1) * T::Form::kPanelRowsOfB;

  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b) const {
    const WindowParams& p = this->windows();
    int group = work.batch;
    const TapOffsets offsets(p, take_digit(group, p.group_batches) * p.batch_taps);
    const Coordinates gradient = this->origin(0, group, plane_of_a, work.row);
    Coordinates image = this->origin(1, group, plane_of_b, work.column);
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis) image.along(axis) += offsets.along[axis];
    image.along(0) -= p.halo.before;

    Pixel box = Pixel::numbered<kDepthBoxBits>(p, work.first_depth);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block, box.advance(p)) {
      const Stage stage = ring.pipeline.acquire();
      if (!ptx::elect_one()) continue;
      const auto copy = [&](int factor, auto tile, const Coordinates& place) {
        tma::load(tile, this->p_.factor_maps[factor][0], place.with_axis_0_last().at, stage.full);
      };
      ptx::mbarrier_arrive_expect_bytes(stage.full, T::TileA::Shared::kBytes + kHaloRows * matmul::kDepthBytes);
      copy(0, ring.a[stage], gradient.moved<false>(p, box));
      copy(1, ring.b[stage].template columns<T::kTileColumns>(0), image.moved<true>(p, box));
    }
  }
};

template <bool kHasPhases>
struct BoxRows : PixelRows<kHasPhases> {
  template <class T>
  using Loader = TapLoader<T>;
};

struct HaloRows : BoxRows<false> {
  static constexpr bool kMovesA = true;
};

struct BoxDepth : PixelDepth {
  template <class T>
  using Loader = GradientLoader<T>;
};

/// kPositionRows pixels of a box have each position along axis 0.
template <int kPositionRows>
struct HaloDepth : PixelDepth {
  template <class T>
  using Loader = HaloGradientLoader<T>;
  static constexpr int kPanelRowsOfB = kPositionRows;
};

}  // namespace treadle::kernels::convolution
