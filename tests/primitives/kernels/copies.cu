#include "test_kernel.cuh"

namespace treadle::kernels {

// Moves one box between a tensor and shared memory at `offset`, whose raw contents are in `image`.
template <int kRank>
struct TmaBox : TestKernel<kWarpThreads> {
  enum Direction { kLoad, kStore, kAdd };

  struct Params {
    TensorMap map;
    uint32_t* image;
    int bytes, offset;
    Direction direction;
    int at[kRank];
  };

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const uint32_t full = make_barrier(shared);
    const uint32_t box = ptx::shared_base() + 1024 + p.offset;
    ptx::prefetch_tensor_map(p.map);
    if (p.direction == kLoad) {
      if (ptx::elect_one()) {
        ptx::tma_prefetch_l2(p.map, p.at);
        ptx::tma_load(box, p.map, p.at, full, ptx::CacheHint::kEvictFirst);
        ptx::mbarrier_arrive_expect_bytes(full, p.bytes);
      }
      ptx::mbarrier_wait(full, 0);
      dump_shared(p.image, box, p.bytes);
    } else {
      fill_shared(box, p.image, p.bytes);
      ptx::fence_proxy_async();
      ptx::sync_warp();
      if (!ptx::elect_one()) return;
      if (p.direction == kStore)
        ptx::tma_store(p.map, p.at, box);
      else
        ptx::tma_reduce_add(p.map, p.at, box);
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
  }
};

// Each block of a pair loads a row and sends it to the other, which stores it and adds it to `sum`.
struct BulkCopies : TestKernel<kWarpThreads> {
  struct Params {
    const float* rows;
    float *swapped, *sum;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    using Row = SharedArray<float, 100>;
    SharedAllocator shared;
    const Row own = shared.take<Row>(), received = shared.take<Row>();
    const uint32_t loaded = make_barrier(shared), arrived = make_barrier<2>(shared);
    const int rank = ptx::cluster_rank();
    if (ptx::elect_one()) {
      ptx::bulk_prefetch_l2(p.rows, Row::kBytes);
      ptx::mbarrier_expect_bytes(loaded, Row::kBytes);
      ptx::bulk_load(own.address, p.rows + 100 * rank, Row::kBytes, loaded);
      ptx::mbarrier_arrive(loaded);
      while (!ptx::mbarrier_test(loaded, 0)) {
      }
      ptx::mbarrier_arrive_expect_bytes_cluster(ptx::map_to_rank(arrived, rank ^ 1), Row::kBytes);
      ptx::bulk_copy_to_cluster(ptx::map_to_rank(received.address, rank ^ 1), own.address, Row::kBytes,
                                ptx::map_to_rank(arrived, rank ^ 1));
      ptx::mbarrier_wait(arrived, 0);
      ptx::bulk_store(p.swapped + 100 * rank, received.address, Row::kBytes);
      ptx::bulk_reduce_add(p.sum, received.address, Row::kBytes);
      ptx::bulk_commit();
      ptx::bulk_wait<0>();
    }
    sync_cluster();
  }
};

// Lane i copies the first i % (kBytes + 1) bytes of its piece.
template <int kBytes, bool kThroughMbarrier>
struct CopyAsync : TestKernel<kWarpThreads> {
  struct Params {
    const uint8_t* from;
    uint32_t* to;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto pieces = shared.take<SharedArray<uint8_t, kWarpThreads * kBytes>>();
    const uint32_t full = make_barrier(shared, kWarpThreads);
    const int lane = ptx::lane_index();
    const uint32_t piece = pieces.address_of(lane * kBytes);
    if (kBytes == 16 && lane % 2 == 1)
      ptx::copy_async_cached(piece, p.from + lane * kBytes, lane % (kBytes + 1));
    else if constexpr (kBytes == 16 && kThroughMbarrier)
      ptx::copy_async<kBytes>(piece, p.from + lane * kBytes, lane % (kBytes + 1), ptx::CacheHint::kEvictFirst);
    else
      ptx::copy_async<kBytes>(piece, p.from + lane * kBytes, lane % (kBytes + 1));
    if constexpr (kThroughMbarrier) {
      ptx::copy_async_arrive(full);
      ptx::mbarrier_wait(full, 0);
    } else {
      ptx::copy_async_commit();
      ptx::copy_async_commit();
      ptx::copy_async_wait<1>();
      ptx::sync_warp();
    }
    dump_shared(p.to, pieces.address, pieces.kBytes);
  }
};

// Every third lane is given an address in no allocation.
struct CopyOrZeros : TestKernel<kWarpThreads> {
  using Params = CopyAsync<16, false>::Params;

