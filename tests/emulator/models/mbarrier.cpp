#include <cstring>

#include "models/models.h"
#include "ptx/barrier.cuh"

namespace treadle::emulator {
namespace {

constexpr int kCountLimit = 1 << 20;

// The eight bytes in shared memory only point at the state, so that overwriting them is noticed.
struct Handle {
  static constexpr uint32_t kMagic = 0x7261626D;
  uint32_t magic;
  uint32_t index;
};

uint8_t* locate_handle(Block& block, uint32_t address) {
  return block.shared.locate(address, sizeof(Handle), sizeof(Handle), "an mbarrier");
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
  ++launch->progress;
  wake_all(barrier.waiters);
}

void expect_bytes(Mbarrier& barrier, uint32_t bytes) {
  barrier.missing_bytes += bytes;
  if (barrier.missing_bytes >= kCountLimit)
    fault("an mbarrier expects ", barrier.missing_bytes, " bytes; the limit is ", kCountLimit - 1);
}

void arrive_expecting(Mbarrier& barrier, uint32_t bytes) {
  expect_bytes(barrier, bytes);
  arrive(barrier);
}

bool has_ended(const Mbarrier& barrier, uint32_t parity) {
  if (parity > 1) fault("a parity is 0 or 1, not ", parity);
  return barrier.phase % 2 != parity;
}

std::string describe(const Mbarrier& barrier, uint32_t address) {
  return concat("phase ", barrier.phase, " of the mbarrier at shared offset ", SharedMemory::offset_of(address),
                ", which lacks ", barrier.missing_arrivals, " of ", barrier.arrivals, " arrivals and ",
                barrier.missing_bytes, " bytes");
}

void land_oldest_copy(Mbarrier& barrier) {
  barrier.copies.front()();
  barrier.copies.pop_front();
}

}  // namespace

Mbarrier& find_mbarrier(Block& block, uint32_t address) {
  Handle handle;
  std::memcpy(&handle, locate_handle(block, address), sizeof handle);
  if (handle.magic != Handle::kMagic || handle.index >= block.mbarriers.size())
    fault("the mbarrier at shared offset ", SharedMemory::offset_of(address), " of block ", block.index,
          " is not initialised, or was overwritten");
  return block.mbarriers[handle.index];
}

void arrive(Mbarrier& barrier) {
  if (barrier.missing_arrivals == 0)
    fault("an mbarrier gets more than its ", barrier.arrivals, " arrivals in phase ", barrier.phase,
          ", which still lacks ", barrier.missing_bytes, " bytes");
  --barrier.missing_arrivals;
  end_phase_if_complete(barrier);
}

void count_bytes(Mbarrier& barrier, uint32_t bytes) {
  barrier.missing_bytes -= bytes;
  end_phase_if_complete(barrier);
}

bool land_awaited_copy(Block& block) {
  for (Mbarrier& barrier : block.mbarriers) {
    if (barrier.waiters.empty() || barrier.copies.empty()) continue;
    while (!barrier.waiters.empty() && !barrier.copies.empty()) land_oldest_copy(barrier);
    return true;
  }
  return false;
}

void require_loads_done(const Block& block) {
  for (const Mbarrier& barrier : block.mbarriers)
    if (!barrier.copies.empty()) fault("the block exits while a copy to its shared memory is in flight");
}

}  // namespace treadle::emulator

namespace treadle::kernels::ptx {

using namespace emulator;

namespace {
Mbarrier& own_mbarrier(uint32_t address) { return find_mbarrier(own_block(address), address); }
}  // namespace

void mbarrier_init(uint32_t barrier, int arrivals) {
  if (arrivals < 1 || arrivals >= kCountLimit)
    fault("an mbarrier counts 1 to ", kCountLimit - 1, " arrivals, not ", arrivals);
  Block& block = own_block(barrier);
  const Handle handle{Handle::kMagic, uint32_t(block.mbarriers.size())};
  std::memcpy(locate_handle(block, barrier), &handle, sizeof handle);
  block.mbarriers.push_back({arrivals, arrivals});
}

void mbarrier_arrive(uint32_t barrier) { arrive(own_mbarrier(barrier)); }
void mbarrier_expect_bytes(uint32_t barrier, uint32_t bytes) { expect_bytes(own_mbarrier(barrier), bytes); }
void mbarrier_arrive_expect_bytes(uint32_t barrier, uint32_t bytes) { arrive_expecting(own_mbarrier(barrier), bytes); }

void mbarrier_arrive_expect_bytes_cluster(uint32_t cluster_barrier, uint32_t bytes) {
  arrive_expecting(find_mbarrier(cluster_block(cluster_barrier), cluster_barrier), bytes);
}

// The loop matters: a thread that is woken, but runs only after the next phase has ended too, hangs as it would on a
// GPU.
void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  Mbarrier& state = own_mbarrier(barrier);
  while (!has_ended(state, parity)) suspend_among(state.waiters, [&] { return describe(state, barrier); });
}

bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  Mbarrier& state = own_mbarrier(barrier);
  if (has_ended(state, parity)) return true;
  emulator::poll([&] { return describe(state, barrier); });
  if (!has_ended(state, parity) && !state.copies.empty()) land_oldest_copy(state);
  return false;
}

}  // namespace treadle::kernels::ptx
