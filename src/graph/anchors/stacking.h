// Brings together pieces of memory whose addresses are on the device, or hands them out.
#pragma once

#include "graph/step.h"
#include "support/format.h"

namespace treadle {

struct Stacking : Anchor {
  View pointers;  ///< One axis, int64. A null pointer stands for zeros.
  View pieces;    ///< Bytes, a row for each pointer. Rows start on 16 bytes.
  bool is_outward = false;

  std::string describe() const override {
    return format("{}stacking of {} pieces of {} bytes", is_outward ? "un" : "", pieces.dims[0], pieces.dims[1]);
  }
  std::vector<BufferId> reads() const override {
    return is_outward ? std::vector{pointers.buffer, pieces.buffer} : std::vector{pointers.buffer};
  }
  /// The pointers stand for the memory behind them, which keeps later reads through them in order.
  std::vector<BufferId> writes() const override { return {is_outward ? pointers.buffer : pieces.buffer}; }
};

}  // namespace treadle
