// The forms of kernels/convolution/boxes.cuh.
#include <algorithm>
#include <cmath>

#include "engines/convolution/implicit.h"

namespace treadle::convolutions {
namespace {

using enum products::Schedule;
using products::Binder;
using products::Form;
using products::HopperParams;
using products::HopperPlan;
using products::TileShape;

/// From the largest down.
constexpr TileShape kRowShapes[] = {
    {128, 256, kCooperative, 2}, {128, 192, kCooperative, 2}, {128, 128, kPingPong, 1},
    {128, 64, kPingPong, 1},     {128, 64, kCooperative, 1},  {64, 128, kPingPong, 1},
};
constexpr TileShape kHaloShapes[] = {
    {128, 192, kCooperative, 2}, {128, 128, kPingPong, 1},   {128, 128, kCooperative, 1},
    {128, 64, kPingPong, 1},     {128, 64, kCooperative, 1},
};
/// A weight gradient has few tiles and a long sum, so there is no epilogue worth hiding.
constexpr TileShape kDepthShapes[] = {
    {128, 256, kCooperative, 2}, {128, 192, kCooperative, 2}, {128, 128, kCooperative, 1},
    {128, 64, kCooperative, 1},  {64, 192, kPingPong, 1},     {64, 64, kPingPong, 1},
};

constexpr int kHaloProducts = 3;
constexpr TileShape kHaloDepthShapes[] = {{128, 192, kCooperative, 1}, {64, 192, kPingPong, 1}};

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
  const View weights = product.channels_last(convolution.b, product.format.b);
  const std::optional<View> flat = regrouping(weights);
  Factor filter{flat.value_or(regrouping.ordered(weights))};
  if (convolution.pass == Pass::kDataGradient) filter = filter.transposed();
  if (flat) return product.take_filter(filter);
  product.factors.b[0] = products::repack(filter, product.format.b, true, product.factors);
}

/// Its box is `reach` positions wider than the windows'.
TensorMapSpec halo_map(const Image& image, const Windows& windows, int reach, const PixelDims& strides = {1, 1, 1, 1}) {
  PixelDims box = windows.box(windows.box_pixels());
  box[0] += reach;
  TensorMapSpec spec = image.with_box(box, strides);
  for (Dims* values : {&spec.dims, &spec.strides, &spec.box, &spec.steps})
    std::rotate(values->begin() + 1, values->begin() + 2, values->end());
  return spec;
}

/// A product whose images have been taken, but which has no box yet. Each form uses up a copy.
class Boxes {
 public:
  Boxes(ImplicitProduct product, const Step& step, const Target& target)
      : product_(std::move(product)), step_(step), target_(target), a_(product_.take_image(product_.convolution.a, 0)) {
    if (product_.is_weight_gradient()) {
      b_ = product_.take_image(product_.convolution.b, 1);
    } else {
      take_filter(product_);
    }
    windows().params.channels = kernels::Divisor::of(round_up(product_.source_channels(), block_depth()));
    std::ranges::transform(windows().params.axes, strides_.begin(), &WindowAxis::stride);
    product_.form.header = "convolution/boxes.cuh";
    // Taps find each other's lines in L2, but TMA is slow to fill most of a line with zeros.
    product_.form.request_weight = 2 * product_.source_channels() < block_depth() ? 1.6 : 0.8;
  }

  Offer offer() && {
    // Each tap takes whole blocks of channels, once for each pair of planes. Windows that are written out waste
    // nothing.
    constexpr int64_t kMostWaste = 8;
    const int64_t channels = product_.source_channels();
    if (windows().params.taps > 1 && channels * kMostWaste < int64_t{block_depth()} * product_.factors.a.planes)
      return decline("{} channels would leave its blocks of {} nearly empty", channels, block_depth());
    if (!windows().choose_box([&](const PixelDims& box) { return suits(box) ? 1.0 : INFINITY; }))
      return decline("TMA cannot take a box of pixels with strides {}", product_.convolution.geometry.stride);
    const bool is_weight_gradient = product_.is_weight_gradient();
    Offer halos = is_weight_gradient ? Boxes(*this).offer_halo_depth() : Boxes(*this).offer_halo_rows();
    Offer result = is_weight_gradient ? offer_depth() : offer_rows();
    std::ranges::move(halos.candidates, std::back_inserter(result.candidates));
    return result;
  }

 private:
  Windows& windows() { return product_.windows; }
  int block_depth() const { return product_.factors.block_depth(); }
  const WindowAxis& axis_0() const { return product_.windows.params.axes[0]; }
  /// The positions along axis 0 that a halo adds to a box.
  int reach() const { return (axis_0().filter_taps.value - 1) * std::abs(axis_0().tap_step); }

  bool suits(const PixelDims& box) const {
    const bool shares_samples = product_.is_weight_gradient() && (a_.shares_sample_axis() || b_.shares_sample_axis());
    return suits_tma(box, strides_) && !(shares_samples && product_.windows.params.samples % box[kSampleAxis] != 0);
  }

  Offer finish(bool has_taps_in_batch = false) {
    return std::move(product_).offer(step_, target_, "boxes", has_taps_in_batch);
  }

  /// Small tiles are for filling the SMs, or for few columns. The loader cannot place many of them fast enough.
  std::span<const TileShape> row_shapes() const {
    constexpr int64_t kMostWaves = 4, kSide = 128;
    const int64_t columns = step_.body.dims[1] / product_.convolution.geometry.groups;
    const int64_t tiles = product_.windows.numbered_pixels() / kSide * ceil_div(columns, kSide);
    if (tiles <= kMostWaves * target_.sm_count) return kRowShapes;
    return {std::begin(kRowShapes), std::ranges::find_if(kRowShapes, [&](const TileShape& shape) {
              return shape.rows < kSide || (shape.sum_columns < kSide && columns % kSide == 0);
            })};
  }

