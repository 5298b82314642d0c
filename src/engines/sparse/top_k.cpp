// The engine of kernels/sparse/top_k.cuh.
#include "graph/anchors/top_k.h"

#include "engines/attention/binding.h"
#include "kernels/sparse/params.h"

namespace treadle {
namespace {

/// Long rows take many warps, and wider digits for one pass fewer.
struct Team {
  int warps, digit_bits;

  static Team for_row(int64_t columns) {
    return columns <= 1024 ? Team{1, 8} : columns <= 8192 ? Team{4, 8} : Team{32, 11};
  }
  /// The histogram, two tables of tallies, and a threshold.
  int shared_bytes() const { return (4 << digit_bits) + 16 * warps + 16; }
};

KernelCall call_of(const TopK& anchor, Team team) {
  kernels::TopKParams params{.row_stride = anchor.values.strides[0],
                             .column_stride = anchor.values.strides[1],
                             .count_stride = anchor.counts ? anchor.counts->strides[0] : 0,
                             .columns = static_cast<int>(anchor.columns()),
                             .k = static_cast<int>(anchor.k())};
  attention::Binder binder(params);
  const auto bind = [&](auto*& pointer, const std::optional<View>& view) {
    if (view) binder.point(pointer, view->address(), element_alignment(view->dtype));
  };
  bind(params.values, anchor.values);
  bind(params.counts, anchor.counts);
  bind(params.chosen_indices, anchor.chosen_indices);
  bind(params.chosen_values, anchor.chosen_values);
  StructWriter config("Config");
  config.type("Value", anchor.values.dtype).constant("kWarps", team.warps).constant("kDigitBits", team.digit_bits);
  return {kernel_source("top_k", "sparse/top_k.cuh", config.str(), "TopK<Config>"),
          {.blocks = anchor.k() > 0 ? anchor.rows() : 0,
           .threads = 32 * team.warps,
           .shared_bytes = team.shared_bytes(),
           .starts_early = true,
           .arguments = binder.arguments()}};
}

Offer offer(const Step& step, const Target& target) {
  constexpr double kLaunchMicroseconds = 4;
  constexpr double kElementsPerSmMicrosecond = 2e3;
  const auto* anchor = step.anchor<TopK>();
  if (anchor == nullptr) return {};
  const Team team = Team::for_row(anchor->columns());
  const auto elements = static_cast<double>(volume(anchor->values.dims));
  return {{{.name = "radix_select",
            .microseconds = kLaunchMicroseconds + elements / (kElementsPerSmMicrosecond * target.sm_count),
            .shared_bytes = team.shared_bytes(),
            .emit = [=] { return std::vector<Action>{call_of(*anchor, team)}; }}}};
}

}  // namespace

extern const Engine kGenericTopK{"top_k", Engine::Family::kGeneric, offer};

}  // namespace treadle
