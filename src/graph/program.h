// A graph lowered to primitives, in an order in which they can run.
#pragma once

#include <functional>

#include "graph/step.h"

namespace treadle {

struct Buffer {
  std::string_view name;
  int slot = Location::kWorkspace;
  int64_t bytes = 0;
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
  /// If a few terms compute it pointwise from memory alone, the instructions that do so, itself included; else empty.
  std::vector<int> recipe;

  /// Cheap values are computed again by every step that needs them, rather than stored.
  bool is_cheap() const { return !recipe.empty(); }
  AxisList axis_order() const { return layout.size() == dims.size() ? layout : row_major_order(rank_of(dims)); }
  bool is_placeholder() const { return term.kind == Term::Kind::kAnchor && !anchor; }
  bool is_pointwise() const {
    using enum Term::Kind;
    return term.kind == kRead || term.kind == kConstant || term.kind == kCast || term.kind == kApply ||
           term.kind == kGather;
  }
  bool writes() const { return operand && operand->is_written(); }
};

struct Program {
  std::vector<Buffer> buffers{Buffer{.name = "scratch"}};
  std::vector<Instruction> instructions;

  View allocate(Dtype dtype, const Dims& dims, const Dims& strides) {
    buffers.push_back({.name = "workspace", .bytes = bytes_of(dtype, span_of(dims, strides))});
    return {.buffer = static_cast<BufferId>(buffers.size() - 1),
            .dtype = dtype,
            .dims = dims,
            .strides = strides,
            .name = "workspace"};
  }
};

}  // namespace treadle
