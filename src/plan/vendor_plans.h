// The plans that other libraries offer for a graph.
#pragma once

#include "plan/request.h"

namespace treadle {

/// The user's setting, or kOff where the request itself leaves no room for them.
VendorUse vendor_use_for(const PlanRequest& request);

/// Whether a library is likely to beat this plan of ours.
bool vendors_could_beat(const Plan& plan, const Filters& filters);

/// It asks a library, and so loads it, only when a call needs the answer. Safe from several threads.
class VendorPlans {
 public:
  explicit VendorPlans(PlanRequest request) : request_(std::move(request)) {}

  /// For the request's modes, and within its filters.
  Plans suggest();

  /// The engines of all the libraries are numbered from 0.
  int64_t engine_count();
  std::vector<KnobRange> knobs_of(int64_t engine);
  std::shared_ptr<const Plan> configure(EngineSetting setting);
  EngineSetting setting_of(const Plan& plan);

  /// Of the libraries that were asked so far.
  std::vector<std::string> refusals() const;

 private:
  struct Opened {
    const Vendor* vendor;
    std::unique_ptr<VendorGraph> graph;
    int64_t first_engine;
  };

  const std::vector<Opened>& opened();
  const Opened& owner_of(int64_t engine);
  std::shared_ptr<const Plan> plan_of(const Vendor& vendor, VendorCandidate offered) const;
  Plans suggest(const Opened& library);

  PlanRequest request_;
  mutable std::mutex mutex_;
  std::optional<std::vector<Opened>> opened_;
  int64_t engine_count_ = 0;
  std::vector<std::string> refusals_;
};

}  // namespace treadle
