// What the instruction models offer one another and the scheduler.
#pragma once

#include <bit>

#include "machine/machine.h"
#include "machine/scheduler.h"

namespace treadle::emulator {

// Waits until every live lane of the warp has reached `instruction`. One of them then calls `complete`, which finds
// each lane's `arguments` in the warp, and may itself wait.
void converge(const char* instruction, void* arguments, void (*complete)(Warp&));

template <class Arguments>
Arguments& arguments_of(const Warp& warp, int lane) {
  return *static_cast<Arguments*>(warp.arguments[lane]);
}

template <class Arguments>
Arguments& first_arguments(const Warp& warp) {
  return arguments_of<Arguments>(warp, std::countr_zero(warp.live));
}

template <class Visit>
void for_each_lane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

void require_whole_warp(const Warp& warp, const char* instruction);

Mbarrier& find_mbarrier(Block& block, uint32_t address);
void arrive(Mbarrier& barrier);
void count_bytes(Mbarrier& barrier, uint32_t bytes);

// Lands one copy that a thread of the block waits for, if there is any.
bool land_awaited_copy(Block& block);

// When a thread exits, those that waited for it go on.
void leave_warp(Thread& thread);
void leave_barriers(Thread& thread);

// When a block exits.
void require_products_done(const Block& block);
void require_loads_done(const Block& block);
void retire_stores(Block& block);

}  // namespace treadle::emulator
