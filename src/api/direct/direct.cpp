#include "api/direct/direct.h"

#include <algorithm>
#include <map>

#include "api/convert.h"
#include "engines/ladder/rungs.h"
#include "runtime/stream_memory.h"

namespace treadle::direct {
namespace {

constexpr size_t kRememberedProblems = 256;

bool is_on_ladder(const ladder::GemmRung& rung, Routine routine) {
  const bool rounds = (rung.notes & ladder::kRoundsInputs) != 0;
  if (rung.dtype == Dtype::kFloat16) return routine == Routine::kHgemm;
  return routine == Routine::kTf32Gemm || (routine == Routine::kSgemm && !rounds);
}

Filters filters_for(const Problem& problem, std::string_view algorithm) {
  const Routine routine = problem.routine;
  Filters filters;
  (routine == Routine::kTf32Gemm ? filters.selected_numerical : filters.deselected_numerical) = ladder::kRoundsInputs;
  const bool adds_nothing = routine == Routine::kReduceSum && problem.a.columns <= 1;  // The planner makes it a copy.
  if (algorithm != kFastest && algorithm != kProduction && !adds_nothing)
    filters.selected_names = {format("ladder_{}", algorithm)};
  return filters;
}

/// Null if there is nothing to compute.
std::shared_ptr<Planner> build(int device, const Problem& problem, std::string_view algorithm) {
  const Placement placement = placement_from({.device = device});
  const std::vector<std::string_view> known = algorithms_of(problem.routine, placement.target);
  if (std::ranges::find(known, algorithm) == known.end()) {
    fail(Status::INVALID_VALUE, "{} has no algorithm '{}' on {}; it has {}", name_of(problem.routine), algorithm,
         placement.target.name, join(std::vector<std::string>(known.begin(), known.end()), ", "));
  }
  if (problem.c.rows == 0 || problem.c.columns == 0) return nullptr;
  auto planner = std::make_shared<Planner>(graph_of(problem));
  planner->set_filters(filters_for(problem, algorithm));
  planner->place(placement, {algorithm == kFastest ? HeurMode_t::A : HeurMode_t::OPENSOURCE});
  planner->build(Planner::kSelected);
  return planner;
}

/// When it is full, it starts again: kernels stay compiled, so a graph is quick to build once more.
class Cache {
 public:
  std::shared_ptr<Planner> get(int device, const Problem& problem, std::string_view algorithm) {
    Key key{device, problem, algorithm};
    std::unique_lock lock(mutex_);
    if (const auto known = planners_.find(key); known != planners_.end()) return known->second;
    lock.unlock();  // A compile must not hold up the calls that need none.
    std::shared_ptr<Planner> planner = build(device, problem, algorithm);
    lock.lock();
    if (planners_.size() >= kRememberedProblems) planners_.clear();
    planners_.emplace(std::move(key), planner);
    return planner;
  }

 private:
  using Key = std::tuple<int, Problem, std::string>;

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Planner>> planners_;
};

}  // namespace

std::vector<std::string_view> algorithms_of(Routine routine, const Target& target) {
  std::vector<std::string_view> names;
  for (const ladder::GemmRung& rung : ladder::kGemmRungs) {
    if (target.is_gpu() && rung.runs_on(target) && is_on_ladder(rung, routine)) names.push_back(rung.name);
  }
  for (const ladder::SumRung& rung : ladder::kSumRungs) {
    if (target.is_gpu() && routine == Routine::kReduceSum) names.push_back(rung.name);
  }
  names.insert(names.end(), {kProduction, kFastest});
  return names;
}

void run(Context context, const Problem& problem, std::string_view algorithm, const Buffers& buffers) {
  static auto* const cache = new Cache;  // Its graphs must not be destroyed after the driver.
  const std::shared_ptr<Planner> planner = cache->get(context.device, problem, algorithm);
  if (!planner) return;
  const CheckedGraph& source = planner->source();
  std::array<void*, kUids> slots{};
  std::ranges::transform(source.slots, slots.begin(), [&](const Slot& slot) {
    return const_cast<void*>(buffers[*source.graph.tensors[slot.tensor].uid]);
  });
  const StreamMemory workspace(context, planner->plan(Planner::kSelected).workspace_bytes());
  planner->execute({context, Planner::kSelected, {std::span(slots).first(source.slots.size()), workspace.address()}});
}

}  // namespace treadle::direct
