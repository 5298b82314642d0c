#include "plan/planner.h"
#include "graph/ops/normalization.h"

#include <algorithm>

#include "graph/node_reader.h"
#include "plan/explain.h"
#include "plan/race.h"
#include "plan/tunings.h"
#include "runtime/stream_memory.h"
#include "support/error.h"
#include "support/log.h"
#include "support/parallel.h"
#include "support/system.h"

namespace treadle {

const Placement& Planner::placement() const {
  if (!is_placed_)
    fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED, "graph '{}' has no plans yet; call create_execution_plans first",
         source().graph.name);
  return request_.placement;
}

void Planner::place(Placement placement, std::vector<HeurMode_t> modes) {
  if (placement.sm_limit > 0) placement.target.sm_count = std::min(placement.target.sm_count, placement.sm_limit);
  request_.placement = std::move(placement);
  if (!modes.empty()) request_.modes = std::move(modes);
  is_placed_ = true;
  is_ranked_ = false;
}

void Planner::set_filters(Filters filters) {
  request_.filters = std::move(filters);
  is_ranked_ = false;
}

void Planner::add_plan(const EngineSetting& setting) { request_.added.push_back(list().add(setting)); }

PlanList& Planner::list() {
  placement();
  if (!is_ranked_.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex_);
    if (!is_ranked_) {
      reshaped_.clear();
      list_ = std::make_unique<PlanList>(request_);
    }
    is_ranked_ = true;
  }
  return *list_;
}

void Planner::check_support() {
  if (list().at(0) == nullptr)
    fail(Status::GRAPH_NOT_SUPPORTED, "graph '{}' has no plan: {}", source().graph.name, list().why_empty());
}

std::shared_ptr<const Plan> Planner::listed(int64_t index) {
  check_support();
  if (auto plan = list().at(index)) return plan;
  fail(Status::GRAPH_EXECUTION_FAILED, "there is no plan {}: graph '{}' has {}", index, source().graph.name,
       plan_count());
}

const Plan& Planner::plan(int64_t index) {
  if (index != kSelected) return *listed(index);
  const Plan* selected = selected_.load(std::memory_order_acquire);
  return selected != nullptr ? *selected : *listed(0);
}

const Plan* Planner::selected_or_best() {
  return selected_ != nullptr || (is_placed_ && list().at(0) != nullptr) ? &plan(kSelected) : nullptr;
}

std::string Planner::explain() {
  std::string text = treadle::explain(plan(kSelected));
  for (const std::string& remark : list().remarks()) text += remark + '\n';
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, failure] : build_failures_) text += format("{} could not be built: {}\n", name, failure);
  return text;
}

void Planner::build_and_keep(const std::shared_ptr<const Plan>& plan) {
  const Executable& executable = plan->build();
  const int device = placement().device;
  if (device >= 0 && arch_of(device) == placement().target.device_arch()) executable.load(device);
  TREADLE_LOG("built {}", treadle::explain(*plan));
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(built_, plan) == built_.end()) built_.push_back(plan);
}

bool Planner::try_to_build(const std::shared_ptr<const Plan>& plan) {
  try {
    build_and_keep(plan);
    return true;
  } catch (const Error& error) {
    if (!plan->is_vendors()) throw;
    TREADLE_LOG("{} could not be built: {}", plan->name(), error.what());
    const std::scoped_lock lock(mutex_);
    build_failures_[plan->name()] = error.what();
    return false;
  }
}

void Planner::fail_to_build() {
  const std::scoped_lock lock(mutex_);
  const auto& [name, failure] = *build_failures_.begin();
  fail(Status::GRAPH_EXECUTION_PLAN_CREATION_FAILED, "no plan of graph '{}' could be built; {}: {}",
       source().graph.name, name, failure);
}

void Planner::build(int64_t index) {
  // A plan that was built before the list changed may no longer be on it.
  if (index == kSelected) return build_preferring(std::max<int64_t>(list().index_of(plan(kSelected).name()), 0));
  const auto chosen = listed(index);
  build_and_keep(chosen);
  selected_ = chosen.get();
}

