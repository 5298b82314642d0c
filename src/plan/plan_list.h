// A graph's plans in their order: ours, then the vendors', then those that the user added.
#pragma once

#include "plan/vendor_plans.h"

namespace treadle {

/// The vendors are asked only if they could come first, or when a call looks beyond our own plans. Safe from several
/// threads, except for `add`.
class PlanList {
 public:
  explicit PlanList(PlanRequest request);

  const Plans& all();
  /// Null if there is none.
  std::shared_ptr<const Plan> at(int64_t index);
  /// Of the plan with this name, or -1.
  int64_t index_of(std::string_view name);
  std::string why_empty() const;
  /// The first plan, if it is there because it won an autotuning.
  const Plan* tuned() const { return tuned_; }
  /// Lines for explain().
  std::vector<std::string> remarks() const;

  /// Our engines that lead a plan come first, and then the vendors'.
  int64_t engine_count();
  /// A vendor's engine counts only the one with its default knobs.
  std::vector<int64_t> configuration_counts();
  std::vector<KnobRange> knobs_of(int64_t engine);
  EngineSetting setting_of(const Plan& plan);
  std::shared_ptr<const Plan> add(const EngineSetting& setting);

 private:
  Plans rank_ours();
  void group_by_engine(const Plans& ours);
  bool is_vendor_engine(int64_t engine);

  PlanRequest request_;
  VendorPlans vendors_;
  /// The start of `all_`, which is made later.
  Plans leading_;
  bool has_vendor_plans_ = false;
  Plans added_;
  std::once_flag completed_;
  Plans all_;
  /// Ours, by engine and then by name, which does not depend on the cost model.
  std::vector<Plans> by_engine_;
  std::string why_none_ = "none was asked for; call create_execution_plans";
  std::string tuning_remark_;
  const Plan* tuned_ = nullptr;
};

}  // namespace treadle
