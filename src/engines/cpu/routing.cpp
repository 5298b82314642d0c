// Routing on the CPU: a counting sort.
#include "graph/anchors/routing.h"

#include <algorithm>
#include <numeric>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/indices.h"
#include "engines/engine.h"

namespace treadle::cpu {
namespace {

void run(const Routing& routing, const Addresses& addresses) {
  const auto integers = [&](const View& view) { return reinterpret_cast<int32_t*>(addresses[view.address()]); };
  const auto bucket_of = [&](int32_t slot) {
    const int64_t choice = integer_at(routing.choices, addresses, slot);
    return choice >= 0 && choice < routing.experts ? choice : routing.experts;
  };
  const int64_t slots = routing.choices.dims[0];
  std::vector<int32_t> next_rows(routing.experts + 1);
  for (int32_t slot = 0; slot < slots; ++slot) ++next_rows[bucket_of(slot)];
  std::exclusive_scan(next_rows.begin(), next_rows.end(), next_rows.begin(), 0);
  std::ranges::copy(next_rows, integers(routing.offsets));

  auto* row_weights = reinterpret_cast<float*>(addresses[routing.row_weights.address()]);
  const View& weights = routing.weights;
  for (int32_t slot = 0; slot < slots; ++slot) {
    const int32_t row = next_rows[bucket_of(slot)]++;
    integers(routing.slots)[row] = slot;
    integers(routing.tokens)[row] = static_cast<int32_t>(slot / routing.top);
    integers(routing.rows)[slot] = row;
    read_widened(weights.dtype, addresses[weights.address()], slot * weights.strides[0], 1, 1, &row_weights[row]);
  }
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* routing = step.anchor<Routing>();
  if (routing == nullptr) return {};
  return {{{.name = "counting_sort", .emit = [routing] {
              return std::vector<Action>{HostCall([routing](const Addresses& addresses) { run(*routing, addresses); })};
            }}}};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuRouting{"cpu_routing", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
