// The engine of kernels/convolution/depthwise/tiled_gradient.cuh.
#include <algorithm>

#include "engines/convolution/strips.h"

namespace treadle::depthwise {
namespace {

/// One axis of a tile.
struct Side {
  OuterAxis axis;
  int positions;

  int64_t reach() const { return std::abs(int64_t{axis.taps - 1} * axis.step); }
  int64_t span() const { return int64_t{positions - 1} * axis.numerator + reach() + 1; }
  int origin() const { return axis.first - (axis.step < 0 ? static_cast<int>(reach()) : 0); }
  int64_t tiles() const { return ceil_div(axis.positions.value, positions); }
  std::string window() const {
    return format("depthwise::Window<{}, {}, {}, {}, {}>", positions, axis.taps, axis.first - origin(),
                  axis.taps > 1 ? axis.step : 1, axis.numerator);
  }
};

TensorMapSpec map_of(const View& image, int64_t columns, int64_t rows) {
  const View pixels = image.permute({1, 3, 2, 0});
  TensorMapSpec spec{.base = image.address(),
                     .dtype = image.dtype,
                     .dims = pixels.dims,
                     .strides = pixels.strides,
                     .box = {kTileChannels, columns, rows, 1},
                     .swizzle_bytes = 0};
  products::give_unit_axes_strides(spec);
  return spec;
}

Offer offer(const Step& step, const Target& target) {
  constexpr int kMostTaps = 49, kMostSpan = 24, kFewestStages = 3, kMostStages = 6, kVectorChannels = 8;
  const auto* convolution = step.anchor<Convolution>();
  if (convolution == nullptr || convolution->pass != Convolution::Pass::kWeightGradient) return {};
  const ConvolutionGeometry& geometry = convolution->geometry;
  const View &gradient = convolution->a, &image = convolution->b;
  if (!geometry.is_depthwise() || geometry.spatial_rank() != 2 || !geometry.has_short_positions()) return {};
  const int64_t channels = geometry.groups, taps = geometry.taps();
  const auto suits = [&](const View& view) {
    return view.dtype == image.dtype && channels % kVectorChannels == 0 && map::has_vectors(view, 1, kVectorChannels);
  };
  if (!is_16_bit_float(image.dtype) || !suits(image) || !suits(gradient) || convolution->sum_dtype != Dtype::kFloat32)
    return decline("it takes channels-last tensors of one 16-bit type, with pixels on 16 bytes");
  if (!step.is_pointwise_after_anchor() || step.body.count(Term::Kind::kScatter) > 0)
    return decline("it takes a pointwise epilogue that does not scatter");

  const Side down{axis_of(*convolution, 0), kTileRows};
  Side across{axis_of(*convolution, 1), 16};
  if (across.span() > kMostSpan) across.positions /= 2;
  const int64_t tile_bytes = (down.span() * across.span() + int64_t{kTileRows} * across.positions) * kTilePixelBytes;
  const int64_t stage_bytes = tile_bytes + 2 * int64_t{sizeof(uint64_t)};
  const int64_t stages = std::min<int64_t>(target.shared_bytes_per_block / stage_bytes, kMostStages);
  if (taps > kMostTaps || across.span() > kMostSpan || stages < kFewestStages)
    return decline("its windows are too large");

  const int64_t groups = ceil_div(channels, kTileChannels), tiles = geometry.image[0] * down.tiles() * across.tiles();
  const int64_t slices = std::clamp<int64_t>(target.sm_count / groups, 1, tiles);
  TiledGradientParams params{.channels = static_cast<int>(channels),
                             .tiles = static_cast<int>(tiles),
                             .slices = static_cast<int>(slices),
                             .width = across.axis.positions.value,
                             .height = down.axis.positions.value,
                             .origins = {across.origin(), down.origin()},
                             .channel_groups = Divisor::of(groups),
                             .column_tiles = Divisor::of(across.tiles()),
                             .row_tiles = Divisor::of(down.tiles())};
  map::Launches launches;
  const View sums = allocate_slices(launches, slices, channels, taps);
  Launch launch = map::early_launch(slices * groups, (kTileRows + 1) * map::kWarpThreads);
  launch.shared_bytes = static_cast<int>(stages * stage_bytes);
  Binder binder(launch.arguments, &params);
  binder.bind(params.image, map_of(image, across.span(), down.span()));
  binder.bind(params.gradient, map_of(gradient, across.positions, kTileRows));
  binder.bind(params.sums, sums.address(), 16);
  launch.arguments.append(params);
  const std::string config = StructWriter("Config")
                                 .type("Element", image.dtype)
                                 .constant("kStages", static_cast<int>(stages))
                                 .type("Down", down.window())
                                 .type("Across", across.window())
                                 .str();
  launches.calls.push_back({kernel_source("tiled_depthwise_gradient", "convolution/depthwise/tiled_gradient.cuh",
                                          config, "depthwise::TiledGradient<Config>"),
                            std::move(launch)});
  launches.calls.push_back(adding_slices(sums, step.body, 0));

  // TMA is slower where pixels cross cache lines.
  constexpr double kPerProduct = 4.5e-3, kPerAlignedPixel = 2.5e-3, kPerPixel = 4.5e-3, kBytesPerMicrosecond = 3e6;
  const double per_pixel =
      bytes_of(image.dtype, image.strides.back()) % kTilePixelBytes == 0 ? kPerAlignedPixel : kPerPixel;
  const double tile = std::max(kPerProduct * static_cast<double>(taps * across.positions),
                               per_pixel * static_cast<double>(tile_bytes) / kTilePixelBytes);
  const int64_t rounds = ceil_div(tiles, slices) * ceil_div(slices * groups, target.sm_count);
  const auto bytes = static_cast<double>(bytes_of(image.dtype, volume(image.dims) + volume(gradient.dims)));
  Offer result = std::move(launches).offer({}, "");
  result.candidates[0].microseconds += std::max(tile * static_cast<double>(rounds), bytes / kBytesPerMicrosecond);
  return result;
}

}  // namespace
}  // namespace treadle::depthwise

namespace treadle {

extern const Engine kTiledDepthwiseGradient{"hopper_depthwise_convolution", Engine::Family::kHopper, depthwise::offer};

}  // namespace treadle
