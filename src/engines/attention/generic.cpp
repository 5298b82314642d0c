// Attention on any GPU, in fp32, with no workspace.
#include "engines/attention/binding.h"

namespace treadle {
namespace attention {
namespace {

namespace generic = device::generic;

constexpr double kFlopsPerSmMicrosecond = 1e5;
constexpr double kBytesPerSmMicrosecond = 5e3;

StructWriter config_of(const Attention& anchor) {
  StructWriter config("Config");
  config.type("Q", anchor.q.view.dtype).type("K", anchor.k.view.dtype).type("V", anchor.v.view.dtype);
  return config.constant("kHasSoftmax", anchor.has_softmax)
      .constant("kHasDropout", anchor.drop_probability.has_value());
}

/// A block for each part of `result`.
Launch launch_for(const TokenTensor& result, Arguments arguments) {
  const Dims& dims = result.view.dims;
  return {.blocks = dims[kBatchAxis] * dims[kHeadAxis] * ceil_div(dims[kTokenAxis], generic::kTile) *
                    ceil_div(dims[kFeatureAxis], generic::kSlice),
          .threads = generic::kThreads,
          .shared_bytes = generic::kSharedBytes,
          .arguments = std::move(arguments)};
}

std::vector<Action> emit(const AttentionForward& anchor) {
  device::ForwardProblem params{};
  Binder binder(params);
  binder.fill(params, anchor);
  const Functions functions = Functions::of(anchor);
  StructWriter config = config_of(anchor).type("O", anchor.o.view.dtype);
  std::vector<Action> actions = preliminaries(anchor);
  actions.emplace_back(
      KernelCall{source_of("generic_attention", "generic/forward.cuh", "Forward", functions.source(config)),
                 launch_for(anchor.o, functions.appended_to(binder.arguments()))});
  return actions;
}

std::vector<Action> emit(const AttentionBackward& anchor) {
  device::BackwardProblem params{};
  Binder binder(params);
  binder.fill(params, anchor);
  const Functions functions = Functions::of(anchor);
  std::vector<Action> actions = preliminaries(anchor);
  for (const auto& [gradient, result] : {std::pair{"Gradient::kQuery", &anchor.d_q},
                                         {"Gradient::kKey", &anchor.d_k},
                                         {"Gradient::kValue", &anchor.d_v}}) {
    StructWriter config = config_of(anchor);
    config.type("O", anchor.o.view.dtype).type("DO", anchor.d_o.view.dtype).type("Result", result->view.dtype);
    config.type("StoredProbability", anchor.rounding.probabilities).type("StoredGradient", anchor.rounding.gradients);
    config.type("DScore", anchor.d_score ? anchor.d_score->view.dtype : Dtype::kFloat32)
        .expression("kGradient", gradient);
    actions.emplace_back(KernelCall{
        source_of("generic_attention_backward", "generic/backward.cuh", "Backward", functions.source(config)),
        launch_for(*result, functions.appended_to(binder.arguments()))});
  }
  return actions;
}

template <class Pass>
Offer offer_pass(const Pass& anchor, const Target& target, int products) {
  constexpr double kFixedMicroseconds = 50;
  const int64_t queries = std::max<int64_t>(anchor.queries.capacity, 1);
  const double padding = static_cast<double>(round_up(queries, generic::kTile)) / static_cast<double>(queries);
  const int64_t features = round_up(std::max(anchor.q.features(), anchor.v.features()), generic::kTile);
  const double flops = 2 * anchor.visible_scores() * padding * static_cast<double>(products * features);
  double bytes =
      bytes_of(anchor.q, anchor.queries, anchor.batches()) + bytes_of(anchor.o, anchor.queries, anchor.batches());
  bytes += bytes_of(anchor.k, anchor.keys, anchor.batches()) + bytes_of(anchor.v, anchor.keys, anchor.batches());
  bytes *= products;
  return {{{.name = "64x64",
            .microseconds = kFixedMicroseconds +
                            (flops / kFlopsPerSmMicrosecond + bytes / kBytesPerSmMicrosecond) / target.sm_count,
            .shared_bytes = generic::kSharedBytes,
            .emit = [&anchor] { return emit(anchor); }}}};
}

Offer offer(const Step& step, const Target& target) {
  if (const auto* forward = step.anchor<AttentionForward>()) return offer_pass(*forward, target, 2);
  if (const auto* backward = step.anchor<AttentionBackward>()) {
    return with_sums_noted(*backward, offer_pass(*backward, target, 8));
  }
  return {};
}

}  // namespace
}  // namespace attention

extern const Engine kGenericAttention{"generic_attention", Engine::Family::kGeneric, attention::offer};

}  // namespace treadle
