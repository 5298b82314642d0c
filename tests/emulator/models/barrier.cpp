// Named barriers and the cluster barrier.
#include "ptx/barrier.cuh"

#include "models/models.h"

namespace treadle::emulator {
namespace {

struct Arrival {
  int id;
  int threads;  // Zero for all that have not exited.
  bool waits;

  bool operator==(const Arrival&) const = default;
};

int arrived_threads(const NamedBarrier& barrier) { return kLanes * std::popcount(barrier.arrived); }

int expected_threads(const Block& block, int threads) { return threads ? threads : kLanes * block.live_warps; }

bool release_if_complete(const Block& block, NamedBarrier& barrier) {
  if (arrived_threads(barrier) < expected_threads(block, barrier.threads)) return false;
  barrier.arrived = 0;
  wake_all(barrier.waiters);
  return true;
}

// Hardware counts warps, however few of their lanes are live.
void arrive_as_warp(Warp& warp) {
  const Arrival arrival = first_arguments<Arrival>(warp);
  for_each_lane(warp.live, [&](int lane) {
    if (arguments_of<Arrival>(warp, lane) != arrival) fault("the lanes of a warp disagree about barrier ", arrival.id);
  });
  Block& block = *current->block;
  NamedBarrier& barrier = block.named_barriers[arrival.id];
  const uint32_t warp_bit = 1u << current->index / kLanes;
  if (barrier.arrived & warp_bit) fault("a warp arrives twice in one phase of barrier ", arrival.id);
  if (barrier.arrived && expected_threads(block, barrier.threads) != expected_threads(block, arrival.threads))
    fault("barrier ", arrival.id, " is given a count of ", expected_threads(block, arrival.threads),
          " threads, but earlier arrivals gave ", expected_threads(block, barrier.threads));
  barrier.threads = arrival.threads;
  barrier.arrived |= warp_bit;
  if (release_if_complete(block, barrier) || !arrival.waits) return;
  suspend_among(barrier.waiters, [&] {
    return concat("barrier ", arrival.id, ", where ", arrived_threads(barrier), " of ",
                  expected_threads(block, barrier.threads), " threads have arrived");
  });
}

void arrive_at_barrier(Arrival arrival) { converge("a block barrier", &arrival, arrive_as_warp); }

Arrival checked(Arrival arrival) {
  if (arrival.id < 0 || arrival.id >= 16) fault("there is no barrier ", arrival.id, "; a block has 0 to 15");
  if (arrival.threads <= 0 || arrival.threads % kLanes != 0)
    fault("a barrier counts whole warps, not ", arrival.threads, " threads");
  return arrival;
}

void release_if_complete(Cluster& cluster) {
  if (cluster.barrier_arrivals < cluster.live_threads) return;
  cluster.barrier_arrivals = 0;
  ++cluster.barrier_phase;
  wake_all(cluster.barrier_waiters);
}

}  // namespace

void leave_barriers(Thread& thread) {
  if (thread.warp->live == 0) release_if_complete(*thread.block, thread.block->named_barriers[0]);
  Cluster& cluster = thread.block->cluster;
  --cluster.live_threads;
  if (thread.cluster_arrivals > cluster.barrier_phase) --cluster.barrier_arrivals;
  release_if_complete(cluster);
}

}  // namespace treadle::emulator

namespace treadle::kernels::ptx {

using namespace emulator;

void sync_block() { arrive_at_barrier({0, 0, true}); }
void barrier_sync(int id, int threads) { arrive_at_barrier(checked({id, threads, true})); }
void barrier_arrive(int id, int threads) { arrive_at_barrier(checked({id, threads, false})); }

void cluster_arrive() {
  if (current->cluster_arrivals++ != current->cluster_waits) fault("a second cluster_arrive without a cluster_wait");
  Cluster& cluster = current->block->cluster;
  ++cluster.barrier_arrivals;
  release_if_complete(cluster);
}

void cluster_wait() {
  if (++current->cluster_waits != current->cluster_arrivals) fault("a cluster_wait without a cluster_arrive");
  Cluster& cluster = current->block->cluster;
  if (cluster.barrier_phase >= current->cluster_waits) return;
  suspend_among(cluster.barrier_waiters, [&] {
    return concat("the cluster barrier, where ", cluster.barrier_arrivals, " of ", cluster.live_threads,
                  " threads have arrived");
  });
}

void fence_proxy_async() { current->proxy_fences.push_back(tick()); }

}  // namespace treadle::kernels::ptx
