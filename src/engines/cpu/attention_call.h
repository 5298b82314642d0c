// One call of an attention anchor on the CPU: its tensors as fp32 matrices, and its scores a tile at a time.
#pragma once

#include <Eigen/Core>

#include "engines/cpu/evaluator.h"
#include "graph/anchors/attention.h"

namespace treadle::cpu {

using kernels::attention::BlockKind;
using kernels::attention::Range;
using kernels::attention::Visibility;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

inline constexpr int kQueryBlock = kernels::attention::kMaskBlock;
inline constexpr int kKeyBlock = kernels::attention::kMaskBlock;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// A rectangle of one head's scores.
struct ScoreTile {
  int batch, head;
  Range queries, keys;
  Visibility visible;
};

/// Each thread has its own.
class AttentionCall {
 public:
  AttentionCall(const Attention& anchor, const Addresses& addresses);

  const kernels::attention::Scalars& scalars() const { return scalars_; }
  Visibility visibility(int batch) const;

  /// `head` is the tensor's own.
  int64_t row_offset(const TokenTensor& tensor, int64_t batch, int head, int64_t token) const;
  int64_t integer(const View& view, int64_t offset) const;
  void read(const TokenTensor& tensor, int batch, int head, Range tokens, Matrix& rows) const;
  void read_for_query_head(const TokenTensor& tensor, const ScoreTile& tile, Matrix& rows) const;
  float element(const View& view, const Dims& at) const;
  /// Writes the rows from token `first` on, and from feature `first_feature`.
  void write(const TokenTensor& tensor, int batch, int head, int first, const Matrix& rows,
             int first_feature = 0) const;
  /// Into an fp32 tensor of all the scores.
  void add(const View& view, const ScoreTile& tile, const Matrix& values) const;
  /// Fills those of `tokens` that a dense tensor has beyond the sequence's length.
  void pad(const TokenTensor& tensor, int batch, int head, Range tokens, int length, float value) const;

  /// The tile lies within one block_of(anchor) each way.
  BlockKind kind_of(const ScoreTile& tile) const;
  /// From scaled products to scores, with -inf for those that are not visible.
  void score(const ScoreTile& tile, Matrix& products);
  /// Multiplies by both kinds of dropout, leaving out Scalars::kept_scale.
  void weigh(const ScoreTile& tile, Matrix& values);
  /// Replaces each row of `values` by an expression of `arguments`, which may include it.
  static void evaluate(Evaluator& function, const ScoreTile& tile, std::initializer_list<const Matrix*> arguments,
                       Matrix& values);
  void dump_dropout() const;

 private:
  void remove_masked(const ScoreTile& tile, Matrix& scores);
  int length(const SequenceLengths& lengths, int batch) const;

  const Attention& anchor_;
  const Addresses& addresses_;
  kernels::attention::Scalars scalars_{};
  std::optional<Evaluator> score_, weight_, mask_;
  Matrix weights_;
};

/// Replaces each value by exp(value - its row's reference), and -inf by exactly 0.
void exponentiate(Matrix& values, const Eigen::VectorXf& references);

/// Leaves what storing the values in this type, times `scale`, would leave of them.
void round_through(Dtype dtype, float scale, Matrix& values);

/// The side of a tile of scores: one that divides the block map's blocks.
int block_of(const Attention& anchor);

/// Calls `work(call, batch, head, tokens)` for each block of tokens, on all threads.
void for_each_block(const Attention& anchor, const Addresses& addresses, int64_t heads, int64_t tokens,
                    const std::function<void(AttentionCall&, int batch, int head, Range tokens)>& work);

}  // namespace treadle::cpu
