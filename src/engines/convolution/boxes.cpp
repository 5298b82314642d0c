// The forms of kernels/convolution/boxes.cuh.
#include <algorithm>
#include <cmath>

#include "engines/convolution/implicit.h"

namespace treadle::convolutions {
namespace {

using enum products::Schedule;
using products::TileShape;

constexpr TileShape kRowShapes[] = {
    {128, 256, kCooperative, 2}, {128, 192, kCooperative, 2}, {128, 128, kPingPong, 2}, {128, 128, kCooperative, 1},
    {128, 64, kPingPong, 2},     {128, 64, kCooperative, 1},  {64, 128, kPingPong, 1},
};
/// A weight gradient has few tiles and a long sum, so there is no epilogue worth hiding.
constexpr TileShape kDepthShapes[] = {
    {128, 256, kCooperative, 2}, {128, 192, kCooperative, 2}, {128, 192, kCooperative, 1}, {128, 128, kCooperative, 1},
    {128, 64, kCooperative, 1},  {64, 192, kPingPong, 1},     {64, 64, kPingPong, 1},
};

bool suits_tma(const PixelDims& box, const PixelDims& strides) {
  constexpr int64_t kLongestStep = 8, kLongestSide = 256;
  return std::ranges::equal(box, strides, [](int64_t side, int64_t stride) {
    return side == 1 || (stride <= kLongestStep && side * stride <= kLongestSide);
  });
}

/// A matrix for each group and tap. The loader needs the taps on one axis, which a copy always has.
void take_filter(ImplicitProduct& product) {
  const Convolution& convolution = product.convolution;
  const Regrouping regrouping = Regrouping::of_filter(rank_of(convolution.b.dims), convolution.geometry.groups, true);
  const std::optional<View> flat = regrouping(convolution.b);
  Factor filter{flat.value_or(regrouping.ordered(convolution.b))};
  if (convolution.pass == Pass::kDataGradient) filter = filter.transposed();
  if (flat) return product.take_filter(filter);
  product.factors.b[0] = products::repack(filter, product.format.b, true, product.factors);
}

}  // namespace

Offer offer_boxes(ImplicitProduct product, const Step& step, const Target& target) {
  const Convolution& convolution = product.convolution;
  const bool is_weight_gradient = product.is_weight_gradient();
  const Image a = product.take_image(convolution.a, 0);
  const Image b = is_weight_gradient ? product.take_image(convolution.b, 1) : Image{};
  if (!is_weight_gradient) take_filter(product);

  // Each tap takes whole blocks of channels, once for each pair of planes. Windows that are written out waste nothing.
  constexpr int64_t kMostWaste = 8;
  Windows& windows = product.windows;
  const int64_t channels = product.source_channels(), block = product.factors.block_depth();
  if (windows.params.taps > 1 && channels * kMostWaste < block * product.factors.a.planes)
    return decline("{} channels would leave its blocks of {} nearly empty", channels, block);
  windows.params.channels = kernels::Divisor::of(round_up(channels, block));

  PixelDims strides{1, 1, 1, 1};
  std::ranges::transform(windows.params.axes, strides.begin(), &WindowAxis::stride);
  const bool sums_over_shared_axis = is_weight_gradient && (a.shares_sample_axis() || b.shares_sample_axis());
  const bool has_box = windows.choose_box([&](const PixelDims& box) {
    const bool overhangs_samples = windows.params.samples % box[kSampleAxis] != 0;
    return suits_tma(box, strides) && !(sums_over_shared_axis && overhangs_samples) ? 1.0 : INFINITY;
  });
  if (!has_box) return decline("TMA cannot take a box of pixels with strides {}", convolution.geometry.stride);

  products::Form& form = product.form;
  form.header = "convolution/boxes.cuh";
  form.type = is_weight_gradient ? "convolution::BoxDepth" : "convolution::BoxRows";
  form.shapes = is_weight_gradient ? std::span(kDepthShapes) : std::span(kRowShapes);
  form.shared_bytes = is_weight_gradient ? kGradientStorageBytes : 0;
  form.bind_factors = [=](products::Binder& binder, products::HopperParams& params, const products::HopperPlan& plan) {
    const products::Partition& partition = plan.partition;
    if (is_weight_gradient) {
      binder.bind(params.factor_maps[0][0], a.with_box(windows.box(windows.box_pixels() / partition.cluster_columns)));
      binder.bind(params.factor_maps[1][0],
                  b.with_box(windows.box(windows.box_pixels() / partition.cluster_rows), strides));
    } else {
      binder.bind(params.factor_maps[0][0],
                  a.with_box(windows.box(partition.tile_rows / partition.cluster_columns), strides));
      products::bind_maps(binder, params, plan, 1, products::Grouping::kNone);
    }
  };
  return std::move(product).offer(step, target, "boxes", is_weight_gradient && channels % block != 0);
}

}  // namespace treadle::convolutions
