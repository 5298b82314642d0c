// Rung 7, for Hopper: no thread computes an address or loads an operand. One thread asks TMA for whole tiles, and wgmma
// reads them from shared memory. Both work asynchronously, and mbarriers take the place of the block's barrier.
#pragma once

#include "ladder/gemm/problem.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/tma.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::ladder {

/// Two warpgroups each multiply 64 of the tile's rows, and one further warp loads.
template <class Body>
struct TmaWgmma {
  using Params = Gemm<Float16, Body>;
  static constexpr int kRows = 2 * kFragmentRows, kColumns = 256, kDepth = 64, kStages = 4;
  static constexpr int kThreads = 2 * kWarpgroupThreads + kWarpThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto a = shared.take<Staged<SharedTile<Float16, kRows, kDepth>, kStages>>();
    const auto b = shared.take<Staged<SharedTile<Float16, kDepth, kColumns>, kStages>>();
    auto pipeline = shared.take<Pipeline<kStages, 2 * kWarpgroupWarps>>();
    if (ptx::thread_index() == 0) pipeline.initialize();
    publish_barriers();
    const Position tile = p.template tile<kRows, kColumns>();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 2) {
      if (!ptx::elect_one()) return;
      for (int k = 0; k < p.depth(); k += kDepth) {  // TMA fills what lies beyond a matrix with zeros.
        const Stage stage = pipeline.acquire(a[0].kBytes + b[0].kBytes);
        tma::load(a[stage], p.a.map, {k, tile.row}, stage.full);
        tma::load(b[stage], p.b.map, {tile.column, k}, stage.full);
      }
      return;
    }

    const int first_row = warpgroup * kFragmentRows;
    Accumulator<kColumns> sums{};
    for (int k = 0; k < p.depth(); k += kDepth) {
      const Stage stage = pipeline.wait();
      wgmma::accumulate(sums, a[stage].template rows<kFragmentRows>(first_row), wgmma::transposed(b[stage]));
      wgmma::wait<1>();  // This product still reads its stage, so only the one before may be released.
      if (k > 0) pipeline.release_oldest();
    }
    wgmma::wait<0>(sums);
    p.finish({tile.row + first_row, tile.column}, sums);
  }
};

}  // namespace treadle::kernels::ladder
