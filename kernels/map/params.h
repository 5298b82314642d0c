// The fixed launch arguments of the map kernels. Each is followed by a Box and the operands of its expressions.
#pragma once

#include "types.h"

namespace treadle::kernels::map {

/// As Divisor, but made for a kernel's own offset type: dividends have either 31 or 63 bits.
struct WideDivisor {
  int64_t value;
  uint64_t multiplier;
  int shift;
};

inline constexpr int kBlockThreads = 256;
inline constexpr int kSectorBits = 256;

/// Of one thread, in a skewed row: see skew.cuh.
inline constexpr int kEdgePoints = 2;

/// The runs in every skewed row. A whole run's room is left after them, which shifted loads reach into.
template <class Integer>
TREADLE_HOST_DEVICE constexpr Integer skewed_runs(Integer extent, Integer width) {
  return (extent - 2 * width + 1) / width;
}

struct PointwiseShape {
  int64_t runs, rows;
  WideDivisor step;  ///< Between the runs of one thread.
  int remainder;     ///< Points after the last whole run.
};

/// Of a tile. The slots have room for the gaps, whatever its sides.
inline constexpr int kTransposePoints = 4096, kTransposeSlots = 6656;

/// The gaps spread the starts of a warp's runs over the banks, whichever way they go.
TREADLE_HOST_DEVICE constexpr int transpose_pitch(int side_along) { return (side_along + (side_along - 1) / 32) | 1; }
TREADLE_HOST_DEVICE constexpr int transpose_slot(uint32_t along, uint32_t across, int pitch) {
  return static_cast<int>(across * pitch + along + along / 32 + across / 32 * 4);
}

struct TransposeShape {
  WideDivisor along, across;  ///< The sides of a tile.
  WideDivisor tiles_along, tiles_across;
  int step_along;  ///< From one tile to the next.
  int pitch;
};

/// Which axes come last in a box, so that a run lies along one of them.
enum class Fastest { kReduced, kKept };

/// A block is `teams` teams of `members` x `columns` threads. Each column has its own kept index, and its members share
/// the reduced ones with those of the same column in `splits` neighbouring blocks.
struct TeamShape {
  int64_t kept, reduced;  ///< The fastest of the two counts runs, and the other points.
  WideDivisor team_threads, splits;
  int teams, members, columns;
  int buffer_bytes;  ///< What one exchange between warps needs of shared memory.
};

/// From this many runs of single points up, each warp takes a stretch of 32 points a run, so that their addresses
/// differ by constants and need no registers. The team must be whole warps, and have at least one stretch to reduce.
inline constexpr int kStretchRuns = 16;

/// For a kernel that walks. Each stack of `height` kept indices is shared by `slices` blocks or clusters.
struct StackShape {
  int64_t height;
  WideDivisor slices;
  int depth;         ///< Rows fetched ahead: 1 or 2.
  int stage_offset;  ///< In shared memory.
  int sums_bytes;    ///< The buffer in which the teams of a block combine their sums.
};

/// What an operand's `elements` take of the stage, for each thread and row.
TREADLE_HOST_DEVICE constexpr int staged_bytes(int elements, int bits) { return round_up(elements * bits / 8, 16); }

/// Two barriers, and then two buffers for a block's exchanges and two for a cluster's.
TREADLE_HOST_DEVICE constexpr int exchange_offset(int buffer, int buffer_bytes) { return 16 + buffer * buffer_bytes; }

}  // namespace treadle::kernels::map
