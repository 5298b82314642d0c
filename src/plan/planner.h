// A graph through its life: its ranked plans, those that were built, and the one that runs.
#pragma once

#include "plan/reshaped_plans.h"

namespace treadle {

/// Where plans are meant to run.
struct Placement {
  Target target;
  int device = kCurrentDevice;  ///< Resolved, or kCurrentDevice if there was no device.
  int sm_limit = 0;
};

struct Call {
  Context context;
  int64_t plan;
  Buffers buffers;
  std::vector<ShapeOverride> overrides;
};

class Planner {
 public:
  static constexpr int64_t kSelected = -1;

  /// A plan's place among those that one engine leads.
  struct Configuration {
    int64_t engine, index;
  };

  explicit Planner(Graph described) : source_(std::make_shared<CheckedGraph>(std::move(described))) {}

  const CheckedGraph& source() const { return *source_; }
  const Placement& placement() const;
  const Filters& filters() const { return filters_; }

  // ---- These change the plan list, and need the planner to themselves. ----

  /// Unless `lists_all`, the list holds only what `add_plan` puts there.
  void place(Placement placement, bool lists_all);
  void set_filters(Filters filters);
  void add_plan(Configuration configuration);

  // ---- Safe from several threads. ----

  /// Empty before `place`.
  const Plans& plans();
  /// Throws, with the reasons, if there is no plan.
  void check_support();
  const Plan& plan(int64_t index);
  /// The plan that would run, if there is one.
  const Plan* selected_or_best();
  int64_t index_of(const Plan& plan);

  std::vector<int64_t> configuration_counts();
  Configuration configuration_of(const Plan& plan);

  void build(int64_t index);
  void build_all();
  void warm_up(Context context);

  int64_t workspace_bytes(const Call& call);
  void execute(const Call& call);
  void autotune(const Call& call);
  bool is_tuned() const { return tuned_ != nullptr && tuned_ == selected_; }
  /// The device that a call would run on.
  int device_for(Context context) const;

 private:
  void rank();
  void build_and_keep(const std::shared_ptr<const Plan>& plan);
  const std::shared_ptr<const Plan>& listed(int64_t index);

  std::shared_ptr<const CheckedGraph> source_;
  std::optional<Placement> placement_;
  Filters filters_;
  bool lists_all_ = false;
  std::vector<std::string> added_names_;

  std::mutex mutex_;
  std::atomic<bool> is_ranked_ = false;
  Plans listed_;
  /// All that pass the filters, by engine and then by name, which does not depend on the cost model.
  std::vector<Plans> by_engine_;
  std::string why_none_;
  /// A built plan outlives the list that it came from.
  Plans built_;
  std::atomic<const Plan*> selected_ = nullptr, tuned_ = nullptr;

  ReshapedPlans reshaped_;
  std::atomic<int64_t> largest_reported_workspace_ = 0;
};

}  // namespace treadle
