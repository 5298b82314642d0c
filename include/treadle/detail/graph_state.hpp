// A graph's record, and the library's graph that was made from it.
#pragma once

#include "treadle/detail/call.hpp"
#include "treadle/detail/description.hpp"
#include "treadle/device.hpp"

namespace treadle::detail {

class GraphState {
 public:
  Description description;
  int32_t device = TREADLE_DEVICE_CURRENT;
  int32_t sm_count = 0;
  int32_t sm_version = 0;
  std::shared_ptr<const DeviceProperties> properties;

  /// Makes the library's graph anew if the record has changed. A restored graph has no record, and stays.
  [[gnu::noinline]] error_t update(void* owner) {
    description.trace_callbacks(owner);
    if (graph_ != nullptr && !(description.has_nodes() && description.changed_since_sent())) return {};
    treadle_graph* created = nullptr;
    TREADLE_RETURN_IF_BAD(description.send(&created));
    return adopt(created);
  }

  error_t restore_plan(treadle_bytes bytes) {
    treadle_graph* restored = nullptr;
    const treadle_target where = target();
    TREADLE_RETURN_IF_BAD(call(&Library::graph_deserialize, bytes, &where, &restored));
    description = {};
    return adopt(restored);
  }
  error_t restore_description(treadle_bytes json) {
    treadle_graph* restored = nullptr;
    TREADLE_RETURN_IF_BAD(call(&Library::graph_from_json, json, &restored));
    description = {};
    return adopt(restored);
  }

  /// With no modes, only makes sure that the library knows the target.
  [[gnu::noinline]] error_t plan(const std::vector<HeurMode_t>& modes) {
    if (modes.empty() && has_target_) return {};
    if (properties != nullptr) TREADLE_RETURN_IF_BAD(properties->status());
    const treadle_target where = target();
    TREADLE_RETURN_IF_BAD(
        ask(&Library::graph_plan, &where, reinterpret_cast<const treadle_heur_mode*>(modes.data()), modes.size()));
    has_target_ = true;
    return {};
  }

  /// A filter may come before there is a graph, and cannot return a failure. One that fails is tried again, and
  /// reported, by the next apply_filters().
  void add_filter(treadle_filter_kind kind, int64_t value, const std::string& text = {}) {
    filters_.push_back({kind, value, text});
    if (graph_ != nullptr) static_cast<void>(apply_filters());
  }
  [[gnu::noinline]] error_t apply_filters() {
    for (; applied_filters_ < filters_.size(); ++applied_filters_) {
      const Filter& filter = filters_[applied_filters_];
      TREADLE_RETURN_IF_BAD(ask(&Library::graph_filter, filter.kind, filter.value, filter.text.c_str()));
    }
    return {};
  }

  /// Calls a function of the library's graph.
  template <class Function, class... Arguments>
  error_t ask(Function Library::* function, Arguments... arguments) const {
    return graph_ != nullptr ? call(function, graph_.get(), arguments...) : not_built();
  }

  /// `function` is treadle_graph_execute or one like it.
  template <class Function, class Pack, class... Arguments>
  [[gnu::noinline]] error_t run(Function Library::* function, Handle handle, const Pack& pack, void* workspace,
                                int64_t plan, const Overrides* overrides, Arguments... arguments) const {
    if (graph_ == nullptr) return not_built();
    Call bound(slots_, handle, plan, overrides);
    bound.set_workspace(workspace);
    TREADLE_RETURN_IF_BAD(bound.bind_all(pack));
    return call(function, graph_.get(), bound.get(), arguments...);
  }

  [[gnu::noinline]] error_t workspace_bytes(int64_t plan, const Overrides* overrides, int64_t& bytes) const {
    const Call query({}, Handle(device, nullptr), plan, overrides);
    return ask(&Library::graph_workspace, query.get(), &bytes);
  }

  const treadle_graph* graph() const { return graph_.get(); }
  bool is_planned() const { return has_target_; }
  Slots slots() const { return slots_; }

 private:
  struct Filter {
    treadle_filter_kind kind;
    int64_t value;
    std::string text;
  };

  [[gnu::cold, gnu::noinline]] static error_t not_built() {
    return {error_code_t::GRAPH_EXECUTION_FAILED, "the graph is not built; call build() or deserialize() first"};
  }

  treadle_target target() const {
    return {device, properties != nullptr ? properties->json().c_str() : nullptr, sm_count, sm_version};
  }

  [[gnu::cold]] error_t adopt(treadle_graph* graph) {
    graph_.reset(graph, library().graph_destroy);
    has_target_ = false;
    applied_filters_ = 0;
    TREADLE_RETURN_IF_BAD(ask(&Library::graph_slots, &slots_.data, &slots_.count));
    return apply_filters();
  }

  std::shared_ptr<treadle_graph> graph_;
  Slots slots_;
  bool has_target_ = false;
  std::vector<Filter> filters_;
  size_t applied_filters_ = 0;
};

}  // namespace treadle::detail
