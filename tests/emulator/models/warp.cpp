#include "ptx/warp.cuh"

#include <algorithm>

#include "models/models.h"

namespace treadle::emulator {
namespace {

void complete_collective(Warp& warp) {
  warp.complete(warp);
  const uint32_t others = warp.arrived & ~(1u << current->lane());
  warp.arrived = 0;
  for_each_lane(others, [&](int lane) { wake_first(warp.lanes[lane]); });
}

}  // namespace

void converge(const char* instruction, void* arguments, void (*complete)(Warp&)) {
  Warp& warp = *current->warp;
  if (warp.arrived == 0) {
    warp.instruction = instruction;
    warp.complete = complete;
  } else if (warp.complete != complete) {
    fault("the warp has diverged: this lane is at ", instruction, " while lanes ", Hex{warp.arrived}, " are at ",
          warp.instruction);
  }
  warp.arguments[current->lane()] = arguments;
  warp.arrived |= 1u << current->lane();
  if (warp.arrived == warp.live) return complete_collective(warp);
  suspend([&] {
    const uint32_t missing = warp.live & ~warp.arrived;
    return missing ? concat("lanes ", Hex{missing}, " of the warp to reach ", instruction) : "";
  });
}

void require_whole_warp(const Warp& warp, const char* instruction) {
  if (warp.live != kAllLanes) fault(instruction, " needs all 32 lanes, but the warp has only ", Hex{warp.live});
}

void leave_warp(Thread& thread) {
  Warp& warp = *thread.warp;
  warp.live &= ~(1u << thread.lane());
  if (warp.live == 0)
    --thread.block->live_warps;
  else if (warp.arrived == warp.live)
    complete_collective(warp);
}

}  // namespace treadle::emulator

namespace treadle::kernels::ptx {

using namespace emulator;

namespace {

int source_lane(model::Shuffle mode, int own, int operand) {
  switch (mode) {
    case model::Shuffle::kIndex: return operand;
    case model::Shuffle::kXor: return own ^ operand;
    case model::Shuffle::kUp: return own - operand < 0 ? own : own - operand;
    case model::Shuffle::kDown: return own + operand >= kLanes ? own : own + operand;
  }
  __builtin_unreachable();
}

}  // namespace

void sync_warp() {
  converge("sync_warp", nullptr, [](Warp&) {});
}

uint64_t model::shuffle(Shuffle mode, uint64_t bits, int lane) {
  struct Exchange {
    uint64_t given;
    int source;
    uint64_t taken = ~uint64_t(0);  // Poison, if the source has exited.
  } own{bits, source_lane(mode, current->lane(), lane & (kLanes - 1))};
  converge("a shuffle", &own, [](Warp& warp) {
    for_each_lane(warp.live, [&](int lane) {
      Exchange& exchange = arguments_of<Exchange>(warp, lane);
      if (warp.live >> exchange.source & 1) exchange.taken = arguments_of<Exchange>(warp, exchange.source).given;
    });
  });
  return own.taken;
}

uint32_t ballot(bool predicate) {
  uint32_t votes = predicate;
  converge("a vote", &votes, [](Warp& warp) {
    uint32_t all = 0;
    for_each_lane(warp.live, [&](int lane) { all |= arguments_of<uint32_t>(warp, lane) << lane; });
    for_each_lane(warp.live, [&](int lane) { arguments_of<uint32_t>(warp, lane) = all; });
  });
  return votes;
}

uint32_t match_any(uint32_t value) {
  struct Match {
    uint32_t value;
    uint32_t lanes = 0;
  } own{value};
  converge("match_any", &own, [](Warp& warp) {
    for_each_lane(warp.live, [&](int lane) {
      Match& match = arguments_of<Match>(warp, lane);
      for_each_lane(warp.live, [&](int other) {
        match.lanes |= uint32_t(arguments_of<Match>(warp, other).value == match.value) << other;
      });
    });
  });
  return own.lanes;
}

int64_t model::redux(Reduction reduction, int64_t value) {
  struct Term {
    Reduction reduction;
    int64_t value;
  } own{reduction, value};
  converge("redux", &own, [](Warp& warp) {
    Term total = first_arguments<Term>(warp);
    for_each_lane(warp.live & (warp.live - 1), [&](int lane) {
      const int64_t term = arguments_of<Term>(warp, lane).value;
      if (total.reduction == Reduction::kAdd)
        total.value += term;
      else
        total.value = total.reduction == Reduction::kMin ? std::min(total.value, term) : std::max(total.value, term);
    });
    for_each_lane(warp.live, [&](int lane) { arguments_of<Term>(warp, lane) = total; });
  });
  return own.value;
}

bool elect_one() {
  bool elected = false;
  converge("elect_one", &elected, [](Warp& warp) { first_arguments<bool>(warp) = true; });
  return elected;
}

}  // namespace treadle::kernels::ptx
