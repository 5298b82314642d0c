// Adds up the parts of a tile that was split along the depth. They form a tree with part 0 at its root, so the order
// of the additions is fixed. Each warp exchanges its own rows with the same warp of the other parts.
#pragma once

#include "fusion/vec.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

template <class T>
class PartTree {
 public:
  /// `piece` counts the work items of split tiles. `warp` is this warp's number among those of the cluster's tile.
  TREADLE_DEVICE PartTree(const HopperParams& p, int piece, int part, int warp)
      : p_(p), piece_(piece), part_(part), warp_(warp) {}

  TREADLE_DEVICE void add_children(typename T::Sums& sums) const {
    const int first = part_ * kFanIn + 1;
    const int end = min(first + kFanIn, p_.schedule.parts.value);
    if (first >= end) return;

    const int watched = first + ptx::lane_index() / kFlagWords;
    uint32_t* flag = flag_of(min(watched, end - 1));
    while (!ptx::vote_all(ptx::load_acquire(flag) == raised())) {
    }
    ptx::sync_warp();
    if (watched < end) ptx::store_global(flag, 0U);

#pragma unroll 1
    for (int child = first; child < end; ++child) {
      const Quad* quads = quads_of(child);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Quad quad = ptx::load_global_coherent(quads + i * kWarpThreads);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum_at(sums, 4 * i + j) += quad[j];
      }
    }
  }

  TREADLE_DEVICE void publish(typename T::Sums& sums) const {
    Quad* quads = quads_of(part_);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      ptx::store_global(quads + i * kWarpThreads, make_vec<4>([&](int j) { return sum_at(sums, 4 * i + j); }));
    }
    ptx::sync_warp();
    if (ptx::lane_index() < kFlagWords) ptx::store_release(flag_of(part_), raised());
  }

 private:
  using Quad = Vec<typename T::Sum, 4>;
  static constexpr int kQuads = T::kBands * T::Band::kRegisters / 4;
  static constexpr int kFanIn = kWarpThreads / kFlagWords;

  /// A raised flag is 256 particular bits, and its reader lowers it. So the workspace needs no clearing, which would
  /// cost a launch: only data made on purpose could be mistaken for one.
  static TREADLE_DEVICE uint32_t raised() { return 0x6A09E667U ^ 0x9E3779B9U * (ptx::lane_index() % kFlagWords + 1); }

  static TREADLE_DEVICE auto& sum_at(typename T::Sums& sums, int i) {
    return sums[i / T::Band::kRegisters][i % T::Band::kRegisters];
  }

  TREADLE_DEVICE int slot_of(int part) const { return (piece_ + part_ - part) * T::kCluster * T::kTileWarps + warp_; }
  TREADLE_DEVICE uint32_t* flag_of(int part) const {
    return p_.split.flags + slot_of(part) * kFlagWords + ptx::lane_index() % kFlagWords;
  }
  TREADLE_DEVICE Quad* quads_of(int part) const {
    return static_cast<Quad*>(p_.split.sums) + slot_of(part) * kQuads * kWarpThreads + ptx::lane_index();
  }

  const HopperParams& p_;
  int piece_, part_, warp_;
};

}  // namespace treadle::kernels::matmul
