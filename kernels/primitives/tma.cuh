// Copies between a tensor and a SharedTile, issued by one thread. The tensor map's box is one panel,
// Tile::kPanelColumns by Tile::kRows, with the tile's swizzle. `at` is the tile's first element, innermost coordinate
// first.
#pragma once

#include "primitives/shared.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::tma {

namespace detail {

template <class Tile, int kRank, class Copy>
TREADLE_DEVICE void for_each_panel(Tile tile, const int (&at)[kRank], Copy copy) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    int panel_at[kRank];
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) panel_at[axis] = at[axis];
    panel_at[0] += panel * Tile::kPanelColumns;
    copy(tile.address + panel * Tile::kPanelBytes, panel_at);
  }
}

}  // namespace detail

// Counts Tile::kBytes on `barrier`, even where the tile overhangs the tensor and is filled with zeros.
template <class Tile, int kRank>
TREADLE_DEVICE void load(Tile tile, const TensorMap& map, const int (&at)[kRank], uint32_t barrier,
                         ptx::CacheHint hint = ptx::CacheHint::kNormal) {
  detail::for_each_panel(tile, at, [&](uint32_t panel, const int (&panel_at)[kRank]) {
    ptx::tma_load(panel, map, panel_at, barrier, hint);
  });
}

// Loads into every block of the cluster whose bit is set in `ranks`.
template <class Tile, int kRank>
TREADLE_DEVICE void load_multicast(Tile tile, const TensorMap& map, const int (&at)[kRank], uint32_t barrier,
                                   uint16_t ranks, ptx::CacheHint hint = ptx::CacheHint::kNormal) {
  detail::for_each_panel(tile, at, [&](uint32_t panel, const int (&panel_at)[kRank]) {
    ptx::tma_load_multicast(panel, map, panel_at, barrier, ranks, hint);
  });
}

// Brings what `load` would into L2.
template <class Tile, int kRank>
TREADLE_DEVICE void prefetch(const TensorMap& map, const int (&at)[kRank]) {
  detail::for_each_panel(Tile{}, at,
                         [&](uint32_t, const int (&panel_at)[kRank]) { ptx::tma_prefetch_l2(map, panel_at); });
}

// Follow stores with ptx::bulk_commit, and with ptx::bulk_wait_read before the tile is rewritten or the block exits.
template <class Tile, int kRank>
TREADLE_DEVICE void store(Tile tile, const TensorMap& map, const int (&at)[kRank],
                          ptx::CacheHint hint = ptx::CacheHint::kNormal) {
  detail::for_each_panel(
      tile, at, [&](uint32_t panel, const int (&panel_at)[kRank]) { ptx::tma_store(map, panel_at, panel, hint); });
}

template <class Tile, int kRank>
TREADLE_DEVICE void reduce_add(Tile tile, const TensorMap& map, const int (&at)[kRank]) {
  detail::for_each_panel(
      tile, at, [&](uint32_t panel, const int (&panel_at)[kRank]) { ptx::tma_reduce_add(map, panel_at, panel); });
}

}  // namespace treadle::kernels::tma
