// The weight gradient of a channels-last depthwise convolution on Hopper. TMA brings tiles with their padding, so a
// warp has no addresses or bounds to work out. It takes one row of each tile, and a lane keeps all the sums of two
// channels.
#pragma once

#include "convolution/depthwise/rows.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/shared.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::depthwise {

/// Config: Element, kStages, and a Window for a tile's rows (Down) and its columns (Across).
template <class Config>
class TiledGradient {
 public:
  using Params = TiledGradientParams;
  static constexpr int kThreads = (kTileRows + 1) * kWarpThreads, kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const Tiles tiles = shared.take<Tiles>();
    Ring ring = shared.take<Ring>();
    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) ring.initialize();
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    int slice = ptx::block_index();
    const int channel = take_digit(slice, p.channel_groups) * kTileChannels;
    Pair sums[kTaps] = {};
#pragma unroll 1
    for (int number = slice; number < p.tiles; number += p.slices) {
      int sample = number;
      const int column = take_digit(sample, p.column_tiles) * Across::kPositions;
      const int row = take_digit(sample, p.row_tiles) * kTileRows;
      if (warp == kTileRows) {
        const Stage stage = ring.acquire();
        if (ptx::elect_one()) load(p, tiles[stage], {channel, column, row, sample}, stage.full);
      } else {
        const Stage stage = ring.wait();
        if (row + warp < p.height) add_row(tiles[stage], warp, p.width - column, sums);
        ring.release(stage);
      }
    }
    finish(p, {tiles.address}, warp, sums, slice, channel);
  }

 private:
  using Down = typename Config::Down;
  using Across = typename Config::Across;
  using Pair = Vec<float, 2>;
  using StoredPair = Vec<typename Config::Element, 2>;
  using Ring = Pipeline<Config::kStages, kTileRows>;
  static constexpr int kTaps = Down::kTaps * Across::kTaps;
  static constexpr int kImagePixels = Down::kSpan * Across::kSpan;

  /// The image's pixels, and then the gradient's.
  struct Tile {
    static constexpr int kBytes = (kImagePixels + kTileRows * Across::kPositions) * kTilePixelBytes;
    static constexpr int kAlignment = kTilePixelBytes;
    uint32_t address;

    TREADLE_DEVICE uint32_t address_of(int pixel) const { return address + pixel * kTilePixelBytes; }
    TREADLE_DEVICE StoredPair operator[](int pixel) const {
      return ptx::load_shared<StoredPair>(address_of(pixel) + ptx::lane_index() * sizeof(StoredPair));
    }
  };
  using Tiles = Staged<Tile, Config::kStages>;

  static TREADLE_DEVICE void load(const Params& p, Tile tile, const int (&at)[4], uint32_t barrier) {
    const int corner[] = {at[0], at[1] * Across::kStride + p.origins[0], at[2] * Down::kStride + p.origins[1], at[3]};
    ptx::mbarrier_arrive_expect_bytes(barrier, Tile::kBytes);
    ptx::tma_load(tile.address, p.image, corner, barrier);
    ptx::tma_load(tile.address_of(kImagePixels), p.gradient, at, barrier);
  }

  /// Positions from `width` on are left out, since their gradient is zero but 0 x NaN is not.
  static TREADLE_DEVICE void add_row(Tile tile, int row, int width, Pair (&sums)[kTaps]) {
    Pair gradient[Across::kPositions];
#pragma unroll
    for (int i = 0; i < Across::kPositions; ++i)
      gradient[i] = cast<float>(tile[kImagePixels + row * Across::kPositions + i]);
#pragma unroll
    for (int tap_row = 0; tap_row < Down::kTaps; ++tap_row) {
      Pair image[Across::kSpan];
#pragma unroll
      for (int i = 0; i < Across::kSpan; ++i)
        image[i] = cast<float>(tile[Down::column_of(row, tap_row) * Across::kSpan + i]);
#pragma unroll
      for (int position = 0; position < Across::kPositions; ++position) {
        if (position >= width) break;
#pragma unroll
        for (int tap = 0; tap < Across::kTaps; ++tap)
          add_product(sums[tap_row * Across::kTaps + tap], image[Across::column_of(position, tap)], gradient[position]);
      }
    }
  }

  /// Adds up the warps' sums, where the tiles were.
  static TREADLE_DEVICE void finish(const Params& p, SharedArray<Pair, 0> all, int warp, const Pair (&sums)[kTaps],
                                    int slice, int first_channel) {
    static_assert(kTileRows * kTaps * kWarpThreads * sizeof(Pair) <= Tiles::kBytes);
    const auto place = [](int row, int tap) { return (row * kTaps + tap) * kWarpThreads + ptx::lane_index(); };
    ptx::sync_block();
    if (warp < kTileRows) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) all.store(place(warp, tap), sums[tap]);
    }
    ptx::sync_block();
    const int channel = first_channel + 2 * ptx::lane_index();
    for (int tap = warp; tap < kTaps && channel < p.channels; tap += kTileRows + 1) {
      Pair total = all.load(place(0, tap));
#pragma unroll
      for (int row = 1; row < kTileRows; ++row) total = apply<function::Add>(total, all.load(place(row, tap)));
      store_vector(p.sums, (int64_t{slice} * kTaps + tap) * p.channels + channel, total);
    }
  }
};

}  // namespace treadle::kernels::depthwise
