#include "plan/tunings.h"

#include "graph/description.h"
#include "jit/nvrtc.h"
#include "plan/vendor_plans.h"
#include "runtime/driver.h"
#include "support/hash.h"

namespace treadle {
namespace {

// Some thousands of records.
constexpr int64_t kLimitBytes = 1 << 20;

/// A winner among some plans says nothing of the others, so all that narrows the list is part of the key.
std::string tuning_key(const PlanRequest& request) {
  const Filters& filters = request.filters;
  Hasher narrowing;
  narrowing.add(filters.selected_numerical).add(filters.deselected_numerical).add(filters.allows_rounding());
  narrowing.add(filters.selected_behavior).add(filters.deselected_behavior);
  narrowing.add(filters.selected_names).add(filters.deselected_names);
  narrowing.add(filters.workspace_limit).add(filters.shared_limit).add(vendor_use_for(request) == VendorUse::kOff);
  const Target& target = request.placement.target;
  return format("graph {:016x}, filters {:016x}, {}, sm_{}, {} SMs", key_of(request.source->graph), narrowing.value(),
                target.name, target.arch, target.sm_count);
}

/// A vendor's version counts only for its own plans, as asking for it loads the library.
std::string versions_behind(std::string_view plan, const Target& target) {
  std::string versions = "treadle " TREADLE_VERSION;
  if (target.is_gpu())
    versions += format(", driver {}, NVRTC {}", driver().version, nvrtc_library() ? nvrtc_version() : "absent");
  if (const Vendor* vendor = vendor_of_plan(plan))
    versions += format(", {} {}", vendor->engine.name, vendor->library().version);
  return versions;
}

}  // namespace

FileStore tuning_store() {
  return {.directory = environment("TREADLE_TUNING_DIR").value_or(cache_directory() / "tunings"),
          .prefix = "treadle-tuning-",
          .format = {"result of autotuning", "TRDLTUNE", 1},
          .limit_bytes = kLimitBytes};
}

Tuning find_tuning(const PlanRequest& request) {
  const std::vector<std::string> fields = tuning_store().find(tuning_key(request));
  if (fields.size() < 2) return {};
  const std::string &winner = fields[0], &versions = fields[1];
  const std::string now = versions_behind(winner, request.placement.target);
  if (versions != now) return {.remark = format("not tuned: {} won with {}, but this is {}", winner, versions, now)};
  return {winner, format("tuned: {} won an earlier autotuning", winner)};
}

void store_tuning(const PlanRequest& request, const Plan& winner) {
  tuning_store().insert(tuning_key(request), {winner.name(), versions_behind(winner.name(), request.placement.target)});
}

}  // namespace treadle
