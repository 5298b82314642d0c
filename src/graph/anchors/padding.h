// Fills the tokens of a ragged tensor that are in no sequence. It may fill the others too, so it runs first.
#pragma once

#include "graph/anchors/attention.h"
#include "support/format.h"

namespace treadle {

struct PaddingFill : Anchor {
  TokenTensor tensor;
  SequenceLengths lengths;
  int64_t tokens = 0;  ///< That the tensor has room for.
  uint32_t bits = 0;   ///< Of the value. Only an fp32 tensor has other bits than 0.

  std::string describe() const override { return format("filling of the padding among {} tokens", tokens); }
  std::vector<BufferId> reads() const override {
    const BufferId offsets = tensor.offsets.value().buffer;
    return {offsets, lengths.values ? lengths.values->buffer : offsets};
  }
  std::vector<BufferId> writes() const override { return {tensor.view.buffer}; }
};

}  // namespace treadle
