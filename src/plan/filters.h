// What the user has asked of the plans.
#pragma once

#include "engines/engine.h"

namespace treadle {

/// In the name of a plan of several steps, it follows the name of a choice.
inline constexpr std::string_view kAtStep = "_at_step_";

struct Filters {
  Notes selected_numerical = 0;
  Notes deselected_numerical = 0;
  Notes selected_behavior = 0;
  Notes deselected_behavior = 0;
  std::vector<std::string> selected_names;
  std::vector<std::string> deselected_names;
  int64_t workspace_limit = INT64_MAX;
  int64_t shared_limit = INT64_MAX;

  bool allows_rounding() const;
  bool selects(std::string_view name) const;
  /// Why one way of running a step is not wanted; empty if it is.
  std::string objection(std::string_view name, const Candidate& candidate) const;
  /// The same for a whole plan.
  std::string objection(Notes numerical, Notes behavior, int64_t workspace_bytes) const;
};

}  // namespace treadle
