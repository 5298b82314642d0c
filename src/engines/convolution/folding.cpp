// The engine of kernels/convolution/folding.cuh.
#include "convolution/folding.h"

#include <algorithm>

#include "engines/convolution/strips.h"

namespace treadle::depthwise {
namespace {

using namespace kernels::convolution;  // NOLINT(google-build-using-namespace): the two sides of one interface.

constexpr int kTileColumns = 8, kMostTiles = 4, kMostChannels = 8, kPieceElements = 8;

/// Cuts the image's rows evenly into segments, each of which meets at most kFoldedPixels. Returns whether it can.
bool cut_rows(FoldingParams& params) {
  const OuterAxis& row = params.row;
  const int stride = row.denominator.value, reach = std::abs((row.taps - 1) * row.step);
  const int lowest = row.first + std::min((row.taps - 1) * row.step, 0), excess = (lowest % stride + stride) % stride;
  const int most_pixels = kFoldedPixels - ceil_div(excess + reach, stride);
  if (most_pixels < kFoldedPixels / 2) return false;
  const int pixels = ceil_div(row.positions.value, stride);
  params.windows.origin = (lowest - excess) / stride;
  params.segments = Divisor::of(ceil_div(pixels, most_pixels));
  params.segment_pixels = ceil_div(pixels, params.segments.value);
  params.segment_columns = params.segment_pixels * stride;
  return true;
}

/// Beside the memory, the limits are what L1 delivers and the instructions of the folding. From counting those.
double microseconds(const FoldingParams& params, const Convolution& convolution, const Step& step,
                    const Target& target) {
  constexpr double kPerStep = 0.05, kPerItem = 0.1, kStart = 4, kBytesPerMicrosecond = 3e6;
  double rows = 1;
  for (const OuterAxis& axis : params.windows.outer) rows *= 1.0 * axis.taps / axis.denominator.value;
  const int64_t bytes = bytes_of(convolution.a.dtype, volume(convolution.a.dims)) + step.body.bytes_moved();
  return kStart + std::max(static_cast<double>(bytes) / kBytesPerMicrosecond,
                           (rows * params.steps.value * kPerStep + kPerItem) * ceil_div(params.items, target.sm_count));
}

Offer offer(const Step& step, const Target& target) {
  const auto* convolution = step.anchor<Convolution>();
  if (convolution == nullptr || convolution->pass != Convolution::Pass::kDataGradient) return {};
  const ConvolutionGeometry& geometry = convolution->geometry;
  const int64_t channels = geometry.image[1], filters = geometry.filter[0];
  const int64_t tiles = ceil_div(channels * geometry.filter.back(), kTileColumns);
  const Dtype dtype = convolution->a.dtype;
  if (geometry.groups > 1 || geometry.taps() == 1 || channels > kMostChannels || tiles > kMostTiles) return {};
  if (!is_16_bit_float(dtype) || convolution->b.dtype != dtype || convolution->sum_dtype != Dtype::kFloat32 ||
      filters % kPieceElements != 0)
    return decline("it takes one 16-bit type, and a multiple of {} filters", kPieceElements);
  if (!step.is_pointwise_after_anchor()) return decline("it takes a pointwise epilogue");
  if (!geometry.has_short_positions() ||
      span_of(reduced(convolution->a.dims, all_axes(geometry.image.size() - 1)), convolution->a.strides) >
          kLargestCount ||
      filters * geometry.result.back() > kLargestCount)
    return decline("its pixels, its taps or the elements of a row are over 2^30");

  FoldingParams params{.row = axis_of(*convolution, geometry.spatial_rank() - 1),
                       .filters = static_cast<int>(filters),
                       .steps = Divisor::of(ceil_div(filters, kFoldingDepth))};
  const int64_t fragments = geometry.taps() / params.row.taps * params.steps.value * tiles;
  const int64_t shared_bytes =
      fragments * kFoldingFragmentBytes +
      bytes_of(Dtype::kFloat32, int64_t{kFoldingWarps} * kFoldedPixels * folding_pitch(static_cast<int>(tiles)));
  if (shared_bytes > target.shared_bytes_per_block || !cut_rows(params))
    return decline("the filter does not fit in shared memory, or is too wide");
  params.fragments = static_cast<int>(fragments);
  params.items = static_cast<int>(volume(geometry.image) / channels / geometry.image.back() * params.segments.value);
  find_outer_axes(*convolution, params.windows);

  map::Launches launches;
  const auto copied = [&](const View& view) {
    return copy_of(view, channels_last_order(rank_of(view.dims)), launches, target);
  };
  const View gradient = map::has_vectors(convolution->a, 1, kPieceElements) ? convolution->a : copied(convolution->a);
  const Dims flat{filters, channels, geometry.taps()};
  std::optional<View> filter = convolution->b.reshape(flat);
  if (!filter || span_of(flat, filter->strides) > kLargestCount) filter = copied(convolution->b).reshape(flat);
  std::copy_n(filter.value().strides.begin(), 3, params.filter_strides);

  const Strips strips({gradient}, kPieceElements, 1);
  const int64_t resident = int64_t{target.sm_count} * (2 * shared_bytes <= target.shared_bytes_per_block ? 2 : 1);
  Launch launch = map::early_launch(std::min<int64_t>(ceil_div(params.items, kFoldingWarps), resident),
                                    kFoldingWarps * map::kWarpThreads);
  launch.shared_bytes = static_cast<int>(shared_bytes);
  Binder binder(launch.arguments, &params);
  strips.bind(binder, params.gradient, gradient);
  binder.bind(params.filter, filter.value().address(), element_alignment(dtype));
  launch.arguments.append(params);
  append_operands(launch.arguments, step.body);

  StructWriter config("Config");
  strips.configure(config);
  config.type("Element", dtype)
      .constant("kImageChannels", static_cast<int>(channels))
      .constant("kTiles", static_cast<int>(tiles))
      .constant("kDivides", divides(params.windows));
  launches.calls.push_back(
      {kernel_source("folding_convolution", "convolution/folding.cuh", config.str() + fusion_source("Body", step.body),
                     "convolution::Folding<Config, Body>"),
       std::move(launch)});
  Offer result = std::move(launches).offer({}, "");
  result.candidates[0].microseconds += microseconds(params, *convolution, step, target);
  result.candidates[0].numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE);
  return result;
}

}  // namespace
}  // namespace treadle::depthwise

namespace treadle {

extern const Engine kFoldingConvolution{"folding_convolution", Engine::Family::kTuned, depthwise::offer};

}  // namespace treadle
