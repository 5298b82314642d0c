#pragma once

#include "types.h"

namespace treadle::kernels::ptx {

void sync_block();
void barrier_sync(int id, int threads);
inline void barrier_sync_unaligned(int id, int threads) { barrier_sync(id, threads); }
void barrier_arrive(int id, int threads);

void cluster_arrive();
inline void cluster_arrive_relaxed() { cluster_arrive(); }
void cluster_wait();

void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier);
void mbarrier_expect_bytes(uint32_t barrier, uint32_t bytes);
void mbarrier_arrive_expect_bytes(uint32_t barrier, uint32_t bytes);
void mbarrier_arrive_expect_bytes_cluster(uint32_t cluster_barrier, uint32_t bytes);
inline void mbarrier_arrive_cluster(uint32_t cluster_barrier) {
  mbarrier_arrive_expect_bytes_cluster(cluster_barrier, 0);
}
void mbarrier_wait(uint32_t barrier, uint32_t parity);
inline void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) { mbarrier_wait(barrier, parity); }
bool mbarrier_test(uint32_t barrier, uint32_t parity);

inline void fence_mbarrier_init() {}
inline void fence_release_shared() {}
void fence_proxy_async();
inline void fence_proxy_async_global() {}

}  // namespace treadle::kernels::ptx
