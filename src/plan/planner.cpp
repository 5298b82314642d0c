#include "plan/planner.h"

#include <algorithm>
#include <cmath>

#include "plan/explain.h"
#include "support/error.h"
#include "support/log.h"
#include "support/parallel.h"

namespace treadle {

const Placement& Planner::placement() const {
  if (!placement_)
    fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED, "graph '{}' has no plans yet; call create_execution_plans first",
         source_->graph.name);
  return *placement_;
}

void Planner::place(Placement placement, bool lists_all) {
  if (placement.sm_limit > 0) placement.target.sm_count = std::min(placement.target.sm_count, placement.sm_limit);
  placement_ = std::move(placement);
  lists_all_ |= lists_all;
  is_ranked_ = false;
}

void Planner::set_filters(Filters filters) {
  filters_ = std::move(filters);
  is_ranked_ = false;
}

void Planner::add_plan(Configuration configuration) {
  const auto [engine, index] = configuration;
  const std::vector<int64_t> counts = configuration_counts();
  if (engine < 0 || engine >= std::ssize(counts) || index < 0 || index >= counts[engine]) {
    fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED,
         "there is no configuration {} of engine {}; the engines of this graph have {} configurations", index, engine,
         counts);
  }
  listed_.push_back(by_engine_[engine][index]);
  added_names_.push_back(listed_.back()->name());
}

void Planner::rank() {
  const ProfilerRange range("treadle: plan");
  const Target& target = placement().target;
  Plans ranked;
  try {
    ranked = enumerate_plans(make_schedule(source_, target, filters_));
  } catch (const Error& error) {
    if (error.status() != Status::GRAPH_NOT_SUPPORTED) throw;
    why_none_ = error.what();
  }
  std::erase_if(ranked, [&](const auto& plan) {
    std::string objection =
        filters_.objection(plan->numerical_notes(), behavior_notes_on(target), plan->workspace_bytes());
    const auto is_selected = [&](const Choice* choice) { return filters_.selects(choice->name); };
    if (!filters_.selected_names.empty() && std::ranges::none_of(plan->choices(), is_selected))
      objection = format("no engine whose name contains '{}' takes a step", join(filters_.selected_names, "' or '"));
    if (!objection.empty()) why_none_ = format("every plan is filtered out, {} because {}", plan->name(), objection);
    return !objection.empty();
  });
  if (!ranked.empty()) why_none_ = "none was asked for; call create_execution_plans";

  reshaped_.clear();
  by_engine_.clear();
  for (const Engine* engine : all_engines()) {
    Plans led;
    std::ranges::copy_if(ranked, std::back_inserter(led), [&](const auto& plan) {
      return plan->choices().empty() ? engine == all_engines().front()
                                     : plan->choices()[plan->lead()]->engine == engine;
    });
    std::ranges::sort(led, {}, &Plan::name);
    if (!led.empty()) by_engine_.push_back(std::move(led));
  }
  listed_ = lists_all_ ? ranked : Plans();
  for (const std::string& name : added_names_) {
    if (const auto added = std::ranges::find(ranked, name, &Plan::name); added != ranked.end())
      listed_.push_back(*added);
  }
}

const Plans& Planner::plans() {
  if (placement_ && !is_ranked_.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex_);
    if (!is_ranked_) rank();
    is_ranked_ = true;
  }
  return listed_;
}

void Planner::check_support() {
  placement();
  if (plans().empty()) fail(Status::GRAPH_NOT_SUPPORTED, "graph '{}' has no plan: {}", source_->graph.name, why_none_);
}

const std::shared_ptr<const Plan>& Planner::listed(int64_t index) {
  check_support();
  if (index < 0 || index >= std::ssize(listed_)) {
    fail(Status::GRAPH_EXECUTION_FAILED, "there is no plan {}: graph '{}' has {}", index, source_->graph.name,
         listed_.size());
  }
  return listed_[index];
}

const Plan& Planner::plan(int64_t index) {
  if (index != kSelected) return *listed(index);
  const Plan* selected = selected_.load(std::memory_order_acquire);
  return selected != nullptr ? *selected : *listed(0);
}

