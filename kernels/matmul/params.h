// The launch arguments of the matmul kernels. Both factors are described as lines by depth: a line is a row of `a` or
// a column of `b`, and depth is the axis that is summed over.
#pragma once

#include "numeric/divisor.h"
#include "types.h"

namespace treadle::kernels::matmul {

inline constexpr int kLineAxis = 0;
inline constexpr int kDepthAxis = 1;
inline constexpr int kMaxBatchRank = 10;

/// Finds one coordinate from the number of a batch entry.
struct BatchAxis {
  Divisor inner_entries, extent;

  TREADLE_HOST_DEVICE int coordinate(int batch) const { return extent.remainder(inner_entries.quotient(batch)); }
};

/// Positions along an axis, read from memory.
struct IndexParams {
  const int32_t* indices;  ///< Null if each position stands for itself.
  int64_t stride;
  int limit;
};

/// A factor that is read an element at a time.
struct StridedParams {
  const void* data;
  int64_t strides[2];
  IndexParams selections[2];
  int batch_rank;
  BatchAxis batch_axes[kMaxBatchRank];
  int64_t batch_strides[kMaxBatchRank];
};

enum class Grouping { kNone, kRows, kDepth };

struct GroupParams {
  const void* offsets;
  int64_t stride;
  int offset_count;
  int count;
  bool is_int64;
};

/// Tiles here are those of a whole cluster, whose blocks lie side by side or one below the other.
struct ScheduleParams {
  int rows, columns, depth;
  int tile_columns;  ///< Of one block.
  int cluster_rows, cluster_columns;
  /// Blocks that lie side by side lie one below the other instead, wherever a group has two tiles of rows for them.
  /// They then share `b`, the larger factor, and yet no group is padded to an even number of tiles.
  bool stacks_pairs;
  int batches;
  int row_tiles, column_tiles;
  Divisor batch_tiles;
  /// Tiles are taken a band of rows at a time, and down each column of the band, so that a wave shares factors in L2.
  Divisor band_rows, band_tiles;
  /// Each tile from `whole_tiles` on is split along the depth.
  int whole_tiles;
  Divisor parts;
  GroupParams groups;
};

/// Where the points of a tile lie in the epilogue's box.
struct ResultParams {
  IndexParams rows;
  BatchAxis batch_axes[kMaxBatchRank];
};

struct GenericParams {
  ScheduleParams schedule;
  StridedParams a, b;
  ResultParams result;
};

// ---- Repacking ----

inline constexpr int kRepackThreads = 256;
inline constexpr int kRepackPieces = 4;  ///< Of 16 bytes, for each thread.
inline constexpr int kMaxRepackJobs = 3;

/// Writes [plane][batch][outer][inner].
struct RepackJob {
  void* to;
  int64_t plane_pieces;
  int outer_extent, inner_extent;
  int row_pieces;  ///< From one row of `to` to the next.
  bool reads_vectors;
  /// Threads lie down a strip of rows, then along it. Strips are one row high unless they transpose.
  Divisor strip_rows, row_threads, strips;
  /// Rows that are picked many times are copied a slab of columns at a time, which stays in L2.
  Divisor slabs;
  int thread_count;
  StridedParams from;  ///< Its axes are outer and inner.
  StridedParams scales;
  Divisor block_extents[2];
};

struct RepackParams {
  int job_count;
  int first_blocks[kMaxRepackJobs];
  RepackJob jobs[kMaxRepackJobs];
};

// ---- Routing ----

inline constexpr int kRoutingWarps = 8;

struct RoutingParams {
  const void *choices, *weights;
  int64_t choice_stride, weight_stride;
  int32_t *offsets, *slots, *tokens, *rows;
  float* row_weights;
  int32_t* block_counts;  ///< [block][expert]. Null if there is one block.
  int slot_count, warp_slots;
  int experts;
  Divisor top;
  bool only_counts;
};

// ---- Hopper ----

inline constexpr int kConsumers = 2;  ///< Warpgroups.
inline constexpr int kConsumerWarps = 4 * kConsumers;
inline constexpr int kMaxStages = 12;
inline constexpr int kDepthBytes = 128;  ///< Of one stage.
/// The epilogue works on one warp's part of the tile a chunk at a time.
inline constexpr int kChunkRows = 16;
inline constexpr int kChunkColumns = 64;
inline constexpr int kMaxChunks = 4;  ///< Across a tile.
inline constexpr int kMaxStagedOperands = 4;
inline constexpr int kMapBatchRank = 2;
inline constexpr int kMapRank = 5;

/// How many lines of `a`, or of each `b`, a tile loads. TMA is slow to fill lines with zeros, so the last tile may have
/// a map with a smaller box. The rest of its stage then holds stale data, whose sums are dropped.
struct SideParams {
  int lines;
  int first_edge_line, edge_lines;
};

inline constexpr int kIndexRingRows = 512;
inline constexpr int kGatherBytes = kIndexRingRows * sizeof(int) + 128;  ///< With the barriers.

struct GatherParams {
  const void* data;
  IndexParams rows;
  uint32_t row_bytes;
  int columns;  ///< A multiple of 16 bytes.
};

struct ScaleParams {
  const float* data;
  int strides[2];
  Divisor block_lines;
  IndexParams lines;
  BatchAxis batch_axes[kMapBatchRank];
  int batch_strides[kMapBatchRank];
};

/// An operand of the epilogue that passes through shared memory.
struct StagedParams {
  bool has_map;
  bool is_aligned;  ///< Its rows start on 16 bytes.
};

inline constexpr int kFlagWords = 8;
inline constexpr int kSharingParts = 4;

/// Where the parts of split tiles leave their sums.
struct SplitParams {
  void* sums;
  uint32_t* flags;
};

inline constexpr int kMaxReductions = 4;
inline constexpr int kTicketSlots = 4;
inline constexpr int kTicketBytes = kTicketSlots * (2 * sizeof(uint64_t) + 4 * sizeof(int));
/// A launch may narrow a kernel's tiles by a few of these, to fit them to the number of SMs.
inline constexpr int kWidthStep = 16;
inline constexpr int kMaxFactors = 3;

/// What every launch needs comes first, since each cold line of it delays the first load.
struct HopperParams {
  ScheduleParams schedule;
  SideParams sides[2];
  BatchAxis factor_batch_axes[kMaxFactors][kMapBatchRank];
  StagedParams staged[kMaxStagedOperands];
  SplitParams split;
  int32_t* ticket_counter;  ///< A flag lies kFlagWords after it.
  ResultParams result;
  float* partials[kMaxReductions];
  GatherParams gather;
  ScaleParams scales[2];
  /// Of `a` and each `b`, over (inner, outer, two batch axes, plane): for most tiles, and for the last or for
  /// stacked pairs.
  TensorMap factor_maps[kMaxFactors][2];
  TensorMap store_maps[kMaxStagedOperands];
};

/// An fp32 factor is the sum of bf16 planes, where plane p counts 2^(-8p) times.
inline constexpr int kMaxPlanes = 3;
inline constexpr float kPlaneRatio = 256;

}  // namespace treadle::kernels::matmul
