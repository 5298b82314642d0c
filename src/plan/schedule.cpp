#include "plan/schedule.h"

#include <algorithm>
#include <set>

#include "graph/lower.h"
#include "graph/op_def.h"
#include "graph/validate.h"
#include "plan/steps.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr int kOldestArch = 80;

bool serves(const Engine& engine, const Target& target) {
  if (engine.family == Engine::Family::kHopper) return target.is_hopper();
  return (engine.family == Engine::Family::kCpu) != target.is_gpu();
}

void collect_offers(ScheduledStep& scheduled, const Target& target, const Filters& filters) {
  for (const Expression* expression : expressions_of(scheduled.step)) {
    if (expression->operands.size() <= Expression::kMaxOperands) continue;
    scheduled.refusals.push_back(
        format("it has {} operands, over the limit of {}", expression->operands.size(), Expression::kMaxOperands));
    return;
  }
  std::vector<Choice>& choices = scheduled.choices;
  for (const Engine* engine : all_engines()) {
    if (!serves(*engine, target)) continue;
    Offer offer = engine->offer(scheduled.step, target);
    if (!offer.reason.empty()) scheduled.refusals.push_back(format("{} declined: {}", engine->name, offer.reason));
    for (Candidate& candidate : offer.candidates) {
      std::string name = format("{}{}{}", engine->name, candidate.name.empty() ? "" : "_", candidate.name);
      if (candidate.is_only_by_name && !filters.selects(name)) continue;
      if (const std::string objection = filters.objection(name, candidate); !objection.empty()) {
        scheduled.refusals.push_back(format("{} is filtered out: {}", name, objection));
      } else {
        choices.push_back({engine, std::move(name), std::move(candidate)});
      }
    }
  }
  // What is selected is asked of the plan, and so only of the steps that can give it.
  const auto prefer = [&](auto is_wanted) {
    if (std::ranges::any_of(choices, is_wanted)) std::erase_if(choices, std::not_fn(is_wanted));
  };
  prefer([&](const Choice& choice) { return filters.selects(choice.name); });
  for (Notes wanted = filters.selected_numerical; wanted != 0; wanted &= wanted - 1)
    prefer([&](const Choice& choice) { return (choice.candidate.numerical_notes & wanted & -wanted) != 0; });
  std::ranges::stable_sort(choices, {}, [](const Choice& choice) {
    return std::pair(choice.candidate.is_only_by_name, choice.candidate.microseconds);
  });
}

/// Includes the nodes whose work the members recompute.
std::vector<int> nodes_of(const Program& program, const Partition& partition, int step) {
  std::set<int> nodes, seen;
  std::vector<int> pending = partition.groups[step].members;
  while (!pending.empty()) {
    const Instruction& instruction = program.instructions[pending.back()];
    pending.pop_back();
    // Loads, literals and casts are shared by all the nodes that need them.
    const Term::Kind kind = instruction.term.kind;
    if (kind != Term::Kind::kRead && kind != Term::Kind::kConstant && kind != Term::Kind::kCast)
      nodes.insert(instruction.node);
    for (const int id : instruction.term.arguments) {
      if (id == Term::kNone || partition.step[id] != Partition::kNoStep) continue;
      const bool is_loaded = partition.stored_by[id] != Partition::kNoStep && partition.stored_by[id] < step;
      if (!is_loaded && seen.insert(id).second) pending.push_back(id);
    }
  }
  return {nodes.begin(), nodes.end()};
}

/// The next limit that would change a step, if any would.
std::optional<Fusion> stricter_limit(const Step& step, Fusion limit) {
  const bool has_busy_epilogue =
      step.anchors.size() > 1 || (!step.anchors.empty() && !step.is_pointwise_after_anchor());
  if (limit < Fusion::kPlainEpilogue && has_busy_epilogue) return Fusion::kPlainEpilogue;
  if (limit < Fusion::kSimplest && (step.row_axes != 0 || step.reductions.size() + (step.block ? 1 : 0) > 1))
    return Fusion::kSimplest;
  const auto is_too_wide = [](const Expression* expression) {
    return expression->operands.size() > Expression::kMaxOperands;
  };
  if (limit < Fusion::kNone && std::ranges::any_of(expressions_of(step), is_too_wide)) return Fusion::kNone;
  return std::nullopt;
}

