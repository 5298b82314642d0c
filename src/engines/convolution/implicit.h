// A convolution as a product on the Hopper matmul's main loop, while it is being put together.
#pragma once

#include "engines/convolution/regrouping.h"
#include "engines/convolution/windows.h"

namespace treadle::convolutions {

/// An image as TMA reads it: pixels by a panel of channels.
struct Image {
  TensorMapSpec map;  ///< Its box is still to be set.
  ImageParams params{};

  /// Then a box that overhangs the samples would read another group or plane.
  bool shares_sample_axis() const { return params.plane_step != 0; }
  /// Takes `box` pixels that lie `strides` apart.
  TensorMapSpec with_box(const PixelDims& box, const PixelDims& strides = {1, 1, 1, 1}) const;
};

struct ImplicitProduct {
  ImplicitProduct(const Convolution& convolution, products::Format format);

  bool is_weight_gradient() const { return convolution.pass == Pass::kWeightGradient; }
  /// Of one group of the tensor that the windows lie on.
  int64_t source_channels() const;

  /// A copy if its channels lie apart and it has that type; otherwise itself.
  View channels_last(const View& view, Dtype dtype);
  /// Makes `given` factor `position` of the product, through a copy if TMA cannot read it.
  Image take_image(const View& given, size_t position);
  /// Makes matrices of lines by depth `b`.
  void take_filter(const Factor& filter);

  /// Once the factors and the box are chosen. Each batch entry of a weight gradient has all taps in its columns, or
  /// one tap in each of its products.
  Offer offer(const Step& step, const Target& target, std::string_view name, bool has_taps_in_batch) &&;

  const Convolution& convolution;
  products::Format format;
  Windows windows;
  products::PackedFactors factors;
  products::Form form;
  /// A filter that the kernel reads itself. Each tile is then one stage.
  std::optional<Address> resident_filter;
};

/// These set up the forms of kernels/convolution/boxes.cuh, samples.cuh and patches/.
Offer offer_boxes(const ImplicitProduct& given, const Step& step, const Target& target);
Offer offer_samples(const ImplicitProduct& given, const Step& step, const Target& target);
Offer offer_patches(const ImplicitProduct& given, const Step& step, const Target& target);

/// Adds `prefix` to the candidates' names, and keeps what they refer to alive.
Offer adopted(Offer offer, std::string_view prefix, const std::shared_ptr<const Step>& step);

}  // namespace treadle::convolutions
