// From an attention anchor's expressions to the functions that a kernel evaluates, and their operands.
#pragma once

#include "engines/engine.h"
#include "graph/anchors/attention.h"

namespace treadle::attention {

inline constexpr int kBiasVector = 8;

/// An operand whose rows are aligned vectors of kBiasVector 16-bit values, if there is one.
const Operand* bias_of(const Expression& score);

/// The expressions of kernels/attention/functions.cuh that one kernel evaluates.
struct Functions {
  const Expression* scalars = nullptr;
  const Expression* score = nullptr;
  const Expression* weight = nullptr;
  const Expression* score_gradient = nullptr;
  /// Whether the kernel evaluates each even key together with the next.
  bool takes_key_pairs = false;
  /// Whether the kernel itself fetches the bias_of the score.
  bool fetches_bias = false;
  const Expression* mask = nullptr;
  /// Whether the kernel's points have `first_like` and `along`, as PatchPoints does.
  bool shares_reads = false;

  static Functions of(const Attention& anchor);
  static Functions of(const AttentionBackward& anchor);

  /// Names them in `config`, and returns the definitions of them and of it.
  std::string source(StructWriter& config) const;
  /// Completes a WithFunctions.
  Arguments appended_to(Arguments arguments) const;
};

}  // namespace treadle::attention