void Planner::build_preferring(int64_t index) {
  auto chosen = listed(index);
  for (int64_t next = 0; !try_to_build(chosen);) {
    if (next == index) ++next;
    chosen = list().at(next++);
    if (chosen == nullptr) fail_to_build();
  }
  selected_ = chosen.get();
}

Plans Planner::build_each() {
  check_support();
  Plans plans = list().all();
  parallel_for(std::ssize(plans), 1, [&](int64_t begin, int64_t end) {
    for (auto& plan : std::span(plans).subspan(begin, end - begin)) {
      if (!try_to_build(plan)) plan = nullptr;
    }
  });
  std::erase(plans, nullptr);
  if (plans.empty()) fail_to_build();
  return plans;
}

void Planner::build_all() { selected_ = build_each().front().get(); }

int Planner::device_for(Context context) const {
  if (context.device == kCurrentDevice && !placement().target.is_gpu()) return kCpuDevice;
  return resolve_device(context.device);
}

void Planner::compile_ahead() {
  if (const auto best = listed(0); !best->is_vendors())
    best->build(environment_number("TREADLE_COMPILE_AHEAD", 1) != 0);
}

void Planner::warm_up(Context context) {
  const int device = device_for(context);
  const std::scoped_lock lock(mutex_);
  for (const auto& plan : built_) plan->build().load(device);
}

int64_t Planner::workspace_bytes(const Call& call) {
  if (call.overrides.empty()) return plan(call.plan).workspace_bytes();
  const auto reshaped = reshaped_.get(plan(call.plan), filters(), call.overrides);
  reshaped->is_workspace_reported = true;
  return reshaped->plan->workspace_bytes();
}

void Planner::execute(const Call& call) {
  const Plan& model = plan(call.plan);
  const Context context{device_for(call.context), call.context.stream};
  if (call.overrides.empty()) return model.execute(context, call.buffers);

  const auto found = reshaped_.get(model, filters(), call.overrides);
  const Plan& reshaped = *found->plan;
  const size_t slots = call.buffers.slots.size();
  const int64_t given = call.buffers.bytes != nullptr && call.buffers.bytes[slots] >= 0
                            ? call.buffers.bytes[slots]
                            : (found->is_workspace_reported ? reshaped : model).workspace_bytes();
  if (reshaped.workspace_bytes() <= given) return reshaped.execute(context, call.buffers);

  // Programs bring the built shape's workspace, since the original's seldom grows with the shape.
  const StreamMemory workspace(context, reshaped.workspace_bytes());
  std::vector<int64_t> bytes(slots + 1, -1);
  if (call.buffers.bytes != nullptr) std::copy_n(call.buffers.bytes, slots, bytes.begin());
  reshaped.execute(context, {call.buffers.slots, workspace.address(), bytes.data()});
}

void Planner::autotune(const Call& call) {
  const Context context{device_for(call.context), call.context.stream};
  if (!call.overrides.empty())
    fail(Status::INVALID_VALUE, "autotuning takes no overrides; build a graph with those shapes");
  for (const Node& node : source().graph.nodes) {
    const NodeReader op(source().graph, node);
    if (normalization::has_peers(op))
      op.fail(Status::GRAPH_NOT_SUPPORTED,
              "it cannot be autotuned, as its GPUs would wait for calls that the others never make");
    if (node.op->name == "unstack_pointers")
      op.fail(Status::GRAPH_NOT_SUPPORTED,
              "it cannot be autotuned, as each trial would write through addresses whose memory cannot be put back");
  }
  if (is_capturing(context))
    fail(Status::GRAPH_EXECUTION_FAILED, "autotuning waits for its runs, so it cannot be captured; tune first");
  const Plan* winner = fastest_of(build_each(), context, call.buffers);
  if (winner == nullptr) fail(Status::GRAPH_EXECUTION_FAILED, "no plan of graph '{}' ran", source().graph.name);
  tuned_ = selected_ = winner;
  // A list that the user put together would not be there for the next graph.
  if (request_.added.empty()) store_tuning(request_, *winner);
}

bool Planner::is_tuned() {
  const Plan* current = selected_or_best();
  return current != nullptr && (current == tuned_ || current == list().tuned());
}

}  // namespace treadle
