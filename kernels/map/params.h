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

struct PointwiseShape {
  int64_t runs;
  WideDivisor step;  ///< Between the runs of one thread.
  int remainder;     ///< Points after the last whole run.
};

inline constexpr int kTransposeTile = 64;
inline constexpr int kTransposePitch = kTransposeTile + 1;  // Spreads a column over the banks.

struct TransposeShape {
  WideDivisor tiles_along, tiles_across;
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
