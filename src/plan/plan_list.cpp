#include "plan/plan_list.h"

#include <algorithm>

#include "plan/tunings.h"
#include "support/error.h"
#include "support/log.h"

namespace treadle {

PlanList::PlanList(PlanRequest request) : request_(std::move(request)), vendors_(request_) {
  const ProfilerRange range("treadle: plan");
  const Plans ours = rank_ours();
  group_by_engine(ours);
  for (const auto& plan : request_.added) {
    if (plan->is_vendors()) {
      if (plan->objection(request_.filters).empty()) added_.push_back(plan);
    } else if (const auto found = std::ranges::find(ours, plan->name(), &Plan::name); found != ours.end()) {
      added_.push_back(*found);
    }
  }
  if (request_.modes.empty()) return;

  leading_ = ours;
  const Tuning tuning = find_tuning(request_);
  tuning_remark_ = tuning.remark;
  const bool vendors_lead = ours.empty() || (vendor_use_for(request_) == VendorUse::kRanked &&
                                             vendors_could_beat(*ours.front(), request_.filters));
  has_vendor_plans_ = vendors_lead || vendor_of_plan(tuning.winner) != nullptr;
  if (has_vendor_plans_) {
    const Plans theirs = vendors_.suggest();
    leading_.insert(vendors_lead ? leading_.begin() : leading_.end(), theirs.begin(), theirs.end());
  }
  if (const auto winner = std::ranges::find(leading_, tuning.winner, &Plan::name); winner != leading_.end()) {
    tuned_ = winner->get();
    std::rotate(leading_.begin(), winner, winner + 1);
  }
}

Plans PlanList::rank_ours() {
  Plans ranked;
  try {
    Filters filters = request_.filters;
    // That engine has a block for each tile, so it would not leave the other SMs alone as the main matmul does.
    if (request_.placement.sm_limit > 0 && filters.selected_names.empty())
      filters.deselected_names.emplace_back("small_matmul");
    ranked = enumerate_plans(make_schedule(request_.source, request_.placement.target, filters));
  } catch (const Error& error) {
    if (error.status() != Status::GRAPH_NOT_SUPPORTED) throw;
    why_none_ = error.what();
  }
  std::string last_objection;
  const size_t dropped = std::erase_if(ranked, [&](const auto& plan) {
    const std::string objection = plan->objection(request_.filters);
    if (!objection.empty()) last_objection = format("{} because {}", plan->name(), objection);
    return !objection.empty();
  });
  if (dropped > 0 && ranked.empty()) why_none_ = format("every plan is filtered out, {}", last_objection);
  return ranked;
}

void PlanList::group_by_engine(const Plans& ours) {
  for (const Engine* engine : all_engines()) {
    Plans led;
    std::ranges::copy_if(ours, std::back_inserter(led), [&](const auto& plan) {
      return plan->choices().empty() ? engine == all_engines().front()
                                     : plan->choices()[plan->lead()]->engine == engine;
    });
    std::ranges::sort(led, {}, &Plan::name);
    if (!led.empty()) by_engine_.push_back(std::move(led));
  }
}

const Plans& PlanList::all() {
  std::call_once(completed_, [&] {
    const Plans theirs = has_vendor_plans_ ? Plans() : vendors_.suggest();
    for (const Plans* part : std::initializer_list<const Plans*>{&leading_, &theirs, &added_})
      all_.insert(all_.end(), part->begin(), part->end());
  });
  return all_;
}

std::shared_ptr<const Plan> PlanList::at(int64_t index) {
  if (index < 0) return nullptr;
  if (index < std::ssize(leading_)) return leading_[index];
  return index < std::ssize(all()) ? all_[index] : nullptr;
}

int64_t PlanList::index_of(std::string_view name) {
  const bool may_be_later = vendor_of_plan(name) != nullptr || request_.modes.empty();
  const Plans& plans = may_be_later ? all() : leading_;
  const auto found = std::ranges::find(plans, name, &Plan::name);
  return found == plans.end() ? -1 : found - plans.begin();
}

std::string PlanList::why_empty() const {
  std::vector<std::string> reasons = vendors_.refusals();
  reasons.insert(reasons.begin(), why_none_);
  return join(reasons, "; ");
}

std::vector<std::string> PlanList::remarks() const {
  std::vector<std::string> lines = vendors_.refusals();
  if (!tuning_remark_.empty()) lines.push_back(tuning_remark_);
  return lines;
}

int64_t PlanList::engine_count() { return std::ssize(by_engine_) + vendors_.engine_count(); }

std::vector<int64_t> PlanList::configuration_counts() {
  std::vector<int64_t> counts(engine_count(), 1);
  std::ranges::transform(by_engine_, counts.begin(), std::ranges::ssize);
  return counts;
}

bool PlanList::is_vendor_engine(int64_t engine) { return engine >= std::ssize(by_engine_) && engine < engine_count(); }

std::vector<KnobRange> PlanList::knobs_of(int64_t engine) {
  if (is_vendor_engine(engine)) return vendors_.knobs_of(engine - std::ssize(by_engine_));
  if (engine < 0 || engine >= std::ssize(by_engine_))
    fail(Status::INVALID_VALUE, "there is no engine {}; the graph has {}", engine, engine_count());
  return {{KnobType_t::KERNEL_CFG, 0, std::ssize(by_engine_[engine]) - 1, 1}};
}

EngineSetting PlanList::setting_of(const Plan& plan) {
  if (plan.is_vendors()) {
    EngineSetting setting = vendors_.setting_of(plan);
    if (setting.engine >= 0) setting.engine += std::ssize(by_engine_);
    return setting;
  }
  for (const Plans& led : by_engine_) {
    const auto found = std::ranges::find(led, plan.name(), &Plan::name);
    if (found != led.end()) return {&led - by_engine_.data(), {{KnobType_t::KERNEL_CFG, found - led.begin()}}};
  }
  return {};
}

std::shared_ptr<const Plan> PlanList::add(const EngineSetting& setting) {
  all();
  const int64_t engine = setting.engine, ours = std::ssize(by_engine_), index = setting.configuration();
  if (is_vendor_engine(engine)) return all_.emplace_back(vendors_.configure({engine - ours, setting.knobs}));
  if (engine < 0 || engine >= ours || index < 0 || index >= std::ssize(by_engine_[engine])) {
    fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED,
         "there is no configuration {} of engine {}; the graph has {} engines, and get_knobs_for_engine tells their "
         "configurations",
         index, engine, engine_count());
  }
  return all_.emplace_back(by_engine_[engine][index]);
}

}  // namespace treadle
