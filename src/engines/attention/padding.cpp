// The engines of PaddingFill: kernels/attention/padding.cuh, and a loop on the CPU.
#include "graph/anchors/padding.h"

#include <algorithm>
#include <cstring>

#include "engines/attention/binding.h"
#include "kernels/attention/padding.h"

namespace treadle {
namespace attention {
namespace {

/// Of the aligned vectors that each row consists of.
int vector_bytes(const View& view) {
  const bool has_vectors = view.strides.back() == 1 && treadle::bytes_of(view.dtype, view.dims.back()) % 16 == 0 &&
                           treadle::bytes_of(view.dtype, view.strides[kTokenAxis]) % 16 == 0 &&
                           view.alignment(axis_bit(kBatchAxis) | axis_bit(kFeatureAxis)) == 16;
  return has_vectors ? 16 : static_cast<int>(treadle::bytes_of(view.dtype));
}

KernelCall call_of(const PaddingFill& anchor, int64_t sm_count) {
  constexpr int kWarps = device::PaddingProblem::kThreads / 32;
  const View& view = anchor.tensor.view;
  const int64_t teams = ceil_div(view.dims[kBatchAxis] + 1, 32);
  const int64_t team_blocks = ceil_div(sm_count, std::min<int64_t>(teams, 8));
  device::PaddingProblem params{.tokens = anchor.tokens,
                                .batches = static_cast<int>(view.dims[kBatchAxis]),
                                .heads = static_cast<int>(anchor.tensor.heads()),
                                .features = static_cast<int>(anchor.tensor.features()),
                                .team_warps = static_cast<int>(team_blocks * kWarps),
                                .bits = anchor.bits};
  Binder binder(params);
  binder.fill(params.tensor, anchor.tensor, vector_bytes(view));
  binder.fill(params.lengths, anchor.lengths);
  StructWriter config("Config");
  config.type("Bits", format("uint{}_t", bits_of(view.dtype)));
  config.constant("kWidth", vector_bytes(view) * 8 / bits_of(view.dtype));
  return {source_of("attention_fill_padding", "padding.cuh", "FillPadding", config.str()),
          {.blocks = teams * team_blocks,
           .threads = device::PaddingProblem::kThreads,
           .starts_early = true,
           .arguments = binder.arguments()}};
}

Offer offer(const Step& step, const Target& target) {
  constexpr double kLaunchMicroseconds = 2;
  const auto* anchor = step.anchor<PaddingFill>();
  if (anchor == nullptr) return {};
  const auto emit = [anchor, sm_count = target.sm_count] { return std::vector<Action>{call_of(*anchor, sm_count)}; };
  return {{{.microseconds = kLaunchMicroseconds, .emit = emit}}};
}

void fill_every_token(const PaddingFill& anchor, const Addresses& addresses) {
  const View& view = anchor.tensor.view;
  const int64_t bytes = treadle::bytes_of(view.dtype);
  const int64_t run = anchor.bits == 0 && view.strides.back() == 1 ? view.dims.back() : 1;
  for (int64_t token = 0; token < anchor.tokens; ++token) {
    for (int64_t i = 0; i < anchor.tensor.heads() * view.dims.back(); i += run) {
      const int64_t row = token * view.strides[kTokenAxis] + i / view.dims.back() * view.strides[kHeadAxis];
      std::byte* const first = addresses[view.address()] + (row + i % view.dims.back() * view.strides.back()) * bytes;
      anchor.bits == 0 ? std::memset(first, 0, run * bytes) : std::memcpy(first, &anchor.bits, bytes);
    }
  }
}

Offer offer_on_cpu(const Step& step, const Target& /*target*/) {
  const auto* anchor = step.anchor<PaddingFill>();
  if (anchor == nullptr) return {};
  const HostCall call = [anchor](const Addresses& addresses) { fill_every_token(*anchor, addresses); };
  return {{{.emit = [call] { return std::vector<Action>{call}; }}}};
}

}  // namespace
}  // namespace attention

extern const Engine kGenericPadding{"generic_padding", Engine::Family::kGeneric, attention::offer};
extern const Engine kCpuPadding{"cpu_padding", Engine::Family::kCpu, attention::offer_on_cpu};

}  // namespace treadle
