// Attention and scores over lists of keys on any GPU, in fp32, with no workspace.
#include "engines/sparse/binding.h"

namespace treadle {
namespace attention::listed {
namespace {

using device::generic::kSlice;
using device::generic::kTile;

constexpr int kSharedBytes = device::generic::kSharedBytes + gpu::kTableBytes + gpu::kWeightBytes;

StructWriter config_of(const Attention& attention) {
  StructWriter config("Config");
  return config.type("Q", attention.q.view.dtype).type("K", attention.k.view.dtype).type("V", attention.v.view.dtype);
}

Launch launch_of(int64_t blocks) {
  return {.blocks = blocks, .threads = device::generic::kThreads, .shared_bytes = kSharedBytes};
}

std::vector<Action> emit(const ListedForward& anchor) {
  const AttentionForward& attention = anchor.attention;
  gpu::ListForward params{};
  Binder binder(params);
  binder.fill(static_cast<device::ForwardProblem&>(params), attention);
  fill(binder, params.lists, attention, anchor.lists);
  return {call_of("generic_sparse_attention", "generic/forward.cuh", "GenericForward",
                  config_of(attention).type("O", attention.o.view.dtype), attention, binder,
                  launch_of(head_tiles(attention, anchor.lists, kTile) * ceil_div(attention.v.features(), kSlice)))};
}

std::vector<Action> emit(const ListedScores& anchor) {
  const Attention& attention = anchor.attention;
  gpu::ListScores params{};
  Binder binder(params);
  fill(binder, params, anchor);
  return {call_of(
      "generic_key_scores", "generic/forward.cuh", "GenericScores",
      config_of(attention).expression("kWeighting", spelling_of(anchor.weighting)), attention, binder,
      launch_of(head_tiles(attention, anchor.lists, attention.heads()) * ceil_div(anchor.lists.entries, kTile)))};
}

std::vector<Action> emit(const ListedBackward& anchor) {
  const Attention& attention = anchor.attention;
  gpu::ListBackward params{};
  Binder binder(params);
  fill(binder, params, anchor);
  StructWriter config = config_of(attention);
  config.expression("kWeighting", spelling_of(anchor.weighting))
      .type("DO", anchor.d_o.value_or(attention.q).view.dtype);
  config.type("DQ", anchor.d_q.view.dtype).type("DK", anchor.d_k.view.dtype);
  config.type("DV", anchor.d_v.value_or(anchor.d_k).view.dtype);
  const int64_t slices = ceil_div(attention.k.features(), kSlice);
  const int64_t value_slices = anchor.d_v ? ceil_div(attention.v.features(), kSlice) : 0;
  const int64_t key_tiles = attention.batches() * attention.k.heads() * ceil_div(attention.keys.capacity, kTile);
  return {call_of("generic_sparse_query_gradient", "generic/backward.cuh", "GenericQueryGradient", config, attention,
                  binder, launch_of(head_tiles(attention, anchor.lists, kTile) * slices)),
          call_of("generic_sparse_key_gradient", "generic/backward.cuh", "GenericKeyGradient", config, attention,
                  binder, launch_of(key_tiles * (slices + value_slices)))};
}

template <class Listed>
Offer offer_for(const Listed& anchor, const Target& target, int products) {
  constexpr double kFixedMicroseconds = 50;
  constexpr double kFlopsPerSmMicrosecond = 1e5;
  const Attention& attention = anchor.attention;
  const double flops = 2.0 * products * kTile * static_cast<double>(head_tiles(attention, anchor.lists, kTile)) *
                       static_cast<double>(round_up(anchor.lists.slots(), kTile)) *
                       static_cast<double>(round_up(std::max(attention.k.features(), attention.v.features()), kTile));
  return {{{.name = "64x64",
            .microseconds = kFixedMicroseconds + flops / (kFlopsPerSmMicrosecond * target.sm_count),
            .shared_bytes = kSharedBytes,
            .emit = [&anchor] { return emit(anchor); }}}};
}

Offer offer(const Step& step, const Target& target) {
  if (const auto* forward = step.anchor<ListedForward>()) return offer_for(*forward, target, 2);
  if (const auto* scores = step.anchor<ListedScores>()) return offer_for(*scores, target, 1);
  if (const auto* backward = step.anchor<ListedBackward>()) return offer_for(*backward, target, 8);
  return {};
}

}  // namespace
}  // namespace attention::listed

extern const Engine kGenericListed{"generic_sparse_attention", Engine::Family::kGeneric, attention::listed::offer};

}  // namespace treadle