class Scheduler {
 public:
  Scheduler(Schedule& schedule, const Filters& filters)
      : schedule_(schedule),
        graph_(schedule.source->graph),
        filters_(filters),
        is_specialized_(graph_.nodes.size(), true) {}

  void run() {
    for (Outcome outcome = Outcome::kLowerAgain; outcome != Outcome::kDone; outcome = attempt()) {
      if (outcome != Outcome::kLowerAgain) continue;
      program_ = lower(graph_, schedule_.source->slots, is_specialized_);
      limits_.assign(program_.instructions.size(), Fusion::kFull);
    }
    schedule_.buffers = std::move(program_.buffers);
  }

 private:
  enum class Outcome : uint8_t { kDone, kPartitionAgain, kLowerAgain };

  Outcome attempt() {
    const Partition cut = partition(program_, limits_);
    std::vector<Step> steps = make_steps(program_, cut);
    schedule_.steps = std::vector<ScheduledStep>(steps.size());
    const std::vector<bool> was_specialized = is_specialized_;
    Outcome outcome = Outcome::kDone;
    for (int index = 0; index < std::ssize(steps); ++index) {
      ScheduledStep& scheduled = schedule_.steps[index];
      scheduled = {std::move(steps[index]), nodes_of(program_, cut, index)};
      collect_offers(scheduled, schedule_.target, filters_);
      if (scheduled.choices.empty())
        outcome = std::max(outcome, cut_up(scheduled, cut.groups[index].members, was_specialized));
    }
    return outcome;
  }

  Outcome cut_up(const ScheduledStep& scheduled, const std::vector<int>& members,
                 const std::vector<bool>& was_specialized) {
    const std::string story =
        format("{}: {}", describe_nodes(graph_, scheduled.nodes),
               scheduled.refusals.empty() ? "no engine does this kind of work" : join(scheduled.refusals, "; "));
    schedule_.abandoned.push_back(story);
    Fusion loosest = Fusion::kNone;
    for (const int id : members) loosest = std::min(loosest, limits_[id]);
    if (const auto limit = stricter_limit(scheduled.step, loosest)) {
      for (const int id : members) limits_[id] = std::max(limits_[id], *limit);
      return Outcome::kPartitionAgain;
    }
    if (std::ranges::none_of(scheduled.nodes, [&](int node) { return was_specialized[node]; })) {
      fail(Status::GRAPH_NOT_SUPPORTED, "no plan on {} for {}", schedule_.target.name, story);
    }
    for (const int node : scheduled.nodes) is_specialized_[node] = false;
    return Outcome::kLowerAgain;
  }

  Schedule& schedule_;
  const Graph& graph_;
  const Filters& filters_;
  std::vector<bool> is_specialized_;
  Program program_;
  std::vector<Fusion> limits_;
};

}  // namespace

CheckedGraph::CheckedGraph(Graph described) : graph(std::move(described)) {
  validate(graph);
  slots = slots_of(graph);
}

std::shared_ptr<const Schedule> make_schedule(std::shared_ptr<const CheckedGraph> source, const Target& target,
                                              const Filters& filters) {
  if (target.is_gpu() && target.arch < kOldestArch) {
    fail(Status::GRAPH_NOT_SUPPORTED, "{} has architecture sm_{}, but treadle's kernels need sm_{} or later",
         target.name, target.arch, kOldestArch);
  }
  auto schedule = std::make_shared<Schedule>(Schedule{std::move(source), target});
  if (target.is_gpu())
    schedule->behavior_notes =
        notes_of(BehaviorNote_t::RUNTIME_COMPILATION, BehaviorNote_t::SUPPORTS_CUDA_GRAPH_NATIVE_API);
  Scheduler(*schedule, filters).run();
  return schedule;
}

std::string describe_nodes(const Graph& graph, const std::vector<int>& nodes) {
  std::vector<std::string> names;
  names.reserve(nodes.size());
  for (const int node : nodes) names.push_back(format("{} '{}'", graph.nodes[node].op->name, graph.nodes[node].name));
  return join(names, ", ");
}

}  // namespace treadle
