// The engine of kernels/sparse/top_k.cuh and top_k_short.cuh.
#include "graph/anchors/top_k.h"

#include <algorithm>
#include <cmath>

#include "engines/attention/binding.h"
#include "kernels/sparse/params.h"

namespace treadle {
namespace {

using Params = kernels::TopKParams;
constexpr int kWarpThreads = 32;
constexpr int kCandidateBytes = 8;

/// How one of the two kernels runs.
struct Team {
  int parts = 0;  ///< Of a short row, which a warp takes. Otherwise a block of `warps` takes a row.
  int warps = Params::kShortRowsPerBlock;
  int room = 0;

  Team(const TopK& anchor, const Target& target) {
    constexpr int kLargeBytes = 160 << 10;  // Enough for the sample of 32 warps.
    for (const int some : {1, 4, 8}) {
      if (parts == 0 && anchor.columns() <= int64_t{some} * Params::kPartColumns) parts = some;
    }
    if (parts > 0) return;
    const bool has_own_sm = anchor.rows() <= target.sm_count && target.shared_bytes_per_block >= kLargeBytes;
    warps = has_own_sm ? 32 : 8;
    const int sample = Params::kRunColumns * warps * kWarpThreads;
    const float share = static_cast<float>(sample) / static_cast<float>(anchor.columns());
    const auto with_margin = [](float mean) { return Params::with_margin(mean, std::sqrt(mean)); };
    const float passed = with_margin(with_margin(static_cast<float>(anchor.k()) * share)) / share;
    const int64_t wanted = std::max<int64_t>(sample, std::min(std::llround(passed), 1LL * anchor.columns()));
    if (shared_bytes() + kCandidateBytes * wanted <= target.shared_bytes_per_block) room = static_cast<int>(wanted);
  }

  /// Histograms, two tables of tallies, and the candidates' ranks and columns.
  int shared_bytes() const { return parts > 0 ? 0 : Params::kHistogramBytes + 16 * warps + kCandidateBytes * room; }
};

KernelCall call_of(const TopK& anchor, Team team) {
  Params params{.row_stride = anchor.values.strides[0],
                .column_stride = anchor.values.strides[1],
                .count_stride = anchor.counts ? anchor.counts->strides[0] : 0,
                .rows = anchor.rows(),
                .columns = static_cast<int>(anchor.columns()),
                .k = static_cast<int>(anchor.k()),
                .forced = anchor.forced,
                .room = team.room};
  attention::Binder binder(params);
  const auto bind = [&](auto*& pointer, const std::optional<View>& view) {
    if (view) binder.point(pointer, view->address(), element_alignment(view->dtype));
  };
  bind(params.values, anchor.values);
  bind(params.counts, anchor.counts);
  bind(params.chosen_indices, anchor.chosen_indices);
  bind(params.chosen_values, anchor.chosen_values);
  StructWriter config("Config");
  config.type("Value", anchor.values.dtype).constant("kWarps", team.warps).constant("kParts", team.parts);
  const bool is_short = team.parts > 0;
  return {is_short ? kernel_source("top_k", "sparse/top_k_short.cuh", config.str(), "ShortTopK<Config>")
                   : kernel_source("top_k", "sparse/top_k.cuh", config.str(), "TopK<Config>"),
          {.blocks = anchor.k() > 0 ? ceil_div(anchor.rows(), is_short ? team.warps : 1) : 0,
           .threads = kWarpThreads * team.warps,
           .shared_bytes = team.shared_bytes(),
           .starts_early = true,
           .arguments = binder.arguments()}};
}

Offer offer(const Step& step, const Target& target) {
  constexpr double kLaunchMicroseconds = 4;
  constexpr double kElementsPerSmMicrosecond = 2e3;
  const auto* anchor = step.anchor<TopK>();
  if (anchor == nullptr) return {};
  const Team team(*anchor, target);
  const auto elements = static_cast<double>(volume(anchor->values.dims));
  return {{{.name = team.parts > 0 ? "bisection" : "radix_select",
            .microseconds = kLaunchMicroseconds + elements / (kElementsPerSmMicrosecond * target.sm_count),
            .shared_bytes = team.shared_bytes(),
            .emit = [=] { return std::vector<Action>{call_of(*anchor, team)}; }}}};
}

}  // namespace

extern const Engine kGenericTopK{"top_k", Engine::Family::kGeneric, offer};

}  // namespace treadle
