#include "ptx/math.cuh"
#include "test_kernel.cuh"

namespace treadle::kernels {

struct WarpExchanges : TestKernel<kWarpThreads> {
  struct Params {
    const int* values;
    int64_t* results;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const int lane = ptx::lane_index();
    const int x = ptx::load_global(p.values + lane);
    Rows<int64_t> rows(p.results, kWarpThreads);
    rows.append(ptx::shuffle(x, 5 * lane + 3));
    rows.append(ptx::shuffle_xor(x * (int64_t(1) << 33) + 1, 5));
    rows.append(ptx::shuffle_up(float(x), 3));
    rows.append(ptx::shuffle_down(x, 7));
    rows.append(ptx::ballot(x > 0));
    rows.append(2 * ptx::vote_any(lane == 9));
    rows.append(ptx::vote_all(lane != 9));
    rows.append(ptx::match_any(x));
    rows.append(ptx::redux_add(x));
    rows.append(ptx::redux_min(x));
    rows.append(ptx::redux_max(uint32_t(x)));
    rows.append(reduce_lanes<4>(x, [](int a, int b) { return a + b; }));
    rows.append(ptx::popc(ptx::ballot(ptx::elect_one())));
  }
};

// Two warps take turns to append their numbers to a decimal, while a third has exited.
struct NamedBarriers : TestKernel<3 * kWarpThreads> {
  struct Params {
    int* digits;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const auto digits = SharedAllocator().take<SharedArray<int, 1>>();
    const int warp = warp_index();
    if (warp == 0) return;
    if (warp == 2) {
      digits.store(0, 0);
      ptx::barrier_arrive(1, 64);
    }
    for (int turn = 0; turn < 3; ++turn) {
      ptx::barrier_sync(warp, 64);
      if (ptx::elect_one()) digits.store(0, 10 * digits.load(0) + warp);
      if (warp == 1 || turn < 2) ptx::barrier_arrive(3 - warp, 64);
    }
    ptx::sync_block();
    if (warp == 1) ptx::store_global(p.digits + ptx::block_index(), digits.load(0));
  }
};

// Each block of a cluster of four sends its index to all, once by st.async and once by a store and a remote arrival.
struct ClusterGather : TestKernel<kWarpThreads> {
  struct Params {
    uint32_t* gathered;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto slots = shared.take<SharedArray<int, 8>>();
    const uint32_t counted = make_barrier(shared), signalled = make_barrier<4>(shared, 4);
    const int peer = ptx::lane_index(), rank = ptx::cluster_rank();
    if (peer == 0) ptx::mbarrier_arrive_expect_bytes(counted, 16);
    if (peer < ptx::cluster_size()) {
      ptx::store_cluster_async(ptx::map_to_rank(slots.address_of(rank), peer), ptx::block_index(),
                               ptx::map_to_rank(counted, peer));
      ptx::store_cluster(ptx::map_to_rank(slots.address_of(4 + rank), peer), ptx::block_index());
      ptx::fence_cluster();
      ptx::mbarrier_arrive_cluster(ptx::map_to_rank(signalled, peer));
    }
    ptx::mbarrier_wait(counted, 0);
    ptx::mbarrier_wait_cluster(signalled, 0);
    dump_shared(p.gathered + 8 * ptx::block_index(), slots.address, slots.kBytes);
  }
};

// Blocks append their indices to a decimal, last block first, so all of them must be resident at once.
struct BlocksInReverse : TestKernel<kWarpThreads> {
  struct Params {
    int* turn_and_digits;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    if (!ptx::elect_one()) return;
    int *turn = p.turn_and_digits, *digits = turn + 1;
    while (ptx::load_acquire(turn) != ptx::block_count() - 1 - ptx::block_index()) ptx::nanosleep(20);
    ptx::store_global(digits, 10 * ptx::load_global(digits) + ptx::block_index());
    ptx::reduce_add_release(turn, 1);
  }
};

struct Atomics : TestKernel<kWarpThreads> {
  struct Params {
    const int* values;
    int* integers;
    float* floats;
    uint32_t* lock_and_count;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const int x = ptx::load_global(p.values + ptx::block_index() * kWarpThreads + ptx::lane_index());
    ptx::atomic_add(p.integers, x);
    ptx::atomic_max(p.integers + 1, x);
    ptx::atomic_min(p.integers + 2, x);
    ptx::atomic_or(p.integers + 3, x & 0x55);
    ptx::atomic_and(p.integers + 4, x | 0x55);
    ptx::reduce_add(p.floats, x, 2 * x, 3 * x, 4 * x);
    ptx::reduce_add(p.floats + 4, 5 * x, 6 * x);
    ptx::atomic_add(p.floats + 6, float(7 * x));
    ptx::atomic_max(p.floats + 7, float(x));
    ptx::atomic_max(p.floats + 8, float(x - 1000));

    ptx::store_shared(ptx::shared_base(), 0u);
    ptx::sync_warp();
    if (ptx::atomic_add_shared(ptx::shared_base(), 1) != 7) return;
    uint32_t *lock = p.lock_and_count, *count = lock + 1;
    while (ptx::atomic_compare_exchange(lock, 0, 1) != 0) {
    }
    ptx::fence_device();
    ptx::store_global(count, ptx::load_relaxed(count) + 1);
    ptx::store_release(lock, 0u);
  }
};

}  // namespace treadle::kernels
