// The parameters of the kernels of linear attention. graph/anchors/linear_attention.h says what they compute.
#pragma once

#include "numeric/divisor.h"

namespace treadle::kernels::linear {

/// Added to the square of a vector's length before it is normalised.
inline constexpr double kLengthEpsilon = 1e-6;

/// The element type of a tensor that a problem lacks.
struct Absent {};

/// [tokens, heads, features].
struct Tokens {
  void* data;
  int64_t token_stride, head_stride, feature_stride;
  int heads, features;
  Divisor sharers;  ///< How many of the state's heads share each of these.

  TREADLE_HOST_DEVICE int64_t offset_of(int token, int state_head) const {
    return token * token_stride + sharers.quotient(state_head) * head_stride;
  }
};

/// [sequences, heads, rows, columns].
struct States {
  void* data;
  int64_t sequence_stride, head_stride, row_stride, column_stride;

  TREADLE_HOST_DEVICE int64_t offset_of(int64_t index, int head, int row, int column) const {
    return index * sequence_stride + head * head_stride + row * row_stride + column * column_stride;
  }
};

/// A vector of int32 or int64.
struct Integers {
  const void* data;
  int64_t stride;
  bool is_wide;
};

struct Sequences {
  Integers offsets;        ///< Without them, every sequence has `length` tokens.
  Integers state_indices;  ///< Without them, a sequence's own number.
  int64_t states;
  int count, tokens, length;
};

struct Problem {
  Sequences sequences;
  int heads, rows, columns;
  double scale;
  Tokens log_decay, strength, skip;
};

struct ForwardProblem : Problem {
  Tokens q, k, v, o, extra_k, extra_v, probe, recalled;
  States initial_state, final_state, checkpoints;
  Divisor checkpoint_interval;
};

/// How the generic kernel spreads a state of up to `width` columns, a power of two, over a block.
struct GenericShape {
  static constexpr int kThreads = 128;
  static constexpr int kRowsPerThread = 2;
  static constexpr int kVector = 4;
  static constexpr int kLeastWidth = 32;

  int width;

  TREADLE_HOST_DEVICE constexpr int lanes_per_row() const { return max(width / 16, 8); }
  TREADLE_HOST_DEVICE constexpr int rows() const { return kThreads / lanes_per_row() * kRowsPerThread; }
  /// So many pass through shared memory together.
  TREADLE_HOST_DEVICE constexpr int tokens() const { return width > 128 ? 4 : 8; }
};

}  // namespace treadle::kernels::linear
