// The pass that turns a block map into a list of steps for each tile of a kernel.
#pragma once

#include "engines/attention/hopper.h"

namespace treadle::attention {

class BlockListPlan {
 public:
  struct Shape {
    int queries, keys;  ///< Of a step: 64 or 128.
    bool is_for_keys = false;
    bool has_turns = false;  ///< And meetings.
  };

  /// Whether the lists of any shape can be numbered with 32 bits.
  static bool fits(const Attention& anchor);

  BlockListPlan(const Attention& anchor, Shape shape, Scratch& scratch);

  const hopper::BlockLists& sizes() const { return sizes_; }
  void fill(Binder& binder, hopper::BlockLists& member) const;
  KernelCall call(const Attention& anchor) const;

 private:
  Shape shape_;
  hopper::BlockLists sizes_;
  Address entries_, meetings_, turns_;
};

}  // namespace treadle::attention