const Plan* Planner::selected_or_best() {
  return selected_ != nullptr || !plans().empty() ? &plan(kSelected) : nullptr;
}

int64_t Planner::index_of(const Plan& plan) {
  const auto found = std::ranges::find(plans(), plan.name(), &Plan::name);
  return found == listed_.end() ? kSelected : found - listed_.begin();
}

std::vector<int64_t> Planner::configuration_counts() {
  placement();
  plans();
  std::vector<int64_t> counts;
  counts.reserve(by_engine_.size());
  for (const Plans& led : by_engine_) counts.push_back(std::ssize(led));
  return counts;
}

Planner::Configuration Planner::configuration_of(const Plan& plan) {
  plans();
  for (const Plans& led : by_engine_) {
    const auto found = std::ranges::find(led, plan.name(), &Plan::name);
    if (found != led.end()) return {&led - by_engine_.data(), found - led.begin()};
  }
  return {-1, -1};
}

void Planner::build_and_keep(const std::shared_ptr<const Plan>& plan) {
  const Executable& executable = plan->build();
  const int device = placement().device;
  if (device >= 0 && arch_of(device) == placement().target.device_arch()) executable.load(device);
  TREADLE_LOG("built {}", explain(*plan));
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(built_, plan) == built_.end()) built_.push_back(plan);
}

void Planner::build(int64_t index) {
  // A plan that was built before the list changed may no longer be on it.
  const auto& chosen = listed(index != kSelected ? index : std::max<int64_t>(index_of(plan(kSelected)), 0));
  build_and_keep(chosen);
  selected_ = chosen.get();
}

void Planner::build_all() {
  check_support();
  parallel_for(std::ssize(listed_), 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) build_and_keep(listed_[index]);
  });
  selected_ = listed_.front().get();
}

int Planner::device_for(Context context) const {
  if (context.device == kCurrentDevice && !placement().target.is_gpu()) return kCpuDevice;
  return resolve_device(context.device);
}

void Planner::warm_up(Context context) {
  const int device = device_for(context);
  const std::scoped_lock lock(mutex_);
  for (const auto& plan : built_) plan->build().load(device);
}

int64_t Planner::workspace_bytes(const Call& call) {
  if (call.overrides.empty()) return plan(call.plan).workspace_bytes();
  const int64_t bytes = reshaped_.get(plan(call.plan), filters_, call.overrides)->workspace_bytes();
  for (int64_t known = 0; known < bytes && !largest_reported_workspace_.compare_exchange_weak(known, bytes);) {
  }
  return bytes;
}

void Planner::execute(const Call& call) {
  const Plan& model = plan(call.plan);
  const Context context{device_for(call.context), call.context.stream};
  if (call.overrides.empty()) return model.execute(context, call.buffers);

  const auto reshaped = reshaped_.get(model, filters_, call.overrides);
  const bool size_is_known = call.buffers.bytes != nullptr && call.buffers.bytes[call.buffers.slots.size()] >= 0;
  const int64_t reported = std::max<int64_t>(model.workspace_bytes(), largest_reported_workspace_);
  if (!size_is_known && reshaped->workspace_bytes() > reported) {
    fail(Status::INVALID_VARIANT_PACK,
         "these shapes need {} bytes of workspace, but no more than {} were asked for; pass the "
         "overrides to get_workspace_size",
         reshaped->workspace_bytes(), reported);
  }
  reshaped->execute(context, call.buffers);
}

void Planner::autotune(const Call& call) {
  constexpr int kRuns = 7;
  const Context context{device_for(call.context), call.context.stream};
  double best = INFINITY;
  for (const auto& plan : plans()) {
    if (plan->executable() == nullptr) continue;
    for (int run = 0; run < kRuns; ++run) {
      const double microseconds = time_microseconds(context, [&] { plan->execute(context, call.buffers); });
      if (microseconds < best) tuned_ = selected_ = plan.get();
      best = std::min(best, microseconds);
    }
  }
  if (best == INFINITY)
    fail(Status::GRAPH_EXECUTION_FAILED, "graph '{}' has no built plan to time; call build_plans first",
         source_->graph.name);
}

}  // namespace treadle
