// Adds up the parts of a tile that was split along the depth. They form a tree, so the order of the additions is fixed.
// Each warp has a tree of its own with the same warp of the other parts, and the first few parts take turns at being
// the root, so that they share the reading and the epilogue.
#pragma once

#include "fusion/vec.cuh"
#include "matmul/flag.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

template <class T>
class PartTree {
 public:
  /// `index` is the work item's. `warp` is this warp's number within the tile.
  TREADLE_DEVICE PartTree(const HopperParams& p, int index, const Work& work, int rank, int warp)
      : p_(p), piece_(index - p.schedule.whole_tiles), part_(work.part), warp_(warp), rank_(rank) {}

  TREADLE_DEVICE bool is_split() const { return T::kGrouping != Grouping::kRows && piece_ >= 0; }
  TREADLE_DEVICE bool is_root() const { return !is_split() || part_ == root(); }

  /// Adds the children's sums, and hands the result on unless this is the root.
  TREADLE_DEVICE void exchange(typename T::Sums& sums) const {
    const int first = swapped(part_) * kFanIn + 1;
    const int children = min(parts() - first, int{kFanIn});
    if (children > 0) {
      wait_for(first, children);
#pragma unroll 1
      for (int child = 0; child < children; child += kChildrenAtOnce) add(sums, first + child, children - child);
    }
    if (!is_root()) publish(sums);
  }

 private:
  using Quad = Vec<typename T::Sum, 4>;
  static constexpr int kQuads = T::kBands * T::Band::kRegisters / 4;
  static constexpr int kFanIn = kWarpThreads / kFlagWords;
  /// As many as there are registers for, since a read takes a round trip however small it is.
  static constexpr int kQuadsAtOnce = kQuads <= 16 ? 32 : kQuads == 24 ? 24 : kQuads == 32 ? 16 : 4;
  static constexpr int kChildrenAtOnce = (kQuadsAtOnce + kQuads - 1) / kQuads;

  TREADLE_DEVICE int parts() const { return p_.schedule.parts.value; }
  /// Only these parts wait for blocks that the hardware starts after theirs.
  TREADLE_DEVICE int root() const { return warp_ % kSharingParts * min(parts(), kSharingParts) / kSharingParts; }
  /// From a part to its node of the tree, and back.
  TREADLE_DEVICE int swapped(int number) const { return number == 0 ? root() : number == root() ? 0 : number; }

  static TREADLE_DEVICE auto& sum_at(typename T::Sums& sums, int i) {
    return sums[i / T::Band::kRegisters][i % T::Band::kRegisters];
  }

  TREADLE_DEVICE int slot_of(int part) const {
    return ((piece_ + part_ - part) * T::kCluster + rank_) * T::kTileWarps + warp_;
  }
  TREADLE_DEVICE Flag flag_of(int part) const { return {p_.split.flags + slot_of(part) * kFlagWords}; }
  TREADLE_DEVICE Quad* quads_of(int part) const {
    return static_cast<Quad*>(p_.split.sums) + slot_of(part) * kQuads * kWarpThreads + ptx::lane_index();
  }

  TREADLE_DEVICE void wait_for(int first_node, int count) const {
    const int watched = ptx::lane_index() / kFlagWords;
    const Flag flag = flag_of(swapped(first_node + min(watched, count - 1)));
    flag.wait();
    if (watched < count) flag.lower();
  }

  TREADLE_DEVICE void add(typename T::Sums& sums, int first_node, int count) const {
#pragma unroll
    for (int first = 0; first < kChildrenAtOnce * kQuads; first += kQuadsAtOnce) {
      Quad read[kQuadsAtOnce];
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce; ++i) {
        const int child = (first + i) / kQuads;
        const Quad* quad = quads_of(swapped(first_node + child)) + (first + i) % kQuads * kWarpThreads;
        read[i] = child == 0 || child < count ? ptx::load_global_coherent(quad) : Quad{};
      }
#pragma unroll
      for (int i = 0; i < 4 * kQuadsAtOnce; ++i) sum_at(sums, (4 * first + i) % (4 * kQuads)) += read[i / 4][i % 4];
    }
  }

  TREADLE_DEVICE void publish(typename T::Sums& sums) const {
    Quad* quads = quads_of(part_);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      ptx::store_global(quads + i * kWarpThreads, make_vec<4>([&](int j) { return sum_at(sums, 4 * i + j); }));
    }
    flag_of(part_).raise();
  }

  const HopperParams& p_;
  int piece_, part_, warp_, rank_;
};

}  // namespace treadle::kernels::matmul
