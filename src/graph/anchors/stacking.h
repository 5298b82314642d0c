// Brings together pieces of memory whose addresses are on the device.
#pragma once

#include "graph/step.h"
#include "support/format.h"

namespace treadle {

struct Stacking : Anchor {
  View pointers;  ///< One axis, int64. A null pointer stands for zeros.
  View pieces;    ///< Bytes, a row for each pointer. Rows start on 16 bytes.

  std::string describe() const override {
    return format("stacking of {} pieces of {} bytes", pieces.dims[0], pieces.dims[1]);
  }
  std::vector<BufferId> reads() const override { return {pointers.buffer}; }
  std::vector<BufferId> writes() const override { return {pieces.buffer}; }
};

}  // namespace treadle
