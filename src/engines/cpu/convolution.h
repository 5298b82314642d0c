// What the CPU's engines for convolutions share.
#pragma once

#include "engines/engine.h"
#include "graph/anchors/convolution.h"

namespace treadle::cpu {

/// The scratch memory holds the filter, packed and in the type of the sums, or else the parts of its gradient.
struct ConvolutionMethod {
  void (*run)(const Convolution& anchor, const Expression& epilogue, const Addresses& addresses);
  /// The filter is packed in the first order. The epilogue's points are numbered in the one that suits its output.
  AxisList filter_order, image_order;
  int64_t gradient_parts;
};

Offer offer_of(const Step& step, ConvolutionMethod method);

}  // namespace treadle::cpu
