#include "engines/convolution/strips.h"

#include <algorithm>

#include "engines/map/reduction.h"
#include "engines/map/repack.h"

namespace treadle::depthwise {
namespace {

bool has_contiguous_rows(const View& image) { return image.strides.back() == 1 && image.dims.back() > 1; }

}  // namespace

OuterAxis axis_of(const Convolution& convolution, int axis) {
  const ConvolutionGeometry& geometry = convolution.geometry;
  const auto [first, step] = geometry.tap_positions(axis);
  const auto taps = static_cast<int>(geometry.filter[2 + axis]), stride = static_cast<int>(geometry.stride[axis]);
  const auto image = static_cast<int>(geometry.image[2 + axis]), result = static_cast<int>(geometry.result[2 + axis]);
  if (convolution.pass == Convolution::Pass::kDataGradient)
    return {taps, result, 1, -first, -step, Divisor::of(stride), Divisor::of(image)};
  return {taps, image, stride, first, step, Divisor::of(1), Divisor::of(result)};
}

void find_outer_axes(const Convolution& convolution, WindowParams& windows) {
  const int count = convolution.geometry.spatial_rank() - 1;
  for (int axis = 0; axis < kMaxOuterAxes; ++axis)
    windows.outer[axis] = axis < count ? axis_of(convolution, count - 1 - axis) : OuterAxis{.taps = 1};
}

bool divides(const WindowParams& windows) {
  return std::ranges::any_of(windows.outer, [](const OuterAxis& axis) { return axis.denominator.value > 1; });
}

Strips::Strips(const std::vector<View>& images, int most_channels, int most_columns)
    : along_rows(has_contiguous_rows(images[0])),
      outer_axes(rank_of(images[0].dims) - 3),
      element_bytes(static_cast<int>(bytes_of(images[0].dtype))) {
  const int axis = along_rows ? outer_axes + 2 : 1;
  int& length = along_rows ? columns : channels;
  const auto has_vectors = [&](const View& image) {
    return image.dims[axis] % length == 0 && length * bits_of(image.dtype) <= map::kVectorBits &&
           map::has_vectors(image, axis, length);
  };
  for (length = along_rows ? most_columns : most_channels; length > 1 && !std::ranges::all_of(images, has_vectors);)
    length /= 2;
}

void Strips::configure(StructWriter& config) const {
  config.constant("kAlongRows", along_rows)
      .constant("kChannels", channels)
      .constant("kColumns", columns)
      .constant("kChannelLanes", channel_lanes())
      .constant("kOuterAxes", outer_axes);
}

void Strips::bind(Binder& binder, ImageParams& params, const View& image) const {
  params = {.sample_stride = image.strides[0],
            .channel_stride = image.strides[1],
            .column_bytes = static_cast<uint32_t>(bytes_of(image.dtype, image.strides.back())),
            .width = static_cast<int>(image.dims.back())};
  std::copy_n(image.strides.rbegin() + 1, outer_axes, params.outer_strides);
  binder.bind(params.data, image.address(), map::vector_bytes(image.dtype, channels * columns));
}

int Strips::channel_lanes() const {
  constexpr int kLineBytes = 128;
  return along_rows ? 1 : std::min(kLineBytes / (channels * element_bytes), map::kWarpThreads);
}

View copy_of(const View& view, const AxisList& order, map::Launches& launches, const Target& target) {
  View copy = launches.allocate(view.dtype, view.dims, order);
  launches.calls.push_back(repack_call(view, copy, target));
  return copy;
}

View laid_out_like(const View& image, const View& model, map::Launches& launches, const Target& target) {
  if (has_contiguous_rows(image) == has_contiguous_rows(model) || image.dims.back() == 1) return image;
  const int rank = rank_of(image.dims);
  return copy_of(image, has_contiguous_rows(model) ? row_major_order(rank) : channels_last_order(rank), launches,
                 target);
}

Offer offer_of(map::Launches launches, const Strips& strips, const std::vector<View>& images, int64_t other_bytes,
               double products, const Target& target) {
  constexpr double kProductsPerSmMicrosecond = 1e5, kBytesPerMicrosecond = 3e6;
  int64_t bytes = other_bytes;
  for (const View& image : images) bytes += bytes_of(image.dtype, volume(image.dims));
  Offer offer = std::move(launches).offer({}, strips.along_rows ? "rows" : "channels");
  offer.candidates[0].microseconds += std::max(static_cast<double>(bytes) / kBytesPerMicrosecond,
                                               products / (target.sm_count * kProductsPerSmMicrosecond));
  return offer;
}

SlicedSums::SlicedSums(const Strips& strips, const Dims& image, int positions, int64_t sums, int64_t parts,
                       map::Launches& launches, const Target& target) {
  // Several waves of warps even out the last one, and each lane has a few strips, so that the slices' sums are small.
  constexpr int64_t kWarpsPerSm = 96, kLeastLaneStrips = 4;
  const int64_t row_strips = ceil_div(image.back(), positions),
                strip_lanes = map::kWarpThreads / strips.channel_lanes();
  const int64_t all_strips = volume(image, ~axis_bit(1)) / image.back() * row_strips;
  const int64_t groups = ceil_div(image[1], strips.channels * strips.channel_lanes());
  const int64_t wanted = ceil_div(target.sm_count * kWarpsPerSm, groups * parts);
  const int64_t slice_strips = std::max(ceil_div(all_strips, wanted * strip_lanes), kLeastLaneStrips) * strip_lanes;
  const int64_t slices = ceil_div(all_strips, slice_strips);
  params_ = {.sum_count = static_cast<int>(sums),
             .channels = static_cast<int>(image[1]),
             .parts = Divisor::of(parts),
             .channel_groups = Divisor::of(groups),
             .warps = static_cast<int>(slices * groups * parts),
             .strips = static_cast<int>(all_strips),
             .slice_strips = static_cast<int>(slice_strips),
             .row_strips = Divisor::of(row_strips)};
  sums_ = allocate_slices(launches, slices, image[1], sums);
}

Launch SlicedSums::launch() const {
  return map::early_launch(ceil_div(params_.warps, kThreads / map::kWarpThreads), kThreads);
}

void SlicedSums::bind(Binder& binder, SliceParams& params) const {
  params = params_;
  binder.bind(params.sums, sums_.address(), 16);
}

View allocate_slices(map::Launches& launches, int64_t slices, int64_t channels, int64_t sums) {
  return launches.allocate(Dtype::kFloat32, {slices, channels, sums}, {0, 2, 1});
}

KernelCall adding_slices(const View& sums, Expression tail, int64_t first) {
  Dims dims = padded_to_rank(tail.dims, rank_of(tail.dims) + 1);
  tail.dims = dims;
  for (Operand& operand : tail.operands) operand.view = operand.view.broadcast_to(dims);
  dims[0] = sums.dims[0];
  const View slices = sums.slice(2, first, volume(tail.dims) / sums.dims[1]).reshape(dims).value().broadcast_to(dims);
  return map::finishing_call({slices}, {{0, Reducer::kSum, Dtype::kFloat32}}, tail);
}

}  // namespace treadle::depthwise
