#include "ptx/mma.cuh"
#include "test_kernel.cuh"

namespace treadle::kernels {

enum Source { kShared, kSharedTransposed, kRegisters, kRegistersTransposed };

// d[64 x N] = a * b^T. A transposed operand lies in memory with K as its rows.
template <class A, class B, class Sum, int N, int K, int kSwizzle, Source kSourceA, Source kSourceB>
struct Wgmma : TestKernel<kWarpgroupThreads> {
  template <class T, int kExtent, Source kSource>
  using Tile = SharedTile<T, kSource % 2 ? K : kExtent, kSource % 2 ? kExtent : K, kSwizzle>;

  struct Params {
    TensorMap a, b;
    Sum* d;
  };

  template <Source kSource, class Tile>
  static TREADLE_DEVICE auto operand(Tile tile) {
    if constexpr (kSource == kShared)
      return tile;
    else if constexpr (kSource == kSharedTransposed)
      return wgmma::transposed(tile);
    else if constexpr (kSource == kRegisters)
      return load_operand(tile);
    else
      return load_operand_transposed(tile);
  }

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto a = shared.take<Tile<A, 64, kSourceA>>();
    const auto b = shared.take<Tile<B, N, kSourceB>>();
    const uint32_t full = make_barrier(shared);
    if (is_warpgroup_leader()) {
      ptx::mbarrier_arrive_expect_bytes(full, a.kBytes + b.kBytes);
      tma::load(a, p.a, {0, 0}, full);
      tma::load(b, p.b, {0, 0}, full);
    }
    ptx::mbarrier_wait(full, 0);

    Accumulator<N, Sum> sums;
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] = 1000;  // The product must replace this.
    wgmma::multiply(sums, operand<kSourceA>(a), operand<kSourceB>(b));
    wgmma::wait<0>(sums);
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) ptx::store_global(p.d + sums.row(i) * N + sums.column(i), sums[i]);
  }
};

// The two products of attention, (q * k^T) * v, with the first's result going through registers or shared memory.
template <bool kThroughShared>
struct ChainedWgmma : TestKernel<kWarpgroupThreads> {
  struct Params {
    TensorMap q, k, v, o;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto q = shared.take<SharedTile<Float16, 64, 64>>();
    const auto k = shared.take<SharedTile<Float16, 80, 64>>();
    const auto v = shared.take<SharedTile<Float16, 80, 128>>();
    const auto s = shared.take<SharedTile<Float16, 64, 80>>();
    const auto o = shared.take<SharedTile<float, 64, 128>>();
    const uint32_t full = make_barrier(shared);
    const bool is_leader = is_warpgroup_leader();
    if (is_leader) {
      ptx::mbarrier_arrive_expect_bytes(full, q.kBytes + k.kBytes + v.kBytes);
      tma::load(q, p.q, {0, 0}, full);
      tma::load(k, p.k, {0, 0}, full);
      tma::load(v, p.v, {0, 0}, full);
    }
    ptx::mbarrier_wait(full, 0);

    Accumulator<80> scores;
    Accumulator<128> output;
    wgmma::multiply(scores, q, k);
    wgmma::wait<0>(scores);
    if constexpr (kThroughShared) {
      store_fragment(s, scores);
      ptx::fence_proxy_async();
      sync_warpgroup(1);
      wgmma::multiply(output, s, wgmma::transposed(v));
    } else {
      wgmma::multiply(output, to_operand<Float16>(scores), wgmma::transposed(v));
    }
    wgmma::wait<0>(output);

    store_fragment(o, output);
    ptx::fence_proxy_async();
    sync_warpgroup(1);
    if (is_leader) {
      tma::store(o, p.o, {0, 0});
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
  }
};

// Stores the last kColumns of a 64 x 128 accumulator, rounded to T, through a shared tile.
template <class T, int kColumns, bool kTransposed>
struct StoreFragment : TestKernel<kWarpgroupThreads> {
  struct Params {
    TensorMap to;
    const float* from;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    Accumulator<128> values;
#pragma unroll
    for (int i = 0; i < values.kRegisters; ++i)
      values[i] = ptx::load_global(p.from + values.row(i) * 128 + values.column(i));
    const auto tile = SharedAllocator().take<SharedTile<T, kTransposed ? kColumns : 64, kTransposed ? 64 : kColumns>>();
    if constexpr (kTransposed)
      store_fragment_transposed(tile, to_operand<T>(values), 128 - kColumns);
    else
      store_fragment(tile, values, 128 - kColumns);
    ptx::fence_proxy_async();
    ptx::sync_block();
    if (is_warpgroup_leader()) {
      tma::store(tile, p.to, {0, 0});
      ptx::bulk_commit();
      ptx::bulk_wait<0>();
    }
  }
};

// d[16 x 8] += a * b^T, where rows of a and b have 32 bytes.
template <class T, class Sum>
struct Mma : TestKernel<kWarpThreads> {
  struct Params {
    const uint32_t *a, *b;
    Sum* d;
  };

  static TREADLE_DEVICE void run(const Params& p) {
    const int g = ptx::lane_index() / 4, t = ptx::lane_index() % 4;
    const auto sum = [&](int i) { return p.d + (g + 8 * (i / 2)) * 8 + 2 * t + i % 2; };
    uint32_t a[4], b[2];
    Sum d[4];
    for (int r = 0; r < 4; ++r) a[r] = ptx::load_global(p.a + (g + 8 * (r % 2)) * 8 + t + 4 * (r / 2));
    for (int r = 0; r < 2; ++r) b[r] = ptx::load_global(p.b + g * 8 + t + 4 * r);
    for (int i = 0; i < 4; ++i) d[i] = ptx::load_global(sum(i));
    ptx::mma<T>(d, a, b);
    for (int i = 0; i < 4; ++i) ptx::store_global(sum(i), d[i]);
  }
};

}  // namespace treadle::kernels
