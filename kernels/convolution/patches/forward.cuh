// The forward pass of an image with few channels. A tile has one stage, which is its patch. The consumers pick the
// windows from that straight into registers, and multiply them by the filter, which stays in shared memory.
#pragma once

#include "convolution/patches/places.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

/// With kReadsWords, each pair of slots is an aligned word of the patch.
template <class T, bool kReadsWords, int kFilterBytes>
class WindowLoader : public ImageLoader<T> {
  using Element = typename T::ElementB;
  using RoundFilter = SharedTile<Element, kRoundSlots, T::kTileColumns>;
  using Windows = RegisterOperand<typename T::ElementA, kRoundSlots>;
  static_assert(T::kIsPingPong && T::kTileRows == 1 << kRowBoxBits && RoundFilter::kPanels == 1);

  /// Where the two slots of a register lie from a window's corner, and the bits of those that are not empty.
  struct Pair {
    uint32_t offsets, mask;
  };
  /// A lane's two pairs of one step.
  struct alignas(16) LanePairs {
    Pair halves[2];
  };

 public:
  static constexpr int kWarps = kWarpgroupWarps;
  static constexpr int kRegisters = 104;

  struct Storage {
    static constexpr int kBytes = kFilterBytes + kSlotTableBytes;
    static constexpr int kAlignment = RoundFilter::kAlignment;
    uint32_t address;

    /// For each tile of columns, each round.
    TREADLE_DEVICE Staged<RoundFilter, 1> filter() const { return {address}; }
    TREADLE_DEVICE SharedArray<uint32_t, T::kTileRows> corners() const { return {address + kFilterBytes}; }
    /// For each step, each lane of a row.
    TREADLE_DEVICE SharedArray<LanePairs, 0> pairs() const { return {corners().address_of(T::kTileRows)}; }
    TREADLE_DEVICE void initialize() const {}
  };

  static TREADLE_DEVICE void prefetch_maps(const ConvolutionParams& p) {
    ptx::prefetch_tensor_map(p.factor_maps[0][0]);
  }

  TREADLE_DEVICE WindowLoader(const ConvolutionParams& params, int rank, Storage storage)
      : ImageLoader<T>(params, rank), storage_(storage) {}

