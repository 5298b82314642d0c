// The parameters of Hopper's kernels of linear attention, and the sizes that they and the host agree on.
#pragma once

#include "attention/hopper/params.h"
#include "linear_attention/params.h"

namespace treadle::kernels::linear::hopper {

inline constexpr int kChunkTokens = 64;
/// The rows of a state that one warpgroup keeps, or the columns that it finds gradients for.
inline constexpr int kSlice = 64;
inline constexpr int kSquareBytes = 64 * 64 * 2;  ///< Of a 16-bit tile.
inline constexpr int kMostColumns = 128;
inline constexpr int kBarrierBytes = 256;

/// The vectors at the start of a record, each with a float for every token.
enum class Factor {
  kLogDecay,   ///< In base 2, summed from the start of the chunk.
  kKeyNorm,    ///< What k is multiplied by to normalise it.
  kQueryNorm,  ///< The same for q.
  kStrength,
  kRecall,  ///< Of S k, for the state at the start of the chunk.
  kRead,    ///< Of S q, likewise.
  kWrite,   ///< Of what a token writes, for the state at the end.
  kDecay,   ///< Over the whole chunk. This one has an entry for each column of the state instead.
};

struct Shape {
  int columns;  ///< 64 or 128.
  bool erases, decays_columns;

  static constexpr int kFactorBytes = 4 * (int(Factor::kDecay) * kChunkTokens + kMostColumns);
  /// Of the factors that gradients need, which come first.
  static constexpr int kGateBytes = 4 * int(Factor::kRecall) * kChunkTokens;
  // Rows of floats are padded so that fragments are read without bank conflicts.
  static constexpr int kTriangleStride = kChunkTokens + 4;
  static constexpr int kLogPadding = 8;

  /// Of a chunk's keys, or of a slice of a state.
  TREADLE_HOST_DEVICE constexpr int tile_bytes() const { return columns / kSlice * kSquareBytes; }
  TREADLE_HOST_DEVICE constexpr int record_bytes() const {
    return kFactorBytes + (1 + erases) * kSquareBytes + (decays_columns ? 3 * tile_bytes() : 0);
  }
  TREADLE_HOST_DEVICE constexpr int log_bytes() const {
    return decays_columns ? 4 * kChunkTokens * (columns + kLogPadding) : 0;
  }
  TREADLE_HOST_DEVICE constexpr int solver_bytes() const { return 4 * kChunkTokens * (2 + erases * kTriangleStride); }
  TREADLE_HOST_DEVICE constexpr int prepare_bytes() const {
    return (2 + decays_columns) * tile_bytes() + log_bytes() + solver_bytes() + kBarrierBytes;
  }
  TREADLE_HOST_DEVICE constexpr int scan_stage_bytes(int slices) const {
    return (decays_columns ? 0 : 2 * tile_bytes()) + slices * kSquareBytes + record_bytes();
  }
  TREADLE_HOST_DEVICE constexpr int gradient_stage_bytes() const {
    return (2 + erases) * kSquareBytes + 2 * tile_bytes() + kGateBytes;
  }
  /// Besides the stages.
  TREADLE_HOST_DEVICE constexpr int gradient_bytes() const {
    constexpr int kSumsPerColumn = 8;
    return 2 * tile_bytes() + (1 + erases) * kSquareBytes + log_bytes() + 4 * kSumsPerColumn * columns + kBarrierBytes;
  }
};

/// Tokens that TMA loads.
struct MappedTokens {
  attention::hopper::ClippedMap map;
  int64_t token_stride;
  Divisor sharers;
};

/// Chunks have the slots of PackedRuns.
struct ChunkedProblem : Problem {
  MappedTokens queries, keys;
  uint8_t* records;     ///< For each slot and head.
  int heads_per_block;  ///< In kernels with a block for each slot. They share their queries and keys.
};

/// One walk along the sequences.
struct Pass {
  MappedTokens values;
  Tokens result;
  States first_state, last_state;
  uint8_t* chunk_states;  ///< For each slot, head and slice: the state that the walk brings to it, in 16 bits.
};

struct ScanProblem : ChunkedProblem {
  Pass forward, reverse;
};

struct GradientProblem : ChunkedProblem {
  MappedTokens d_o, written, d_v;
  const uint8_t* states;
  const uint8_t* d_states;
  Tokens d_q, d_k, d_log_decay, d_strength;
  int resident_blocks;
};

}  // namespace treadle::kernels::linear::hopper
