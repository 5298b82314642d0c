// Barriers of a block and of a cluster, mbarriers, and fences between proxies.
#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

TREADLE_DEVICE void sync_block() { __syncthreads(); }

// Named barriers 1 to 15 (sync_block uses 0). Whole warps take part; `threads` counts both arrivers and waiters.
TREADLE_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// For warps that wait at different places in the code.
TREADLE_DEVICE void barrier_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

TREADLE_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Every thread of the cluster that has not exited arrives, and later waits. The relaxed form publishes no writes and is
// much cheaper.
TREADLE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
TREADLE_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
TREADLE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Makes the next relaxed arrival publish this thread's writes to its own block's shared memory, and no others.
TREADLE_DEVICE void fence_release_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// An mbarrier is 8 bytes of shared memory. A phase ends when all its arrivals and all expected bytes have come.
TREADLE_DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TREADLE_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

TREADLE_DEVICE void mbarrier_expect_bytes(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

TREADLE_DEVICE void mbarrier_arrive_expect_bytes(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Takes an address from map_to_rank. To publish writes to the other block as well, fence_cluster() first.
TREADLE_DEVICE void mbarrier_arrive_cluster(uint32_t cluster_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_barrier) : "memory");
}

TREADLE_DEVICE void mbarrier_arrive_expect_bytes_cluster(uint32_t cluster_barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(cluster_barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
TREADLE_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra RETRY; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Also acquires what other blocks of the cluster wrote with ordinary stores.
TREADLE_DEVICE void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra RETRY; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

// Whether mbarrier_wait would return at once.
TREADLE_DEVICE bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t ended;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(ended)
               : "r"(barrier), "r"(parity)
               : "memory");
  return ended;
}

// Between mbarrier_init and the block or cluster barrier that precedes the first use.
TREADLE_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Between ordinary writes to shared memory (stmatrix and cp.async too) and a wgmma or TMA store that reads them: each
// writer fences, then all meet at a barrier.
TREADLE_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same between ordinary and TMA accesses to global memory.
TREADLE_DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace treadle::kernels::ptx
