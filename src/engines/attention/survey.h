// The pass between the lists of a block map and the forward kernel: see kernels/attention/hopper/survey.cuh.
#pragma once

#include "engines/attention/forward_tiling.h"

namespace treadle::attention {

class SurveyPlan {
 public:
  SurveyPlan(const AttentionForward& anchor, const hopper::BlockLists& lists, const ForwardTiling& tiling,
             Scratch& scratch);

  /// Whether the forward kernel reads bits in place of the anchor's mask function and intervals.
  bool stores_masks() const { return mask_bits_.has_value(); }

  void fill(Binder& binder, hopper::Survey& member, int64_t forward_blocks) const;
  /// `arguments` are those of the forward kernel's ForwardLaunch.
  KernelCall call(const AttentionForward& anchor, Arguments arguments) const;

 private:
  hopper::BlockLists lists_;
  int rows_, keys_;
  int mask_batches_ = 1, key_blocks_;
  Address ranks_;
  std::optional<Address> mask_bits_;
};

}  // namespace treadle::attention
