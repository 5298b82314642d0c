// Decides which instructions run together.
#pragma once

#include "graph/program.h"

namespace treadle {

/// How much company an instruction may have. Each level allows less than the one before.
enum class Fusion : uint8_t {
  kFull,
  kPlainEpilogue,  ///< An anchor takes only pointwise work.
  kSimplest,       ///< See Step.
  kNone,
};

struct Partition {
  static constexpr int kNoStep = -1;

  struct Group {
    Dims dims;
    AxisSet row_axes = 0;
    Block block;
    std::vector<int> members;
  };

  /// In an order in which they can run.
  std::vector<Group> groups;
  /// For each instruction. Dead ones have none, and neither have those that each user computes for itself.
  std::vector<int> step;
  /// For each instruction, the axes of its step that were reduced on the way to it.
  std::vector<AxisSet> reduced_axes;
  /// For each instruction, the step that stores it to its home.
  std::vector<int> stored_by;
};

/// Greedy, in one pass: an instruction joins the last step that it depends on, if it fits there.
Partition partition(const Program& program, const std::vector<Fusion>& limits);

}  // namespace treadle
