#include "plan/reshaped_plans.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace treadle {
namespace {

constexpr size_t kRememberedShapes = 256;

Graph with_shapes(Graph graph, const std::vector<ShapeOverride>& overrides) {
  for (Tensor& tensor : graph.tensors) {
    if (!tensor.is_virtual || tensor.embedded) continue;
    tensor.built_dims = std::exchange(tensor.dims, {});
    tensor.strides.clear();
  }
  for (const ShapeOverride& shape : overrides) {
    const auto tensor = std::ranges::find(graph.tensors, std::optional(shape.uid), &Tensor::uid);
    // Like an extra entry in a variant pack.
    if (tensor == graph.tensors.end()) continue;
    tensor->dims = shape.dims;
    tensor->strides = shape.strides;
    // Programs give a ragged tensor the strides of its (token, head, feature) buffer. Its batch stride is never read.
    if (tensor->ragged_offset && tensor->rank() == 4 && shape.strides.size() == 3) {
      tensor->strides = {shape.strides[0], shape.strides[1], shape.strides[0], shape.strides[2]};
    }
  }
  return graph;
}

std::shared_ptr<const Plan> plan_like(const Plan& model, Filters filters, const std::vector<ShapeOverride>& overrides) {
  // The caller read the model's notes, so they must hold for every shape.
  filters.deselected_numerical |=
      notes_of(NumericalNote_t::NONDETERMINISTIC, NumericalNote_t::DOWN_CONVERT_INPUTS) & ~model.numerical_notes();
  const Schedule& built = model.schedule();
  const auto schedule =
      make_schedule(std::make_shared<CheckedGraph>(with_shapes(built.source->graph, overrides)), built.target, filters);
  std::vector<const Choice*> choices;
  for (const ScheduledStep& step : schedule->steps) {
    const Choice* before = choices.size() < model.choices().size() ? model.choices()[choices.size()] : nullptr;
    // The caller may well bring the workspace of the built shape.
    const auto rank = [&](const Choice& choice) {
      return std::pair(before == nullptr || choice.candidate.scratch_bytes > before->candidate.scratch_bytes,
                       before == nullptr || choice.name != before->name);
    };
    choices.push_back(&*std::ranges::min_element(step.choices, {}, rank));
  }
  auto plan = std::make_shared<Plan>(schedule, choices, 0);
  plan->build();
  return plan;
}

}  // namespace

std::shared_ptr<ReshapedPlans::Reshaped> ReshapedPlans::get(const Plan& model, const Filters& filters,
                                                            std::vector<ShapeOverride> overrides) {
  Key key{&model, std::move(overrides)};
  const std::scoped_lock lock(mutex_);
  if (const auto known = index_.find(key); known != index_.end()) {
    recency_.splice(recency_.begin(), recency_, known->second);
  } else {
    recency_.emplace_front(key, std::make_shared<Reshaped>(plan_like(model, filters, key.second)));
    index_.emplace(std::move(key), recency_.begin());
  }
  if (recency_.size() > kRememberedShapes) {
    index_.erase(recency_.back().first);
    recency_.pop_back();
  }
  return recency_.front().second;
}

void ReshapedPlans::clear() {
  const std::scoped_lock lock(mutex_);
  index_.clear();
  recency_.clear();
}

}  // namespace treadle
