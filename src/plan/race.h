// Times plans against each other.
#pragma once

#include "plan/plan.h"

namespace treadle {

/// The fastest of some built plans, or of nearly equal ones the first. Inputs keep their contents, even those that an
/// output shares. Null if none runs, which only a vendor's may fail to do.
const Plan* fastest_of(const Plans& plans, Context context, const Buffers& buffers);

}  // namespace treadle
