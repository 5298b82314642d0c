// The engine of kernels/convolution/depthwise/causal_backward.cuh.
#include "graph/anchors/causal_backward.h"

#include <algorithm>

#include "engines/convolution/strips.h"
#include "engines/map/terms.h"

namespace treadle::depthwise {
namespace {

/// A strip computes a few positions of the next one again, which a longer strip makes up for.
int positions_of(const Strips& strips) { return strips.along_rows ? 16 : 8; }

/// Rounds anchor 0 and stores it.
Expression store_of(const View& view) {
  Expression tail{view.dims};
  int value = map::add_term(tail, {Term::Kind::kAnchor, Dtype::kFloat32});
  if (view.dtype != Dtype::kFloat32)
    value = map::add_term(tail, {Term::Kind::kCast, view.dtype, {value, Term::kNone, Term::kNone}});
  map::add_store(tail, value, view);
  return tail;
}

KernelSource source_of(const CausalBackward& backward, const Strips& strips) {
  StructWriter config("Config");
  strips.configure(config);
  config.constant("kPositions", positions_of(strips))
      .constant("kTaps", static_cast<int>(backward.filter.dims[1]))
      .constant("kHasSilu", backward.has_silu)
      .type("X", backward.x.dtype)
      .type("Dy", backward.dy.dtype)
      .type("Dx", backward.dx.dtype)
      .type("Filter", backward.filter.dtype)
      .type("Bias", backward.bias ? kernel_type(backward.bias->dtype) : "void");
  return kernel_source("causal_conv1d_backward", "convolution/depthwise/causal_backward.cuh", config.str(),
                       "depthwise::CausalBackward<Config>");
}

Offer offer(const Step& step, const Target& target) {
  const auto* backward = step.anchor<CausalBackward>();
  if (backward == nullptr) return {};
  const View &x = backward->x, &filter = backward->filter;
  if (std::max(x.dims[0] * x.dims[2], x.dims[1]) > kLargestCount ||
      !std::ranges::all_of(std::array{x, backward->dy, backward->dx}, has_short_rows))
    return decline("its tokens, its channels or a stride are over 2^30");

  map::Launches launches;
  const int64_t taps = filter.dims[1];
  const std::vector<View> images{x, laid_out_like(backward->dy, x, launches, target), backward->dx};
  const Strips strips(images, taps > 4 ? 2 : 4, 8);
  const SlicedSums sums(strips, x.dims, positions_of(strips), taps + 1, 1, launches, target);

  CausalBackwardParams params{.filter_channel_stride = filter.strides[0], .filter_tap_stride = filter.strides[1]};
  Launch launch = sums.launch();
  Binder binder(launch.arguments, &params);
  strips.bind(binder, params.x, images[0]);
  strips.bind(binder, params.dy, images[1]);
  strips.bind(binder, params.dx, images[2]);
  binder.bind(params.filter, filter.address(), element_alignment(filter.dtype));
  if (const auto& bias = backward->bias) {
    params.bias_stride = bias->strides[0];
    binder.bind(params.bias, bias->address(), element_alignment(bias->dtype));
  }
  sums.bind(binder, params.slices);
  launch.arguments.append(params);
  launches.calls.push_back({source_of(*backward, strips), std::move(launch)});
  launches.calls.push_back(sums.finishing_call(store_of(backward->filter_gradient), 0));
  if (backward->bias_gradient) launches.calls.push_back(sums.finishing_call(store_of(*backward->bias_gradient), taps));
  return offer_of(std::move(launches), strips, images, 0, static_cast<double>(3 * taps * volume(x.dims)), target);
}

}  // namespace
}  // namespace treadle::depthwise

namespace treadle {

extern const Engine kCausalBackward{"causal_conv1d_backward", Engine::Family::kTuned, depthwise::offer};

}  // namespace treadle
