// Numbers the runs of tokens in packed sequences, so that a grid follows the sum of the lengths and not
// the longest. The runs of sequence n are numbered from n + its first token / the run's size, which needs no sum over
// the sequences before it. Such a number is a slot. There are sequences + tokens / size of them, and some stay empty.
#pragma once

#include "primitives/threads.cuh"

namespace treadle::kernels {

struct PackedRuns {
  int size;

  struct Place {
    int sequence;
    int run;  ///< Negative, or past the sequence's end, if the slot is empty.
  };

  TREADLE_DEVICE int first_slot(int sequence, int start) const { return sequence + start / size; }

  /// A search in which each lane of a warp tries one sequence.
  template <class Start>
  TREADLE_DEVICE Place locate(int slot, int sequences, Start start_of) const {
    int sequence = 0;
    for (int left = sequences; left > 1;) {
      const int step = ceil_div(left, kWarpThreads);
      const int tried = sequence + min(ptx::lane_index() * step, left - 1);
      const bool is_before = first_slot(tried, start_of(tried)) <= slot;
      const int passed = max(ptx::popc(ptx::ballot(is_before && ptx::lane_index() * step < left)) - 1, 0) * step;
      sequence += passed;
      left = min(step, left - passed);
    }
    return {sequence, slot - first_slot(sequence, start_of(sequence))};
  }
};

}  // namespace treadle::kernels
