// The weight gradient of an image with few channels. The loader's warps lay each pixel's window out as a row of `b`.
#pragma once

#include "convolution/patches/places.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

/// The windows' elements come in aligned runs of kRunBytes.
template <class T, int kRunBytes>
class UnfoldingLoader : public ImageLoader<T> {
  static constexpr int kPixels = 1 << kDepthBoxBits;
  using Patch = SharedArray<uint8_t, kPixels * kPatchBytesPerPixel>;
  static constexpr int kSlots = kPatchRingBytes / Patch::kBytes;
  using Slots = Pipeline<kSlots, kWarpgroupWarps>;
  static_assert(Slots::kBytes <= kPatchBarrierBytes);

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
  TREADLE_DEVICE UnfoldingLoader(const ConvolutionParams& params, int rank, Storage storage)
      : ImageLoader<T>(params, rank), storage_(storage), reading_(storage.slots()), writing_(storage.slots()) {
    const int warp = warp_index();
#pragma unroll 1
    for (int i = 0; i < kSlots - 2; ++i) request_patch(warp);
    corner_ = window_corner(params.windows, pixel(own_pixel()));
    list_offsets();
  }

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) {
    const WindowParams& p = this->windows();
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const int depth = work.first_depth + block * T::kBlockDepth;
      const Pixel box = Pixel::of_box(p, depth >> kDepthBoxBits);
      const Stage stage = ring.pipeline.acquire();
      if (warp == 0 && ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, T::kTileRows * matmul::kDepthBytes);
        this->copy_box(0, ring.a[stage], Coordinates{{work.row}}.moved<false>(p, box), stage.full);
      }
      request_patch(warp);
      const int skipped = PatchPlace{p, box}.skipped();
      // The gradient of a pixel that overhangs is zero, but 0 x NaN is not.
      const bool is_blank = pixel(depth + own_pixel()).overhangs(p);
      const Stage slot = reading_.wait();
      unfold(ring.b[stage], storage_.patch(slot).address_of(corner_ + skipped * kElementBytes), work.column, warp,
             is_blank);
      matmul::hand_over(stage);
      reading_.release(slot);
    }
  }

 private:
  static constexpr int kElementBytes = PatchPlace::kElementBytes, kPieceElements = PatchPlace::kPieceElements;
  static constexpr int kRunElements = kRunBytes / kElementBytes;
  /// A thread has this many elements of its window in flight.
  static constexpr int kStretch = 32;
  static constexpr int kOffsetBarrier = 3;
  using Words = Vec<uint32_t, kStretch / 2>;

  static TREADLE_DEVICE int own_pixel() { return thread_in_warpgroup() % kPixels; }
  TREADLE_DEVICE int window_elements() const { return this->windows().taps * this->windows().channels.value; }

  TREADLE_DEVICE Pixel pixel(int number) const { return Pixel::numbered<kDepthBoxBits>(this->windows(), number); }

  TREADLE_DEVICE void list_offsets() const {
    const WindowParams& p = this->windows();
    const int runs = round_up(window_elements(), kStretch) / kRunElements;
    for (int run = thread_in_warpgroup(); run < runs; run += kWarpgroupThreads) {
      int number = min(run * kRunElements, window_elements() - kRunElements);
      const int channel = take_digit(number, p.channels);
      storage_.offsets().store(run, element_offset(p, number, channel));
    }
    sync_warpgroup(kOffsetBarrier);
  }

  /// The last warp runs through this block's work ahead of the rest, and starts the load of one more patch.
  TREADLE_DEVICE void request_patch(int warp) {
    if (warp != kWarps - 1) return;
    while (boxes_ahead_ == 0) {
      const matmul::Item item = tickets_ahead_.next(this->p_.schedule);
      const Work work = T::Tiles::work_of(this->p_.schedule, 0, item.exists() ? item : matmul::Item{});
      pixel_ahead_ = work.first_depth;
      boxes_ahead_ = item.exists() ? work.blocks : -1;
    }
    if (boxes_ahead_ < 0) return;
    const PatchPlace place{this->windows(), Pixel::of_box(this->windows(), pixel_ahead_ >> kDepthBoxBits)};
    const Stage slot = writing_.acquire();
    if (ptx::elect_one()) place.load(storage_.patch(slot).address, this->p_.factor_maps[1][0], slot.full);
    pixel_ahead_ += kPixels;
    --boxes_ahead_;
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

  /// Fills the tile's columns with the windows' elements from `first` on. Those past their end are left as they are,
  /// since their sums are dropped.
  template <class Tile>
  TREADLE_DEVICE void unfold(Tile tile, uint32_t window, int first, int warp, bool is_blank) const {
#pragma unroll 1
    for (int column = warp * kWarpThreads / kPixels * kStretch; column < Tile::kColumns;
         column += kWarpgroupThreads / kPixels * kStretch) {
      if (first + column >= window_elements()) break;
      const Words words = is_blank ? Words{} : read_stretch(window, first + column);
#pragma unroll
      for (int i = 0; i < kStretch; i += kPieceElements)
        ptx::store_shared(tile.address_of(own_pixel(), column + i), slice<kPieceElements / 2>(words, i / 2));
    }
  }

  Storage storage_;
  Slots reading_, writing_;
  int corner_;  ///< Of this thread's window within a patch.
  matmul::FixedTickets<typename T::Tiles, 1> tickets_ahead_{0};
  int pixel_ahead_ = 0, boxes_ahead_ = 0;  ///< The boxes are -1 at the end.
};

template <int kRunBytes>
struct PatchDepth : PixelDepth {
  template <class T>
  using Loader = UnfoldingLoader<T, kRunBytes>;
};

}  // namespace treadle::kernels::convolution
