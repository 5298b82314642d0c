// top_k on the CPU.
#include "graph/anchors/top_k.h"

#include <algorithm>
#include <cmath>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/indices.h"
#include "engines/engine.h"
#include "kernels/sparse/rank.h"
#include "support/parallel.h"

namespace treadle::cpu {
namespace {

/// Leaves in `columns` those of the k largest values, in order.
void choose(const std::vector<float>& values, int64_t k, kernels::ForcedColumns forced, std::vector<int32_t>& columns) {
  const auto rank = [&](int32_t column) {
    return forced.rank_of(column, static_cast<int>(values.size()), kernels::rank_of_value(values[column]));
  };
  columns.clear();
  for (int32_t column = 0; column < std::ssize(values); ++column) {
    if (rank(column) != kernels::kMaskedRank) columns.push_back(column);
  }
  if (std::ssize(columns) <= k) return;
  std::ranges::nth_element(columns, columns.begin() + k,
                           [&](int32_t a, int32_t b) { return rank(a) != rank(b) ? rank(a) > rank(b) : a < b; });
  columns.resize(k);
  std::ranges::sort(columns);
}

void run_rows(const TopK& anchor, const Addresses& addresses, int64_t begin, int64_t end) {
  const View& given = anchor.values;
  const int64_t k = anchor.k();
  std::vector<float> values;
  std::vector<int32_t> columns;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t count = anchor.counts ? integer_at(*anchor.counts, addresses, row) : anchor.columns();
    values.resize(std::clamp<int64_t>(count, 0, anchor.columns()));
    read_widened(given.dtype, addresses[given.address()], row * given.strides[0], given.strides[1], std::ssize(values),
                 values.data());
    choose(values, k, anchor.forced, columns);
    columns.resize(k, -1);
    std::ranges::copy(columns, reinterpret_cast<int32_t*>(addresses[anchor.chosen_indices.address()]) + row * k);
    if (!anchor.chosen_values) continue;
    std::ranges::transform(columns, reinterpret_cast<float*>(addresses[anchor.chosen_values->address()]) + row * k,
                           [&](int32_t column) { return column < 0 ? -INFINITY : values[column]; });
  }
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* anchor = step.anchor<TopK>();
  if (anchor == nullptr) return {};
  const HostCall call = [anchor](const Addresses& addresses) {
    constexpr int64_t kGrainElements = 1 << 14;
    parallel_for(anchor->rows(), ceil_div(kGrainElements, anchor->columns() + 1),
                 [&](int64_t begin, int64_t end) { run_rows(*anchor, addresses, begin, end); });
  };
  return {{{.emit = [call] { return std::vector<Action>{call}; }}}};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuTopK{"cpu_top_k", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
