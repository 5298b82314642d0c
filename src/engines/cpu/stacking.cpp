// Stacking on the CPU.
#include "graph/anchors/stacking.h"

#include <algorithm>
#include <bit>

#include "engines/cpu/indices.h"
#include "engines/engine.h"

namespace treadle::cpu {
namespace {

void run(const Stacking& stacking, const Addresses& addresses) {
  const View& pieces = stacking.pieces;
  for (int64_t piece = 0; piece < pieces.dims[0]; ++piece) {
    auto* apart = std::bit_cast<std::byte*>(integer_at(stacking.pointers, addresses, piece));
    std::byte* stacked = addresses[pieces.address()] + piece * pieces.strides[0];
    const auto [from, to] = stacking.is_outward ? std::pair{stacked, apart} : std::pair{apart, stacked};
    if (to == nullptr) continue;
    from != nullptr ? std::copy_n(from, pieces.dims[1], to) : std::fill_n(to, pieces.dims[1], std::byte{});
  }
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* stacking = step.anchor<Stacking>();
  if (stacking == nullptr) return {};
  const HostCall call = [stacking](const Addresses& addresses) { run(*stacking, addresses); };
  return {{{.emit = [call] { return std::vector<Action>{call}; }}}};
}

}  // namespace
}  // namespace treadle::cpu

namespace treadle {

extern const Engine kCpuStacking{"cpu_stacking", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