  Offer offer_rows() {
    Form& form = product_.form;
    form.type = format("convolution::BoxRows<{}>", windows().phases() > 1);
    form.shapes = row_shapes();
    form.bind_factors = [a = a_, windows = windows(), strides = strides_](Binder& binder, HopperParams& params,
                                                                          const HopperPlan& plan) {
      const int pixels = plan.partition.tile_rows / plan.partition.cluster_columns;
      binder.bind(params.factor_maps[0][0], a.with_box(windows.box(pixels), strides));
      products::bind_maps(binder, params, plan, 1, products::Grouping::kNone);
    };
    return finish();
  }

  Offer offer_depth() {
    Form& form = product_.form;
    form.type = "convolution::BoxDepth";
    form.shapes = kDepthShapes;
    form.request_weight = 1;  // Both factors stream from memory.
    form.shared_bytes = kGradientStorageBytes;
    form.bind_factors = [a = a_, b = b_, windows = windows(), strides = strides_](Binder& binder, HopperParams& params,
                                                                                  const HopperPlan& plan) {
      const int pixels = windows.box_pixels();
      binder.bind(params.factor_maps[0][0], a.with_box(windows.box(pixels / plan.partition.cluster_columns)));
      binder.bind(params.factor_maps[1][0], b.with_box(windows.box(pixels / plan.partition.cluster_rows), strides));
    };
    return finish(product_.source_channels() % block_depth() != 0);
  }

  /// Takes a box that `allows` and whose taps along axis 0 can share a load. Returns whether one is worth it.
  bool choose_halo(const std::function<bool(const PixelDims& box, int bytes)>& allows) {
    constexpr int kSwizzleRows = 8;  // Each tap's rows must start a period of the swizzle.
    constexpr double kLoadWeight = 0.1;
    if (reach() == 0 || reach() > windows().box_pixels() || axis_0().stride > 1 || windows().phases() > 1) return false;
    const int pixels = windows().box_pixels();
    const auto rows = [&](int64_t side) { return static_cast<int>(pixels + reach() * pixels / side); };
    const int64_t fewest_pixels = windows().numbered_pixels();
    const bool has_box = windows().choose_box([&](const PixelDims& box) {
      const bool fits = box[0] * kSwizzleRows <= pixels && allows(box, rows(box[0]) * products::kDepthBytes);
      return fits && suits(box) ? 1 + kLoadWeight * rows(box[0]) / pixels : INFINITY;
    });
    if (!has_box || windows().numbered_pixels() > fewest_pixels * 9 / 8) return false;
    windows().put_axis_0_last();
    windows().params.halo = {.bytes = rows(windows().box(pixels)[0]) * products::kDepthBytes,
                             .before = axis_0().tap_step < 0 ? reach() : 0};
    product_.form.suffix = "_halo";
    return true;
  }

  Offer offer_halo_rows() {
    if (!choose_halo([](const PixelDims&, int bytes) { return bytes <= kMostHaloBytes; })) return {};
    Form& form = product_.form;
    form.type = "convolution::HaloRows";
    form.shapes = kHaloShapes;
    form.shared_bytes = kHaloStorageBytes;
    form.loaded_rows = 1.0 * windows().params.halo.bytes /
                       (windows().box_pixels() * products::kDepthBytes * axis_0().filter_taps.value);
    form.bind_factors = [map = halo_map(a_, windows(), reach(), strides_)](Binder& binder, HopperParams& params,
                                                                           const HopperPlan& plan) {
      binder.bind(params.factor_maps[0][0], map);
      products::bind_maps(binder, params, plan, 1, products::Grouping::kNone);
    };
    return finish();
  }

  Offer offer_halo_depth() {
    // A pixel of the halo serves several positions, so it cannot be cleared for one that overhangs.
    const auto has_no_overhang = [&](const PixelDims& box, int) {
      return box[0] > 1 &&
             std::ranges::equal(windows().params.axes, std::span(box).first(kSpatialAxes),
                                [](const WindowAxis& axis, int64_t side) { return axis.extent % side == 0; });
    };
    const bool has_short_body = step_.reductions.empty() && step_.body.operands.size() <= 2;
    products::PackedFactors& factors = product_.factors;
    if (axis_0().filter_taps.value != kHaloProducts || reach() != kHaloProducts - 1 || !has_short_body ||
        factors.summation != products::Summation::kDirect || !choose_halo(has_no_overhang))
      return {};
    factors.b.resize(kHaloProducts, {factors.b[0].view, factors.b[0].is_k_major});
    Form& form = product_.form;
    form.type = format("convolution::HaloDepth<{}>", 1 << windows().params.boxes[0].shift);
    form.shapes = kHaloDepthShapes;
    form.bind_factors = [gradient = halo_map(a_, windows(), 0), image = halo_map(b_, windows(), reach(), strides_)](
                            Binder& binder, HopperParams& params, const HopperPlan&) {
      binder.bind(params.factor_maps[0][0], gradient);
      binder.bind(params.factor_maps[1][0], image);
    };
    return finish(true);
  }

  ImplicitProduct product_;
  const Step& step_;
  const Target& target_;
  Image a_, b_;
  PixelDims strides_{1, 1, 1, 1};
};

}  // namespace

Offer offer_boxes(const ImplicitProduct& given, const Step& step, const Target& target) {
  return Boxes(given, step, target).offer();
}

}  // namespace treadle::convolutions