  static TREADLE_DEVICE void run(const Params& p) {
    const auto pieces = SharedAllocator().take<SharedArray<uint8_t, kWarpThreads * 16>>();
    const int lane = ptx::lane_index();
    const bool reads = lane % 3 != 0;
    ptx::copy_async_or_zeros(pieces.address_of(lane * 16), p.from + (reads ? lane * 16 : int64_t{1} << 62), reads);
    ptx::copy_async_commit();
    ptx::copy_async_wait<0>();
    ptx::sync_warp();
    dump_shared(p.to, pieces.address, pieces.kBytes);
  }
};

// Loads matrices, reports the registers, and stores them transposed the other way.
template <int kCount, bool kLoadsTransposed>
struct Matrices : TestKernel<kWarpThreads> {
  struct Params {
    const uint32_t* from;
    uint32_t *registers, *to;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const uint32_t matrices = ptx::shared_base();
    const uint32_t row = matrices + ptx::lane_index() % (8 * kCount) * 16;
    fill_shared(matrices, p.from, 128 * kCount);
    ptx::sync_warp();
    uint32_t registers[kCount];
    if constexpr (kLoadsTransposed)
      ptx::load_matrices_transposed(registers, row);
    else
      ptx::load_matrices(registers, row);
    Rows<uint32_t> rows(p.registers, kWarpThreads);
    for (int i = 0; i < kCount; ++i) rows.append(registers[i]);
    if constexpr (kLoadsTransposed)
      ptx::store_matrices(row, registers);
    else
      ptx::store_matrices_transposed(row, registers);
    ptx::sync_warp();
    dump_shared(p.to, matrices, 128 * kCount);
  }
};

// Copies six rows, each with another kind of load and store. The last goes through the other block of a pair.
template <int kBytes>
struct PlainCopies : TestKernel<kWarpThreads> {
  struct alignas(kBytes) Value {
    uint8_t bytes[kBytes];
  };

  struct Params {
    const Value* from;
    Value* to;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const int lane = ptx::lane_index(), rank = ptx::cluster_rank();
    const Value* from = p.from + rank * kWarpThreads + lane;
    Value* to = p.to + rank * kWarpThreads + lane;
    const auto slots = SharedAllocator().take<SharedArray<Value, 2 * kWarpThreads>>();
    ptx::prefetch_l2(from);
    ptx::store_global(to, ptx::load_global(from));
    if (kBytes >= 4 && lane == 0) ptx::discard_line(to + 64);  // The lines before it stay, and it can be written again.
    ptx::sync_warp();
    ptx::store_global(to + 64, ptx::load_global(from + 64, ptx::CacheHint::kEvictLast), ptx::CacheHint::kEvictFirst);
    ptx::store_global_streaming(to + 128, ptx::load_global_streaming(from + 128));
    ptx::store_global(to + 192, ptx::load_global(from + 192));
    slots.store(lane, ptx::load_global_coherent(from + 256));
    ptx::fence_release_shared();
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
    ptx::store_global(p.to + 256 + (rank ^ 1) * kWarpThreads + lane,
                      ptx::load_cluster<Value>(ptx::map_to_rank(slots.address_of(lane), rank ^ 1)));

    const uint32_t remote = ptx::map_to_rank(slots.address_of(kWarpThreads + lane), rank ^ 1);
    ptx::store_cluster(remote, ptx::load_global(from + 320));
    ptx::store_global(to + 320, ptx::load_cluster<Value>(remote));
    sync_cluster();
  }
};

}  // namespace treadle::kernels
