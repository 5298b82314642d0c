// The launch arguments of the kernel for small and thin products. A tile's shape is among them.
#pragma once

#include "matmul/params.h"

namespace treadle::kernels::matmul::small {

inline constexpr int kWarps = 8;
inline constexpr int kBlockThreads = 32 * kWarps;
inline constexpr int kPieceBytes = 16, kPanelBytes = 128;
inline constexpr int kFragmentLines = 16;
/// How much depth a warp takes at a time.
inline constexpr int kPlainStep = 16, kNarrowStep = 128;
inline constexpr int kMostParts = 8;  ///< The largest cluster that every Hopper GPU has.
inline constexpr int kMostStages = 8;
inline constexpr int kLogRunPoints = 3, kRunPoints = 1 << kLogRunPoints;
/// Floats around each row of sums. They spread a column over the banks, and a run may overhang into them.
inline constexpr int kSumPadding = kRunPoints;

/// A row is a run of a factor that is contiguous in memory: a line if it is K-major, and otherwise one depth.
struct FactorParams {
  const uint8_t* data;
  uint32_t row_bytes, pass_bytes, block_bytes;  ///< In global memory. In one pass, each thread copies a piece.
  int lines, tile_lines, warp_lines;
  int stage_offset, pitch, pass_pitch, depth_pitch;  ///< In shared memory.
  uint8_t log_row_pieces;                            ///< A stage has room for one more.
  uint8_t log_warps;                                 ///< Along its lines.
  bool is_k_major;
  bool is_aligned;  ///< Every row of every tile starts on 16 bytes.
};

struct TileParams {
  Divisor parts, column_tiles, row_tiles;
  int depth, part_depth, block_depth;
  int part_rows;  ///< That each block of a cluster finishes.
  int blocks_ahead, stage_bytes;
  int depth_warps;
  int sum_pitch, product_pitch;  ///< In floats. A row of sums has those of each product.
  int log_row_threads;           ///< In the epilogue.
  int column_step;               ///< From a tile to the next, which it may overlap.
  int shift_mask;                ///< 0 if every row of the result starts a run.
  int barrier_offset;
  bool bypasses_l1;
  bool uses_tma, has_runs;  ///< Where the kernel has the choice.
};

/// What only some launches read. It comes last, since each cold line of the arguments costs a trip to memory.
struct RareParams {
  TensorMap maps[kMaxFactors];  ///< Over bytes of the depth, lines, and one batch axis.
  Divisor scale_depth;
  StridedParams scales[kMaxFactors - 1];
  StridedParams batches[kMaxFactors];
  ResultParams result;
};

}  // namespace treadle::kernels::matmul::small
