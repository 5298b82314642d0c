// Convolutions of images with few channels, where a block of depth for each tap would be nearly empty. TMA loads the
// patch under a box of pixels once, and the loader's warps lay each pixel's window out as a row of the tile.
#pragma once

#include "convolution/pixels.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

/// The windows are `a` in the forward pass, and `b` in the weight gradient. Their elements come in aligned runs of
/// kRunBytes.
template <class T, int kBoxBits, int kRunBytes>
class PatchLoader : public ImageLoader<T> {
  static constexpr bool kIsForward = kBoxBits == kRowBoxBits;
  static constexpr int kPixels = 1 << kBoxBits;
  using Patch = SharedArray<uint8_t, kPixels * kPatchBytesPerPixel>;
  static constexpr int kSlots = kPatchRingBytes / Patch::kBytes;
  using Slots = Pipeline<kSlots, kWarpgroupWarps>;
  static_assert(Slots::kBytes <= kPatchBarrierBytes && (!kIsForward || T::kTileRows == kPixels));

 public:
  static constexpr int kWarps = kWarpgroupWarps;
  static constexpr int kCopiers = kWarps;
  static constexpr int kRegisters = 104;

  struct Storage {
    static constexpr int kBytes = kPatchStorageBytes;
    static constexpr int kAlignment = 128;
    uint32_t address;

    TREADLE_DEVICE Patch patch(int slot) const { return {address + slot * Patch::kBytes}; }
    /// For each run of a window, its place from the window's corner.
    TREADLE_DEVICE SharedArray<uint32_t, kMaxWindowElements> offsets() const { return {address + kPatchRingBytes}; }
    TREADLE_DEVICE Slots slots() const { return Slots(address + kBytes - kPatchBarrierBytes); }
    TREADLE_DEVICE void initialize() const { slots().initialize(); }
  };

