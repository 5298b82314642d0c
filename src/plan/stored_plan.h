// Built plans as bytes. docs/serialization.md gives the format.
#pragma once

#include "plan/planner.h"

namespace treadle {

/// The description, the filters, and the selected plan with its kernels.
std::string store_plan(Planner& planner);

/// Plans again for `placement`, and builds the stored plan, or the best one where that no longer exists. It compiles
/// only the kernels that have changed or are for another GPU.
std::unique_ptr<Planner> restore_plan(std::string_view bytes, Placement placement);

std::string target_to_json(const Target& target);
Target target_from_json(std::string_view text);

}  // namespace treadle
