// Linear attention: a matrix for each sequence and head, which every token decays, writes to and reads.
#pragma once

#include "graph/step.h"

namespace treadle {

/// How tokens are shared among sequences. Those in no sequence are never read, and their results are zero.
struct Sequences {
  int64_t count = 0;
  int64_t tokens = 0;
  std::optional<View> offsets;  ///< count + 1 of int32 or int64. Without them, all sequences are equally long.
};

/// A state S has a row for each feature of v and a column for each of k. A token does
///   S *= exp(log_decay);  S += strength * (v - S k, if it erases; else v) k^T;  o = scale * S q + skip * v.
/// Tensors of tokens are [tokens, heads, features]; neighbouring heads share where a tensor has fewer than the state.
/// States are [sequences, heads, rows, columns].
struct Recurrence {
  static constexpr int64_t kMostFeatures = 512;

  Sequences sequences;
  int64_t heads = 0, rows = 0;
  Dtype real = Dtype::kFloat32;  ///< Of the arithmetic, log_decay and strength.
  View k;
  std::optional<View> q, v;
  std::optional<View> log_decay;  ///< One feature, or one for each column.
  std::optional<View> strength;   ///< One feature.
  std::optional<View> skip;       ///< The same for all tokens and features. Only without erasing.
  std::optional<View> initial_state;
  /// Of each sequence, int32 or int64. With one that is out of range, the state starts from zero and is not stored.
  std::optional<View> state_indices;
  double scale = 1;
  bool erases = false;
  bool normalizes = false;          ///< q and k are scaled to unit length first.
  bool is_batch_invariant = false;  ///< The choice of kernel must not depend on the lengths.

  int64_t columns() const { return k.dims[2]; }
  bool has_one_decay() const { return log_decay && log_decay->dims[2] == 1; }
};

struct LinearAttention : Anchor, Recurrence {
  std::optional<View> o, final_state;
  /// Yields log_decay and strength, in place of those tensors, over the dims of the former. Only for `specialize`.
  std::optional<Expression> gates;

  // The rest serves gradients, which are recurrences of the same kind.

  /// Tokens are taken from the last to the first, and each decays the state after its other work.
  bool is_reversed = false;
  /// log_decay has a feature for each row.
  bool decays_rows = false;
  /// S += extra_v extra_k^T, before the write.
  std::optional<View> extra_k, extra_v;
  /// S k just before the write, or S probe before the token adds anything. It has the real type.
  std::optional<View> recalled, probe;
  /// q too reads S before the token adds anything.
  bool reads_first = false;
  /// [tokens / interval, heads, rows, columns] of the real type: S between every interval-th token and the one before.
  std::optional<View> checkpoints;
  int64_t checkpoint_interval = 1;

  bool serves_gradients() const { return is_reversed || reads_first || recalled; }

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

/// All gradients at once, for tuned engines.
struct LinearAttentionBackward : Anchor, Recurrence {
  /// Beyond this, the rows of a state are better given as several heads.
  static constexpr int64_t kMostRows = 128;

  View d_o;
  std::optional<View> d_final_state;
  View d_q, d_k;  ///< They have equally many heads, and each is the sum over the state's heads that share it.
  View d_v, d_log_decay, d_strength;
  std::optional<View> d_initial_state;

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  std::vector<BufferId> writes() const override;
};

}  // namespace treadle
