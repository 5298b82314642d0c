// Reductions whose fastest axis is too short or odd for vectors, though it has them together with the next axis: 35
// channels in NHWC, or 7 x 7 pixels in NCHW. A first pass keeps both axes, as one, and reduces the outer ones alone.
#pragma once

#include <optional>

#include "engines/map/teams.h"

namespace treadle::map {

struct Fold {
  /// The kernel's, perhaps with an axis split. What the body reads along just one of the two axes comes from tables.
  Expression body, tail;
  AxisSet reduced, outer;  ///< The axes of the whole reduction, and those of its first pass.
  std::optional<Expression> tabulation;
};

/// Nothing if that would not pay. The tables are allocated in `launches`.
std::optional<Fold> fold(const TeamKernel& kernel, const Target& target, Launches& launches);

}  // namespace treadle::map
