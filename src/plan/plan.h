// One choice for each step of a schedule.
#pragma once

#include <atomic>
#include <mutex>

#include "plan/workspace.h"
#include "runtime/executable.h"

namespace treadle {

/// The addresses of one execution.
struct Buffers {
  std::span<void* const> slots;
  void* workspace = nullptr;
  const int64_t* bytes = nullptr;  ///< Optional: of each slot and then the workspace, negative where unknown.
};

class Plan {
 public:
  /// `lead` is the step that tells this plan from the others, and names it.
  Plan(std::shared_ptr<const Schedule> schedule, std::vector<const Choice*> choices, size_t lead);

  const Schedule& schedule() const { return *schedule_; }
  const std::vector<const Choice*>& choices() const { return choices_; }
  size_t lead() const { return lead_; }
  const std::string& name() const { return name_; }
  Notes numerical_notes() const { return notes_; }
  int64_t workspace_bytes() const { return layout_.bytes; }
  bool is_vendors() const { return schedule_->vendor_setting.has_value(); }
  /// Why it is not wanted; empty if it is.
  std::string objection(const Filters& filters) const;

  /// What each step would do.
  std::vector<std::vector<Action>> actions() const;

  /// Compiles on the first call. Safe from several threads. If it `looks_ahead` and lacks a kernel, the
  /// spare cores meanwhile compile those of the runners-up, which other sizes are likely to choose.
  const Executable& build(bool looks_ahead = false) const;
  /// Null until it is built.
  const Executable* executable() const { return built_.load(std::memory_order_acquire); }

  /// Throws unless the plan is built and suits the context, whose device is resolved, and the buffers.
  void check(Context context, const Buffers& buffers) const;
  /// Launches nothing unless `check` passes.
  void execute(Context context, const Buffers& buffers) const;

 private:
  std::vector<Action> actions_of(const Choice& choice) const;
  std::vector<KernelSource> missing_runners_up(int64_t most) const;
  void check_buffers(const Executable& executable, const Buffers& buffers) const;

  std::shared_ptr<const Schedule> schedule_;
  std::vector<const Choice*> choices_;
  size_t lead_;
  std::string name_;
  Notes notes_ = 0;
  WorkspaceLayout layout_;
  mutable std::mutex build_mutex_;
  mutable std::unique_ptr<Executable> executable_;
  mutable std::atomic<const Executable*> built_ = nullptr;
  mutable std::atomic<int> checked_device_ = kCurrentDevice;
};

using Plans = std::vector<std::shared_ptr<const Plan>>;

/// The fastest choice for every step, then plans that differ from that in one step, the costliest steps first.
Plans enumerate_plans(const std::shared_ptr<const Schedule>& schedule);

}  // namespace treadle
