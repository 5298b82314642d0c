// The engine of convolutions on Hopper's tensor cores.
#include <algorithm>

#include "engines/convolution/implicit.h"

namespace treadle {

extern const Engine kHopperMatmul;

namespace convolutions {
namespace {

/// A convolution whose windows are single pixels is a product of matrices, if strides can say so. With
/// `keeps_samples`, each sample is a batch entry.
std::optional<Step> as_matmul(const Step& step, const Convolution& convolution, bool keeps_samples) {
  const int rank = rank_of(step.body.dims);
  const Regrouping image = Regrouping::of_image(rank, convolution.geometry.groups, keeps_samples);
  Regrouping filter = Regrouping::of_filter(rank, convolution.geometry.groups);
  if (keeps_samples) filter.axes.insert(filter.axes.begin() + 1, AxisList{});
  const bool is_weight_gradient = convolution.pass == Pass::kWeightGradient;
  const std::optional<View> a = image(convolution.a), b = (is_weight_gradient ? image : filter)(convolution.b);
  std::optional<Step> result = (is_weight_gradient ? filter : image)(step);
  if (!a || !b || !result || (is_weight_gradient && keeps_samples)) return std::nullopt;

  auto product = std::make_shared<Matmul>();
  product->a = is_weight_gradient ? Factor{*a}.transposed() : Factor{*a};
  product->b =
      (convolution.pass == Pass::kForward ? Factor{*b}.transposed() : Factor{*b}).broadcast_to(product->batch_dims());
  product->sum_dtype = convolution.sum_dtype;
  result->anchors = {std::move(product)};
  return result;
}

Offer offer(const Step& step, const Target& target) {
  const auto* convolution = step.anchor<Convolution>();
  if (convolution == nullptr) return {};
  const ConvolutionGeometry& geometry = convolution->geometry;
  if (geometry.is_depthwise() && geometry.groups > 1) return {};
  if (geometry.is_pointwise()) {
    for (const bool keeps_samples : {false, true}) {
      std::optional<Step> product = as_matmul(step, *convolution, keeps_samples);
      if (!product) continue;
      const auto kept = std::make_shared<const Step>(std::move(*product));
      // Small samples would each fill a fraction of a tile, and the boxes span them.
      if (keeps_samples && geometry.image[0] > 1 && volume(spatial_dims(geometry.image)) < products::kChunkColumns)
        break;
      return adopted(kHopperMatmul.offer(*kept, target), "matmul", kept);
    }
  }

  if (std::string obstacle = Windows::obstacle(*convolution); !obstacle.empty()) return {.reason = std::move(obstacle)};
  const View &a = convolution->a, &b = convolution->b;
  Offer result = decline("tensor cores cannot multiply '{}' ({}) by '{}' ({}) with sums in {}", a.name,
                         name_of(a.dtype), b.name, name_of(b.dtype), name_of(convolution->sum_dtype));
  // A weight gradient has its depth on the outer axis, where only 16-bit operands can have it.
  const bool needs_16_bits = convolution->pass == Pass::kWeightGradient;
  for (const products::Format& format : products::formats_of(a.dtype, b.dtype, convolution->sum_dtype, needs_16_bits)) {
    for (const auto offer_form : {offer_patches, offer_samples, offer_boxes}) {
      Offer found = offer_form({*convolution, format}, step, target);
      std::ranges::move(found.candidates, std::back_inserter(result.candidates));
      result.reason = result.candidates.empty() ? found.reason : "";
    }
  }
  return result;
}

}  // namespace
}  // namespace convolutions

extern const Engine kHopperConvolution{"hopper_convolution", Engine::Family::kHopper, convolutions::offer};

}  // namespace treadle
