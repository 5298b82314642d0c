// Everything that decides a graph's list of plans.
#pragma once

#include "plan/plan.h"

namespace treadle {

/// Where plans are meant to run.
struct Placement {
  Target target;
  int device = kCurrentDevice;  ///< Resolved, or kCurrentDevice if there was no device.
  int sm_limit = 0;
};

struct PlanRequest {
  std::shared_ptr<const CheckedGraph> source;
  Placement placement;
  Filters filters;
  /// With none, the list holds only the plans that were added.
  std::vector<HeurMode_t> modes;
  Plans added;
};

}  // namespace treadle
