// The form of kernels/convolution/samples.cuh.
#include <cmath>

#include "engines/convolution/implicit.h"

namespace treadle::convolutions {

Offer offer_samples(const ImplicitProduct& given, const Step& step, const Target& target) {
  const Convolution& convolution = given.convolution;
  const ConvolutionGeometry& geometry = convolution.geometry;
  if (!given.is_weight_gradient() || !geometry.is_pointwise()) return {};
  const Regrouping regrouping = Regrouping::of_image(rank_of(geometry.image), geometry.groups, true);
  const std::optional<View> a = regrouping(convolution.a), b = regrouping(convolution.b);
  const auto has_contiguous_pixels = [](const std::optional<View>& view) {
    return view && view->strides[2] == 1 && (view->dims[1] == 1 || view->strides[1] != 0);
  };
  if (!has_contiguous_pixels(a) || !has_contiguous_pixels(b)) return {};

  Convolution flat = convolution;
  const auto flatten = [](const Dims& dims) { return Dims{dims[0], dims[1], volume(spatial_dims(dims))}; };
  flat.geometry = {flatten(geometry.image), flatten(geometry.filter), flatten(geometry.result), {0}, {0}, {1}, {1},
                   geometry.groups};
  ImplicitProduct product(flat, given.format);
  Windows& windows = product.windows;
  windows.choose_box([&](const PixelDims& box) { return box[0] == windows.box_pixels() ? 1.0 : INFINITY; });
  products::PackedFactors& factors = product.factors;
  factors.a = products::pack(Factor{*a}.transposed(), given.format.a, true, factors);
  factors.b[0] = products::pack(Factor{*b}.transposed(), given.format.b, true, factors);

  products::Form& form = product.form;
  form.header = "convolution/samples.cuh";
  form.type = "convolution::SampleDepth";
  return std::move(product).offer(step, target, "samples", false);
}

}  // namespace treadle::convolutions
