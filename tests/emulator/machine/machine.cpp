#include "machine/machine.h"

#include <algorithm>

namespace treadle::emulator {
namespace {

// What ptxas gives a kernel that uses setmaxnreg: all that its launch bounds allow.
int entry_registers(const model::Entry& entry) {
  return std::min(65536 / (entry.threads * std::max(entry.blocks_per_sm, 1)) / 8 * 8, 248);
}

}  // namespace

std::string Thread::name() const { return concat("thread ", index, " of block ", block->index); }

Block::Block(Cluster& cluster, int index)
    : cluster(cluster),
      index(index),
      rank(index % launch->cluster_size),
      live_threads(launch->threads),
      live_warps(kernels::ceil_div(launch->threads, kLanes)),
      awaited_prior_grid(!launch->overlaps_prior_grid),
      shared(launch->shared_bytes) {
  threads.reserve(live_threads);
  warps.reserve(live_warps);
  for (int thread = 0; thread < live_threads; ++thread) {
    if (thread % kLanes == 0) warps.push_back({threads.data() + thread, 0, entry_registers(launch->kernel.entry)});
    warps.back().live |= 1u << thread % kLanes;
    threads.push_back({this, &warps.back(), thread});
  }
}

Cluster::Cluster(int first_block) : live_threads(launch->cluster_size * launch->threads) {
  for (int rank = 0; rank < launch->cluster_size; ++rank) blocks.emplace_back(*this, first_block + rank);
}

Block& own_block(uint32_t address) {
  Block& block = *current->block;
  if (int(address >> kRankShift) != block.rank)
    fault("address ", Hex{address}, " is outside this block's shared memory");
  return block;
}

Block& cluster_block(uint32_t cluster_address) {
  std::deque<Block>& blocks = current->block->cluster.blocks;
  const uint32_t rank = cluster_address >> kRankShift;
  if (rank >= blocks.size())
    fault("address ", Hex{cluster_address}, " is outside the shared memory of a cluster of ", blocks.size());
  if (blocks[rank].live_threads == 0)
    fault("an access to the shared memory of block ", blocks[rank].index, ", which has exited");
  return blocks[rank];
}

void check_global(const void* pointer, size_t bytes, size_t alignment, Access access) {
  const char* action = access == Access::kWrite ? "a write" : "a read";
  GlobalMemory::Allocation& allocation = global_memory.find(pointer, bytes, action);
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address & (alignment - 1))
    fault(action, " at offset ", address - allocation.begin, " of an allocation is not aligned to ", alignment,
          " bytes");
  if (!current->block->awaited_prior_grid && (access == Access::kWrite || allocation.last_writer + 1 == launch->number))
    fault(action, " of global memory races with the previous kernel: call wait_for_prior_grid first");
  if (access == Access::kWrite) {
    allocation.last_writer = launch->number;
    ++launch->progress;
  }
}

AsyncReader issue_async_read(const char* name) {
  return {name, tick(), current->proxy_fences.empty() ? 0 : current->proxy_fences.back()};
}

}  // namespace treadle::emulator
