// The kernels of kernels/attention/portable. They take the schedules, the workspace and the passes that the Hopper
// engines plan, with these tiles in place of Hopper's.
#pragma once

#include "engines/attention/hopper.h"
#include "engines/portable.h"

namespace treadle::attention {

struct PortableTile {
  int queries, keys, features, value_features;
  int blocks_per_sm = 1;
  bool has_bias = false;        ///< Forward: it passes through shared memory.
  int query_stages = 1;         ///< Backward.
  bool has_two_passes = false;  ///< Backward: one for dK and dQ, and one for dV.

  int forward_bytes() const;
  int backward_bytes() const;
};

/// With at most `rows` rows.
PortableTile portable_forward_tile(const AttentionForward& anchor, int rows, const Target& target);
/// Nothing if shared memory holds none.
std::optional<PortableTile> portable_backward_tile(const AttentionBackward& anchor, const Target& target);

/// The kernels copy Q, K and V in vectors, with no tensor map.
void bind_for_copies(Binder& binder, device::Problem& params, const Attention& anchor);

}  // namespace treadle::attention
