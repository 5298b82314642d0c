// A graph through its life: its list of plans, those that were built, and the one that runs.
#pragma once

#include "plan/plan_list.h"
#include "plan/reshaped_plans.h"

namespace treadle {

struct Call {
  Context context;
  int64_t plan;
  Buffers buffers;
  std::vector<ShapeOverride> overrides;
};

class Planner {
 public:
  static constexpr int64_t kSelected = -1;

  explicit Planner(Graph described) : request_{std::make_shared<CheckedGraph>(std::move(described))} {}

  const CheckedGraph& source() const { return *request_.source; }
  const Placement& placement() const;
  const Filters& filters() const { return request_.filters; }

  // ---- These change the plan list, and need the planner to themselves. ----

  /// With no modes now or before, the list holds only what `add_plan` puts there.
  void place(Placement placement, std::vector<HeurMode_t> modes);
  void set_filters(Filters filters);
  void add_plan(const EngineSetting& setting);

  // ---- Safe from several threads. ----

  /// Throws before `place`.
  PlanList& list();
  /// 0 before `place`.
  int64_t plan_count() { return is_placed_ ? std::ssize(list().all()) : 0; }
  /// Throws, with the reasons, if there is no plan.
  void check_support();
  const Plan& plan(int64_t index);
  /// The plan that would run, if there is one.
  const Plan* selected_or_best();
  std::string explain();

  void build(int64_t index);
  /// If that is a vendor's plan and its library cannot build it, the first on the list that can be built.
  void build_preferring(int64_t index);
  void build_all();
  void compile_ahead();
  void warm_up(Context context);

  int64_t workspace_bytes(const Call& call);
  void execute(const Call& call);
  void autotune(const Call& call);
  bool is_tuned();
  /// The device that a call would run on.
  int device_for(Context context) const;

 private:
  std::shared_ptr<const Plan> listed(int64_t index);
  void build_and_keep(const std::shared_ptr<const Plan>& plan);
  /// False if it is a vendor's, and that fails.
  bool try_to_build(const std::shared_ptr<const Plan>& plan);
  /// In parallel. Returns those that could be built, and throws if none could.
  Plans build_each();
  [[noreturn]] void fail_to_build();

  PlanRequest request_;
  bool is_placed_ = false;

  std::mutex mutex_;
  std::atomic<bool> is_ranked_ = false;
  std::unique_ptr<PlanList> list_;
  /// A built plan outlives the list that it came from.
  Plans built_;
  std::map<std::string, std::string> build_failures_;  ///< By the plan's name.
  std::atomic<const Plan*> selected_ = nullptr, tuned_ = nullptr;

  ReshapedPlans reshaped_;
};

}  // namespace treadle
