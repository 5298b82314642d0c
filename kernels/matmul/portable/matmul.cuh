// A matmul on the tensor cores of any GPU from Ampere on. A block computes one tile, or one part of its depth, and two
// blocks to an SM hide each other's start and end. The scheduler, the split and the epilogue are those of Hopper's.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/planes.cuh"
#include "matmul/portable/main_loop.cuh"
#include "matmul/split.cuh"

namespace treadle::kernels::matmul::portable {

/// src/engines/matmul/portable.cpp writes Config.
template <class Config, class Body>
class Matmul {
  using T = Tiling<Config>;

 public:
  static constexpr int kThreads = T::kThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  struct Params {
    PortableParams product;
    Operands<Body> operands;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    const HopperParams& p = params.product.common;
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();
    const int warp = warp_index();
    const int warp_row = warp % T::kRowWarps, warp_column = warp / T::kRowWarps;
    const Scheduler<T::kBlockRows, T::kBlockDepth, T::kGrouping> tiles(p.schedule, warp_column);
    if (ptx::block_index() >= tiles.count()) return;
    const auto find_work = [&] {  // Finding it again for each use leaves the main loop its registers.
      int index = ptx::block_index();
      ptx::pin(index);
      return tiles.at(index);
    };

    typename T::Sums sums = {};
    sum_planes(sums, [&](int plane_of_a, int plane_of_b) {
      return MainLoop<T>(params.product, find_work(), warp_row * T::kWarpRows, warp_column * T::kTileColumns,
                         plane_of_a, plane_of_b);
    });

    Work work = find_work();
    ptx::pin(work.row);  // Or the epilogue keeps each of the terms that make it up.
    // The epilogue's buffers take the place of the stages.
    const auto buffers = SharedAllocator().take<Staged<typename Epilogue<T, Body>::Buffers, kThreads / kWarpThreads>>();
    Epilogue<T, Body> epilogue(p, params.operands, buffers[warp], warp_row * T::kWarpRows);
    if (!epilogue.has_points(work)) return;
    const PartTree<T> parts(p, ptx::block_index(), work, warp_column, warp_row);
    if (parts.is_split()) parts.exchange(sums);
    if (!parts.is_root()) return;
    epilogue.prepare(work);
    epilogue.run(sums);
  }

 private:
  template <class LoopOver>
  static TREADLE_DEVICE void sum_planes(typename T::Sums& sums, LoopOver loop_over) {
    constexpr int kLevels = kPlaneLevels<T>;
#pragma unroll 1
    for (int level = kLevels - 1; level >= 0; --level) {
#pragma unroll 1
      for (int plane = max(level - T::kPlanesB + 1, 0); plane <= min(level, T::kPlanesA - 1); ++plane)
        loop_over(plane, level - plane).template accumulate<(kLevels > 1)>(sums);
      if constexpr (kLevels > 1) {
        if (level > 0) descend(sums);
      }
    }
  }

  static TREADLE_DEVICE void descend(typename T::Sums& sums) {
#pragma unroll
    for (auto& band : sums) {
#pragma unroll
      for (float& sum : band.values) sum = carried_to_next_level(sum);
    }
  }
};

}  // namespace treadle::kernels::matmul::portable
