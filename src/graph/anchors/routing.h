// Puts the choices of a mixture-of-experts layer in the order of their experts.
#pragma once

#include "graph/step.h"
#include "support/format.h"

namespace treadle {

/// A stable sort. A slot is one choice of one token, numbered token * top + choice; a row is its place after sorting.
/// Slots that name no expert come after the last offset. All views have one axis.
struct Routing : Anchor {
  View choices;  ///< The expert of each slot, int32 or int64.
  View weights;  ///< Of each slot.
  int64_t experts = 0, top = 0;

  // Packed; all int32 but the last.
  View offsets;      ///< The first row of each expert, and the end of the last.
  View slots;        ///< Of each row.
  View tokens;       ///< Of each row.
  View rows;         ///< Of each slot.
  View row_weights;  ///< fp32.

  std::string describe() const override {
    return format("routing of {} choices to {} experts", choices.dims[0], experts);
  }
  std::vector<BufferId> reads() const override { return {choices.buffer, weights.buffer}; }
  std::vector<BufferId> writes() const override {
    return {offsets.buffer, slots.buffer, tokens.buffer, rows.buffer, row_weights.buffer};
  }
};

}  // namespace treadle
