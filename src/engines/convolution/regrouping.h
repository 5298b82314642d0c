// A convolution's tensors, and the step's work on its output, over the axes of a batch of matrices.
#pragma once

#include "engines/matmul/hopper.h"

namespace treadle::convolutions {

/// Cuts one axis into groups and the rest, which makes two axes of it. Then each list of axes becomes one.
struct Regrouping {
  int grouped_axis;
  int64_t groups;
  std::vector<AxisList> axes;

  /// (group, pixel, channel) from (N, C, spatial...); with `keeps_samples`, (group, sample, pixel, channel).
  static Regrouping of_image(int rank, int64_t groups, bool keeps_samples = false);
  /// (group, filter, tap and channel) from (K, C, spatial...); with `keeps_taps`, (group, tap, filter, channel).
  static Regrouping of_filter(int rank, int64_t groups, bool keeps_taps = false);

  /// With the axes in their new order, but not yet merged.
  View ordered(const View& view) const;
  /// Nothing where strides cannot express the change.
  std::optional<View> operator()(const View& view) const;
  /// The result has no anchors.
  std::optional<Step> operator()(const Step& step) const;
};

/// Channels-last scratch memory, whose innermost `dense_axes` are padded together to 16 bytes.
View allocate_channels_last(products::PackedFactors& factors, Dtype dtype, const Dims& dims, int dense_axes);

/// The step regrouped. Operands that cannot follow, or whose channels lie apart, go through channels-last copies.
std::optional<Step> regroup_through_copies(Step step, const Regrouping& regrouping, products::PackedFactors& factors,
                                           products::Form& form);

}  // namespace treadle::convolutions
