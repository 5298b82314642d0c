// Plans for running one built graph on other shapes.
#pragma once

#include <atomic>
#include <list>
#include <map>

#include "plan/plan.h"

namespace treadle {

struct ShapeOverride {
  int64_t uid;
  Dims dims, strides;

  auto operator<=>(const ShapeOverride&) const = default;
};

/// Remembers the most recent shapes. Safe from several threads.
class ReshapedPlans {
 public:
  struct Reshaped {
    std::shared_ptr<const Plan> plan;
    std::atomic<bool> is_workspace_reported = false;  ///< If not, the caller cannot know how much this shape needs.
  };

  /// A built plan. It makes the same choices as `model` where it can, so that it needs no other kernels.
  std::shared_ptr<Reshaped> get(const Plan& model, const Filters& filters, std::vector<ShapeOverride> overrides);
  /// Call it when models may be destroyed or the filters change: a model is known only by its address.
  void clear();

 private:
  using Key = std::pair<const Plan*, std::vector<ShapeOverride>>;
  using Recency = std::list<std::pair<Key, std::shared_ptr<Reshaped>>>;

  std::mutex mutex_;
  Recency recency_;
  std::map<Key, Recency::iterator> index_;
};

}  // namespace treadle