  /// The stage's barrier also publishes what the warpgroup has arranged for it.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int warp) {
    if ((arranged_ >> work.column_tile & 1) == 0) arrange(work);
    if (warp > 0) return;
    const PatchPlace place = place_of(this->windows(), work);
    const Stage stage = ring.pipeline.acquire();
    if (ptx::elect_one()) place.load(ring.a[stage].address, this->p_.factor_maps[0][0], stage.full);
  }

  /// The consumers' side. Picking takes longer than multiplying, so the other consumer need not wait for its turn.
  template <class PassTurn>
  static TREADLE_DEVICE void sum(Ring<T>& ring, const ConvolutionParams& params, const Work& work,
                                 typename T::Sums& sums, PassTurn pass_turn) {
    const WindowParams& p = params.windows;
    const Storage storage{ring.loader_storage};
    const int skipped = place_of(p, work).skipped() - p.slots.lead;
    const Stage stage = ring.wait();
    pass_turn();
    const auto corners = make_vec<2 * T::kBands>([&](int i) {
      const int row = i / 2 * kFragmentRows + T::Band::row(i % 2 * 2);
      return ring.a[stage].address + skipped * PatchPlace::kElementBytes + storage.corners().load(row);
    });
#pragma unroll 1
    for (int round = 0; round < p.slots.rounds; ++round) {
      LanePairs pairs[Windows::kSteps];
#pragma unroll
      for (int step = 0; step < Windows::kSteps; ++step)
        pairs[step] =
            storage.pairs().load((round * Windows::kSteps + step) * kLanesPerRow + ptx::lane_index() % kLanesPerRow);
      const auto filter = wgmma::transposed(storage.filter()[work.column_tile * p.slots.rounds + round]);
      Windows windows[T::kBands];
#pragma unroll
      for (int band = 0; band < T::kBands; ++band) {
#pragma unroll
        for (int i = 0; i < 4 * Windows::kSteps; ++i)
          windows[band].steps[i / 4][i % 4] = pick(corners[2 * band + i % 2], pairs[i / 4].halves[i / 2 % 2]);
        wgmma::accumulate(sums[band], windows[band], filter);
      }
      wgmma::wait<0>(sums, windows);
    }
    ring.pipeline.release_oldest();
  }

 private:
  static TREADLE_DEVICE PatchPlace place_of(const WindowParams& p, const Work& work) {
    return {p, Pixel::of_box(p, work.row >> kRowBoxBits)};
  }

  static TREADLE_DEVICE uint32_t pick(uint32_t corner, Pair pair) {
    if constexpr (kReadsWords) return ptx::load_shared<uint32_t>(corner + pair.offsets) & pair.mask;
    const uint32_t low = ptx::load_shared<uint16_t>(corner + (pair.offsets & 0xFFFF));
    const uint32_t high = ptx::load_shared<uint16_t>(corner + (pair.offsets >> 16));
    return (low | high << 16) & pair.mask;
  }

  /// The filters of one tile of columns, and the first time the tables too.
  TREADLE_DEVICE void arrange(const Work& work) {
    constexpr int kArrangedBarrier = 3;
    const WindowParams& p = this->windows();
    const int thread = thread_in_warpgroup();
    if (arranged_ == 0) storage_.corners().store(thread, window_corner(p, Pixel::numbered<kRowBoxBits>(p, thread)));
#pragma unroll 1
    for (int slot = thread; slot < p.slots.rounds * kRoundSlots; slot += kWarpgroupThreads) arrange_slot(work, slot);
    arranged_ |= 1 << work.column_tile;
    ptx::fence_proxy_async();
    sync_warpgroup(kArrangedBarrier);
  }

  TREADLE_DEVICE void arrange_slot(const Work& work, int slot) const {
    const WindowParams& p = this->windows();
    const int row_taps = p.axes[0].filter_taps.value, row_channels = p.patch.row_channels, rows = p.taps / row_taps;
    int line = slot;
    int element = take_digit(line, p.slots.line_slots) - p.slots.lead;
    const bool is_empty =
        element < 0 || element >= row_taps * row_channels || line / rows * row_channels >= p.channels.value;
    if (is_empty) element = 0;
    if (line / rows * row_channels >= p.channels.value) line = 0;
    // A line's elements ascend in memory, which in a flipped filter is against the taps.
    const int position = element / row_channels;
    int tap = line % rows * row_taps + (p.axes[0].tap_step < 0 ? row_taps - 1 - position : position);
    const int channel = line / rows + element % row_channels;

    if (arranged_ == 0) list_slot(slot, element_offset(p, tap, channel), is_empty);

    const int64_t filter_stride = p.slots.filter_strides[kSampleAxis];
    const auto* weight = static_cast<const uint16_t*>(p.slots.filter) + channel * p.slots.filter_channel_stride +
                         work.column * filter_stride;
#pragma unroll
    for (int axis = 0; axis < kSpatialAxes; ++axis)
      weight += take_digit(tap, p.axes[axis].filter_taps) * p.slots.filter_strides[axis];
    const int filters = is_empty ? 0 : work.column_end - work.column;
    uint16_t row[T::kTileColumns];
#pragma unroll
    for (int i = 0; i < T::kTileColumns; ++i, weight += filter_stride)
      row[i] = i < filters ? ptx::load_global(weight) : 0;
    const RoundFilter to = storage_.filter()[work.column_tile * p.slots.rounds + slot / kRoundSlots];
#pragma unroll
    for (int first = 0; first < T::kTileColumns; first += PatchPlace::kPieceElements) {
      ptx::store_shared(to.address_of(slot % kRoundSlots, first), make_vec<4>([&](int i) {
                          return row[first + 2 * i] | uint32_t{row[first + 2 * i + 1]} << 16;
                        }));
    }
  }

  /// Writes a slot's half of its pair.
  TREADLE_DEVICE void list_slot(int slot, int offset, bool is_empty) const {
    offset += this->windows().slots.lead * PatchPlace::kElementBytes;
    const uint32_t pair = storage_.pairs().address_of(slot / 16 * kLanesPerRow + slot % 8 / 2) +
                          slot % 16 / 8 * sizeof(Pair) + slot % 2 * sizeof(uint16_t);
    ptx::store_shared(pair, uint16_t(!kReadsWords ? offset : slot % 2 == 0 ? offset & ~3 : 0));
    ptx::store_shared(pair + sizeof(uint32_t), uint16_t(is_empty ? 0 : 0xFFFF));
  }

  Storage storage_;
  uint32_t arranged_ = 0;  ///< A bit for each tile of columns.
};

template <bool kReadsWords, int kFilterBytes>
struct PatchRows : PixelRows<false> {
  template <class T>
  using Loader = WindowLoader<T, kReadsWords, kFilterBytes>;
  static constexpr bool kSumsItself = true;
};

}  // namespace treadle::kernels::convolution
