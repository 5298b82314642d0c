// A thread's place in its warp, warpgroup and cluster, and what those do together.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/kernel.cuh"
#include "ptx/warp.cuh"

namespace treadle::kernels {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

// The shuffle tells the compiler that the value is the same in all lanes, so that what follows from it, descriptors
// above all, lives in uniform registers. The whole warp must call these three.
template <class T>
TREADLE_DEVICE T uniform(T value) {
  return ptx::shuffle(value, 0);
}
TREADLE_DEVICE int warp_index() { return uniform(ptx::thread_index() / kWarpThreads); }
TREADLE_DEVICE int warpgroup_index() { return uniform(ptx::thread_index() / kWarpgroupThreads); }

TREADLE_DEVICE int thread_in_warpgroup() { return ptx::thread_index() % kWarpgroupThreads; }
TREADLE_DEVICE int warp_in_warpgroup() { return thread_in_warpgroup() / kWarpThreads; }

// True in one thread of the warpgroup, the same each time. Whole warps must call it.
TREADLE_DEVICE bool is_warpgroup_leader() { return warp_index() % kWarpgroupWarps == 0 && ptx::elect_one(); }

TREADLE_DEVICE void sync_warpgroup(int barrier_id) { ptx::barrier_sync(barrier_id, kWarpgroupThreads); }

TREADLE_DEVICE void sync_cluster() {
  ptx::cluster_arrive();
  ptx::cluster_wait();
}

// All threads call this between the initialisation of mbarriers and their first use.
template <int kClusterSize = 1>
TREADLE_DEVICE void publish_barriers() {
  ptx::fence_mbarrier_init();
  if constexpr (kClusterSize == 1) {
    ptx::sync_block();
  } else {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
}

// Combines the values of each run of kLanes neighbouring lanes. All of them get the result.
template <int kLanes = kWarpThreads, class T, class Combine>
TREADLE_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value = combine(value, ptx::shuffle_xor(value, distance));
  return value;
}

// The sum of the values of this lane and the lanes before it.
template <class T>
TREADLE_DEVICE T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const T earlier = ptx::shuffle_up(value, distance);
    if (ptx::lane_index() >= distance) value += earlier;
  }
  return value;
}

}  // namespace treadle::kernels
