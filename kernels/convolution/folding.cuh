// The data gradient of an image with few channels, which as the columns of a product would leave it nearly empty. Here
// the columns are a row of the filter: its taps and their channels. A warp multiplies rows of the result's gradient by
// those with mma.sync, and then folds the products, which overlap, into a segment of one row of the image.
#pragma once

#include "convolution/depthwise/rows.cuh"
#include "convolution/folding.h"
#include "primitives/fragment.cuh"
#include "ptx/mma.cuh"

namespace treadle::kernels::convolution {

/// Config: Element, kImageChannels, kTiles (of 8 columns), and what the depthwise kernels need to find a row.
template <class Config, class Body>
class Folding {
 public:
  static constexpr int kThreads = kFoldingWarps * kWarpThreads, kBlocksPerSm = Config::kTiles < 4 ? 2 : 1;

  struct Params {
    FoldingParams folding;
    Operands<Body> operands;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    const FoldingParams& p = params.folding;
    SharedAllocator shared;
    const int warp = warp_index();
    const Products products = shared.take<Staged<Products, kFoldingWarps>>()[warp];
    const Fragments filter = shared.take<Fragments>();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    arrange_filter(p, filter);
    ptx::sync_block();

    // A block's warps have neighbouring rows, so they find each other's rows of the gradient in L1.
    for (int item = ptx::block_index() * kFoldingWarps + warp; item < p.items;
         item += ptx::block_count() * kFoldingWarps) {
      depthwise::Strip segment{item};
#pragma unroll
      for (int axis = 0; axis < Config::kOuterAxes; ++axis)
        segment.outer[axis] = take_digit(segment.sample, p.windows.outer[axis].positions);
      segment.number = take_digit(segment.sample, p.segments);
      const int first_pixel = segment.number * p.segment_pixels + p.windows.origin;

      Sums sums = {};
      depthwise::for_each_source_row<Config>(p.gradient, p.windows, segment, [&](int64_t row, int tap_row) {
        multiply(p, filter, row, first_pixel, tap_row, sums);
      });
      ptx::sync_warp();
      publish(sums, products);
      ptx::sync_warp();
      fold(params, segment, first_pixel, products);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kChannels = Config::kImageChannels, kTiles = Config::kTiles;
  static constexpr int kBands = kFoldedPixels / 16, kPitch = folding_pitch(kTiles);
  static constexpr int kPieceDepth = kFoldingDepth / kLanesPerRow;

  /// A lane takes 16 bytes of the depth whole. Their order does not matter, since it is the same in both factors.
  using Piece = Vec<Element, kPieceDepth>;
  using Fragments = SharedArray<Piece, 0>;  ///< [row of taps][step][tile][lane].
  using Products = SharedArray<float, kFoldedPixels * kPitch>;
  using Sums = float[kBands][kTiles][4];

  struct PixelPoints {
    static constexpr int kCount = kChannels;
    Point<Body::kRank> first;

    TREADLE_DEVICE Point<Body::kRank> operator[](int channel) const {
      Point<Body::kRank> point = first;
      point.coordinates[1] = channel;
      return point;
    }
  };

  struct Io : GeneralIo<Body, PixelPoints> {
    Vec<float, kChannels> sums;

    template <int>
    TREADLE_DEVICE auto anchor() const {
      return sums;
    }
  };

  static TREADLE_DEVICE int quad() { return ptx::lane_index() / kLanesPerRow; }
  static TREADLE_DEVICE int own_depth(int step) {
    return step * kFoldingDepth + ptx::lane_index() % kLanesPerRow * kPieceDepth;
  }

  static TREADLE_DEVICE void arrange_filter(const FoldingParams& p, Fragments filter) {
    for (int fragment = warp_index(); fragment < p.fragments; fragment += kFoldingWarps) {
      int tap_row = fragment / kTiles;
      const int depth = own_depth(take_digit(tap_row, p.steps));
      const int column = fragment % kTiles * 8 + quad(), tap = column / kChannels;
      Piece piece{};
      if (tap < p.row.taps && depth < p.filters) {
        const int first = column % kChannels * p.filter_strides[1] + (tap_row * p.row.taps + tap) * p.filter_strides[2];
        piece = make_vec<kPieceDepth>(
            [&](int i) { return load_element<Element>(p.filter, first + (depth + i) * p.filter_strides[0]); });
      }
      filter.store(fragment * kWarpThreads + ptx::lane_index(), piece);
    }
  }

  /// Pixels outside the row repeat its end, and are not folded in. A row spans less than 2^32 bytes.
  static TREADLE_DEVICE void multiply(const FoldingParams& p, Fragments filter, int64_t row, int first_pixel,
                                      int tap_row, Sums& sums) {
#pragma unroll 1
    for (int step = 0; step < p.steps.value; ++step) {
      const int depth = min(own_depth(step), p.filters - kPieceDepth);
      const uint8_t* start = byte_of<Element>(p.gradient.data, row + depth);
      Piece pixels[2 * kBands];
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const uint32_t pixel = min<uint32_t>(first_pixel + 8 * i + quad(), p.gradient.width - 1);
        pixels[i] = load_vector<Element, kPieceDepth>(start + pixel * p.gradient.column_bytes, 0);
      }
      if (own_depth(step) >= p.filters) {
#pragma unroll
        for (Piece& piece : pixels) piece = {};
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Piece columns =
            filter.load(((tap_row * p.steps.value + step) * kTiles + tile) * kWarpThreads + ptx::lane_index());
#pragma unroll
        for (int i = 0; i < 2 * kBands; ++i) {
          const int band = i % kBands, word = i / kBands * 2;
          const auto a = make_vec<4>([&](int r) { return pixels[2 * band + r % 2].words[word + r / 2]; });
          ptx::mma<Element>(sums[band][tile], a.values, {columns.words[word], columns.words[word + 1]});
        }
      }
    }
  }

  static TREADLE_DEVICE void publish(const Sums& sums, Products products) {
    const int own = quad() * kPitch + ptx::lane_index() % kLanesPerRow * 2;
#pragma unroll
    for (int i = 0; i < kBands * kTiles * 4; ++i) {
      const int band = i / 4 / kTiles, tile = i / 4 % kTiles;
      products.store(own + (band * 16 + i % 4 / 2 * 8) * kPitch + tile * 8 + i % 2, sums[band][tile][i % 4]);
    }
  }

  static TREADLE_DEVICE void fold(const Params& params, const depthwise::Strip& segment, int first_pixel,
                                  Products products) {
    const FoldingParams& p = params.folding;
    const int first = segment.number * p.segment_columns, end = min(first + p.segment_columns, p.row.positions.value);
#pragma unroll 1
    for (int column = first + ptx::lane_index(); column < end; column += kWarpThreads) {
      Io io{{params.operands, {{{segment.sample}, true}}}, {}};
      for (int tap = 0; tap < p.row.taps; ++tap) {
        int pixel = column + p.row.first + tap * p.row.step;
        if (pixel < 0 || take_digit(pixel, p.row.denominator) != 0 || pixel >= p.gradient.width) continue;
#pragma unroll
        for (int i = 0; i < kChannels; ++i)
          io.sums[i] += products.load((pixel - first_pixel) * kPitch + tap * kChannels + i);
      }
      auto& coordinates = io.points.first.coordinates;
      coordinates[Body::kRank - 1] = column;
#pragma unroll
      for (int axis = 0; axis < Config::kOuterAxes; ++axis) coordinates[Body::kRank - 2 - axis] = segment.outer[axis];
      Body::run(io);
    }
  }
};

}  // namespace treadle::kernels::convolution
