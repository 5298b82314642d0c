// A graph lowered to primitives, in an order in which they can run.
#pragma once

#include <functional>

#include "graph/step.h"

namespace treadle {

struct Buffer {
  std::string_view name;
  int slot = Location::kWorkspace;
  int64_t bytes = 0;  ///< Of a workspace buffer.
};

/// A term with dims of its own. Its arguments are earlier instructions.
struct Instruction {
  Term term;
  Dims dims;
  std::optional<Operand> operand;  ///< Its view has the instruction's dims.
  AxisSet axes = 0;                ///< Of a kRowReduce, which here stands for any reduction.
  Block block;
  std::shared_ptr<const Anchor> anchor;  ///< Of a kAnchor that is not a placeholder.
  int node = 0;

  AxisList layout;           ///< See Builder::layout_of.
  std::optional<View> home;  ///< Where a store has put its value.
  /// If it is computed pointwise from memory alone, in how many terms; else 0.
  int recompute_cost = 0;

  /// Cheap values are computed again by every step that needs them, rather than stored.
  static constexpr int kMaxRecomputeCost = 48;
  bool is_cheap() const { return recompute_cost > 0 && recompute_cost <= kMaxRecomputeCost; }
  bool is_placeholder() const { return term.kind == Term::Kind::kAnchor && !anchor; }
  bool writes() const { return operand && operand->is_written(); }
};

struct Program {
  std::vector<Buffer> buffers{Buffer{.name = "scratch"}};
  std::vector<Instruction> instructions;
};

}  // namespace treadle
