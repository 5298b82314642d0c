// Fills stages by TMA, for factors that are K-major and aligned. Unlike cp.async, it keeps no warp waiting when memory
// is the limit.
#pragma once

#include "matmul/small/shares.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::matmul::small {

/// Each scheduler has another warp, which multiplies meanwhile.
inline constexpr int kFetchingWarps = kWarps / 2;

/// One factor of one tile, in swizzled panels of kPanelBytes a line. See Rows for what its functions are.
template <class Element>
struct Panels {
  const FactorParams* p;
  int first_line, lines, batch;

  TREADLE_DEVICE uint32_t line_offset(int line, int byte) const {
    const int own_line = min(line, lines - 1);
    return pinned(p->stage_offset + own_line * kPanelBytes + (byte ^ own_line % 8 * kPieceBytes));
  }

  TREADLE_DEVICE uint32_t fragment_offset(int line, Quarter quarter) const {
    return line_offset(line + 8 * quarter.line_half + ptx::lane_index() % 8, quarter.depth_half * kPieceBytes);
  }

  TREADLE_DEVICE uint32_t address(uint32_t first, int depth, int later = 0) const {
    const auto moved = [&](uint32_t from, uint32_t bytes) {
      return (from + bytes / kPanelBytes * p->pitch) ^ bytes % kPanelBytes;
    };
    return moved(moved(first, uint32_t(depth) * kBits<Element> / 8), later * kBits<Element> / 8);
  }

  TREADLE_DEVICE mma::Fragment fragment(uint32_t first, int depth, int later = 0) const {
    mma::Fragment fragment;
    ptx::load_matrices(fragment.registers, address(first, depth, later));
    return fragment;
  }

  /// Starts every kFetchingWarps-th panel from number `own`, and returns the bytes of them all.
  TREADLE_DEVICE int fetch(const TensorMap& map, uint32_t stage, uint32_t barrier, int first_depth, int depth,
                           int own) const {
    const int panels = ceil_div(uint32_t(bytes_of<Element>(depth)), kPanelBytes);
#pragma unroll 1
    for (int panel = own; panel < panels; panel += kFetchingWarps) {
      const int at[] = {bytes_of<Element>(first_depth) + panel * kPanelBytes, first_line, batch};
      ptx::tma_load(stage + p->stage_offset + panel * p->pitch, map, at, barrier);
    }
    return panels * p->tile_lines * kPanelBytes;
  }
};

template <class Config>
class BoxFeed {
  static constexpr int kProducts = Config::kProducts;

 public:
  Panels<typename Config::ElementA> a;
  Panels<typename Config::ElementB> b[kProducts];

  TREADLE_DEVICE BoxFeed(const TileParams& p, const Factors<kProducts>& factors, const RareParams& rare,
                         const Tile& tile)
      : p_(p), rare_(rare), warp_(warp_index()), depth_(tile.depth) {
    if (ptx::thread_index() <= kProducts) ptx::prefetch_tensor_map(rare.maps[ptx::thread_index()]);
    const auto batch = [&](int side) {
      return tile.batch > 0 ? rare.batches[side].batch_axes[0].coordinate(tile.batch) : 0;
    };
    a = {&factors.a, tile.row, tile.rows, batch(0)};
#pragma unroll
    for (int i = 0; i < kProducts; ++i) b[i] = {&factors.b[i], tile.column, tile.columns, batch(1 + i)};
    if (ptx::thread_index() < kMostStages) ptx::mbarrier_init(barrier(ptx::thread_index()), 1);
    publish_barriers();
  }

  TREADLE_DEVICE void fetch(uint32_t stage, int depth, bool) {
    if (depth <= 0 || warp_ >= kFetchingWarps) return;
    const uint32_t full = barrier(free_);
    const int whole_steps = round_up(uint32_t(depth), Config::kStepDepth);
    if (ptx::elect_one()) {
      int bytes = a.fetch(rare_.maps[0], stage, full, depth_, whole_steps, warp_);
#pragma unroll
      for (int i = 0; i < kProducts; ++i)
        bytes += b[i].fetch(rare_.maps[1 + i], stage, full, depth_, whole_steps, kFetchingWarps - 1 - warp_);
      if (warp_ == 0) ptx::mbarrier_arrive_expect_bytes(full, bytes);
    }
    depth_ += depth;
    free_ = free_ == p_.blocks_ahead ? 0 : free_ + 1;
  }

  TREADLE_DEVICE void await(uint32_t, int) {
    ptx::mbarrier_wait(barrier(oldest_), parity_);
    parity_ ^= oldest_ == p_.blocks_ahead;
    oldest_ = oldest_ == p_.blocks_ahead ? 0 : oldest_ + 1;
  }

 private:
  TREADLE_DEVICE uint32_t barrier(int stage) const {
    return ptx::shared_base() + p_.barrier_offset + stage * int{sizeof(uint64_t)};
  }

  const TileParams& p_;
  const RareParams& rare_;
  int warp_, depth_;
  int free_ = 0, oldest_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace treadle::kernels::matmul::small
