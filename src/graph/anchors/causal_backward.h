// All the gradients of a short causal convolution at once.
#pragma once

#include <optional>

#include "graph/step.h"
#include "support/format.h"

namespace treadle {

/// Every tensor is of a floating type of 16 or 32 bits, and sums are in fp32.
struct CausalBackward : Anchor {
  static constexpr int kMaxTaps = 8;

  View x, dy, dx;  ///< (B, D, L).
  View filter, filter_gradient;
  std::optional<View> bias, bias_gradient;
  bool has_silu = false;

  std::string describe() const override {
    return format("gradients of a causal convolution {} {} with {} taps", name_of(x.dtype), x.dims, filter.dims[1]);
  }
  std::vector<BufferId> reads() const override {
    return {x.buffer, dy.buffer, filter.buffer, bias.value_or(filter).buffer};
  }
  std::vector<BufferId> writes() const override {
    return {dx.buffer, filter_gradient.buffer, bias_gradient.value_or(filter_gradient).buffer};
  }
};

}  // namespace treadle
