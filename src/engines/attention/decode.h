// Plans kernels/attention/hopper/decode.cuh.
#pragma once

#include "engines/attention/forward_tiling.h"

namespace treadle::attention {

/// Nothing unless each head of keys has few rows of queries, and the kernel has all the options that they use.
std::optional<Candidate> decode_candidate(const AttentionForward& anchor, const Target& target);

}  // namespace treadle::attention