  /// The whole warpgroup calls it.
  TREADLE_DEVICE PatchLoader(const ConvolutionParams& params, int rank, Storage storage)
      : ImageLoader<T>(params, rank), storage_(storage), reading_(storage.slots()), writing_(storage.slots()) {
    const int warp = warp_index();
#pragma unroll 1
    for (int i = 0; i < kSlots - 2; ++i) request_patch(warp);
    const WindowParams& p = params.windows;
    const Pixel own = Pixel::numbered<kBoxBits>(p, own_pixel());
    corner_ = own.positions[kSampleAxis] * p.patch.strides[kSampleAxis];
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis)
      corner_ += own.positions[axis] * p.axes[axis].stride * p.patch.strides[axis];
    list_offsets();
  }

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) {
    if constexpr (kIsForward) {
      const auto filter = this->source_of(1, work, 0);
      with_patch(work.row, warp, [&](uint32_t window) {
#pragma unroll 1
        for (int block = 0; block < work.blocks; ++block) {
          const int depth = work.first_depth + block * T::kBlockDepth;
          const Stage stage = ring.pipeline.acquire();
          if (warp == 0 && ptx::elect_one()) {
            ptx::mbarrier_arrive_expect_bytes(stage.full, filter.lines * matmul::kDepthBytes);
            this->template copy<T::kMajorB>(ring.b[stage], filter, depth, stage.full);
          }
          unfold(ring.a[stage], window, depth, warp, stage, false);
        }
      });
    } else {
#pragma unroll 1
      for (int block = 0; block < work.blocks; ++block) {
        const int depth = work.first_depth + block * T::kBlockDepth;
        const Stage stage = ring.pipeline.acquire();
        if (warp == 0 && ptx::elect_one()) {
          ptx::mbarrier_arrive_expect_bytes(stage.full, T::kTileRows * matmul::kDepthBytes);
          const Pixel box = Pixel::numbered<kBoxBits>(this->windows(), depth);
          this->copy_box(0, ring.a[stage], Coordinates{{work.row}}.moved<false>(this->windows(), box), stage.full);
        }
        // The gradient of a pixel that overhangs is zero, but 0 x NaN is not.
        const bool is_blank =
            Pixel::numbered<kBoxBits>(this->windows(), depth + own_pixel()).overhangs(this->windows());
        with_patch(depth, warp,
                   [&](uint32_t window) { unfold(ring.b[stage], window, work.column, warp, stage, is_blank); });
      }
    }
  }

 private:
  static constexpr int kElementBytes = 2;
  static constexpr int kPieceElements = 16 / kElementBytes;
  static constexpr int kRunElements = kRunBytes / kElementBytes;
  /// A thread has this many elements of its window in flight.
  static constexpr int kStretch = 32;
  static constexpr int kOffsetBarrier = 3;
  using Words = Vec<uint32_t, kStretch / 2>;

  static TREADLE_DEVICE int own_pixel() { return thread_in_warpgroup() % kPixels; }
  TREADLE_DEVICE int window_elements() const { return this->windows().taps * this->windows().channels.value; }

  /// Where the patch of a box starts in its row. TMA starts on the multiple of 16 bytes before that.
  TREADLE_DEVICE int row_start(const Pixel& first) const {
    const WindowParams& p = this->windows();
    return (first.positions[0] * p.axes[0].stride - p.patch.padding[0]) * p.patch.row_channels;
  }

  TREADLE_DEVICE void list_offsets() const {
    const WindowParams& p = this->windows();
    const int runs = round_up(window_elements(), kStretch) / kRunElements;
    for (int run = thread_in_warpgroup(); run < runs; run += kWarpgroupThreads) {
      int number = min(run * kRunElements, window_elements() - kRunElements);
      int offset = take_digit(number, p.channels) * p.patch.channel_stride;
      const TapOffsets tap(p, number);
#pragma unroll
      for (int axis = 0; axis < kSpatialAxes; ++axis)
        offset += (tap.along[axis] + p.patch.padding[axis]) * p.patch.strides[axis];
      storage_.offsets().store(run, offset);
    }
    sync_warpgroup(kOffsetBarrier);
  }

  /// The last warp runs through this block's work ahead of the rest, and starts the load of one more patch.
  TREADLE_DEVICE void request_patch(int warp) {
    if (warp != kWarps - 1) return;
    while (boxes_ahead_ == 0) {
      const typename T::Tiles tiles(this->p_.schedule, 0);
      const int index = tickets_ahead_.next();
      const Work work = tiles.at(min(index, tiles.count() - 1));
      pixel_ahead_ = kIsForward ? work.row : work.first_depth;
      boxes_ahead_ = index >= tiles.count() ? -1 : kIsForward ? 1 : work.blocks;
    }
    if (boxes_ahead_ < 0) return;
    const WindowParams& p = this->windows();
    const Pixel first = Pixel::numbered<kBoxBits>(p, pixel_ahead_);
    const auto start = [&](int axis) { return first.positions[axis] * p.axes[axis].stride - p.patch.padding[axis]; };
    const int at[] = {row_start(first) & -kPieceElements, start(1), start(2), 0, first.positions[kSampleAxis]};
    const Stage slot = writing_.acquire();
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect_bytes(slot.full, p.patch.bytes);
      ptx::tma_load(storage_.patch(slot).address, this->p_.factor_maps[kIsForward ? 0 : 1][0], at, slot.full);
    }
    pixel_ahead_ += kPixels;
    --boxes_ahead_;
  }

  /// `use` is given the address of this thread's window.
  template <class Use>
  TREADLE_DEVICE void with_patch(int first_pixel, int warp, Use use) {
    request_patch(warp);
    const int skipped = row_start(Pixel::numbered<kBoxBits>(this->windows(), first_pixel)) & (kPieceElements - 1);
    const Stage slot = reading_.wait();
    use(storage_.patch(slot).address_of(corner_ + skipped * kElementBytes));
    reading_.release(slot);
  }

  TREADLE_DEVICE Words read_stretch(uint32_t window, int first) const {
    constexpr int kRuns = kStretch / kRunElements;
    Vec<uint32_t, kRuns> offsets;
#pragma unroll
    for (int run = 0; run < kRuns; run += 4)
      insert(offsets, run,
             ptx::load_shared<Vec<uint32_t, 4>>(storage_.offsets().address_of(first / kRunElements + run)));
    Piece<kRunBytes> runs[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs[run] = ptx::load_shared<Piece<kRunBytes>>(window + offsets[run]);
    return make_vec<Words::kCount>([&](int word) -> uint32_t {
      if constexpr (kRunElements == 1)
        return runs[2 * word] | uint32_t{runs[2 * word + 1]} << 16;
      else
        return runs[2 * word / kRunElements][word % (kRunElements / 2)];
    });
  }

  /// Fills the tile's columns with the windows' elements from `first` on. Past their end, the depth gets zeros; columns
  /// are left as they are, since their sums are dropped.
  template <class Tile>
  TREADLE_DEVICE void unfold(Tile tile, uint32_t window, int first, int warp, Stage stage, bool is_blank) const {
#pragma unroll 1
    for (int column = warp * kWarpThreads / kPixels * kStretch; column < Tile::kColumns;
         column += kWarpgroupThreads / kPixels * kStretch) {
      const int count = window_elements() - first - column;
      if (!kIsForward && count <= 0) break;
      Words words = count > 0 && !is_blank ? read_stretch(window, first + column) : Words{};
      if (kIsForward && count > 0 && count < kStretch) {
#pragma unroll
        for (int i = 0; i < Words::kCount; ++i) words[i] &= 2 * i + 1 < count ? ~0U : 2 * i < count ? 0xFFFFU : 0;
      }
#pragma unroll
      for (int i = 0; i < kStretch; i += kPieceElements)
        ptx::store_shared(tile.address_of(own_pixel(), column + i), slice<kPieceElements / 2>(words, i / 2));
    }
    matmul::hand_over(stage);
  }

  Storage storage_;
  Slots reading_, writing_;
  int corner_;  ///< Of this thread's window within a patch.
  matmul::FixedTickets<1> tickets_ahead_{0};
  int pixel_ahead_ = 0, boxes_ahead_ = 0;  ///< The boxes are -1 at the end.
};

template <int kRunBytes>
struct PatchRows : PixelRows {
  template <class T>
  using Loader = PatchLoader<T, kRowBoxBits, kRunBytes>;
};

template <int kRunBytes>
struct PatchDepth : PixelDepth {
  template <class T>
  using Loader = PatchLoader<T, kDepthBoxBits, kRunBytes>;
};

}  // namespace treadle::kernels::convolution
