// The C functions that take a graph.
#include "api/convert.h"
#include "api/status.h"
#include "graph/description.h"
#include "graph/node_reader.h"
#include "graph/validate.h"
#include "plan/explain.h"
#include "plan/stored_plan.h"
#include "runtime/cuda_graph.h"

using namespace treadle;

struct treadle_graph {
  explicit treadle_graph(std::unique_ptr<Planner> owned) : planner(std::move(owned)) {
    for (const Slot& slot : planner->source().slots) {
      const treadle_tensor tensor = record_of(planner->source().graph.tensors[slot.tensor]);
      slots.push_back({tensor.name, tensor.uid, slot.bytes, slot.tensor, tensor.flags, tensor.data_type});
    }
  }

  std::unique_ptr<Planner> planner;
  std::vector<treadle_slot> slots;
};

namespace {

Planner& planner_of(const treadle_graph* graph) { return *TREADLE_NON_NULL(graph).planner; }
const Graph& graph_of(const treadle_graph* graph) { return planner_of(graph).source().graph; }

template <class Enum>
Enum enum_from(int64_t value) {
  if (value < 0 || value >= enum_count<Enum>())
    fail(Status::INVALID_VALUE, "{} is no value of {}", value, EnumNames<Enum>::kName);
  return static_cast<Enum>(value);
}

template <class Note>
Notes note_from(int64_t value) {
  return notes_of(enum_from<Note>(value));
}

void capture_call(treadle_graph* graph, const treadle_call* call, void* cuda_graph,
                  decltype(populate_cuda_graph) capture) {
  Planner& planner = planner_of(graph);
  Call captured = call_from(TREADLE_NON_NULL(call));
  const int device = planner.device_for(captured.context);
  if (device == kCpuDevice) fail(Status::HANDLE_ERROR, "a CUDA graph needs a GPU, but the handle is on the CPU");
  capture(cuda_graph, device, [&](Context context) {
    captured.context = context;
    planner.execute(captured);
  });
}

}  // namespace

treadle_status treadle_node_outputs(const treadle_node* node, uint64_t* outputs) {
  return guarded([&] {
    const Graph no_tensors;
    const Node recorded = node_from(TREADLE_NON_NULL(node));
    check_attributes(no_tensors, recorded);
    TREADLE_NON_NULL(outputs) = 0;
    for (size_t index = 0; index < recorded.outputs.size(); ++index) {
      const auto exists = recorded.op->outputs[index].exists;
      if (exists == nullptr || exists(NodeReader(no_tensors, recorded))) *outputs |= uint64_t{1} << index;
    }
  });
}

treadle_status treadle_graph_create(const treadle_description* description, treadle_graph** graph) {
  return guarded([&] {
    treadle_graph*& result = TREADLE_NON_NULL(graph);
    result = new treadle_graph(std::make_unique<Planner>(graph_from(TREADLE_NON_NULL(description))));
  });
}

treadle_status treadle_graph_from_json(treadle_bytes json, treadle_graph** graph) {
  return guarded([&] {
    treadle_graph*& result = TREADLE_NON_NULL(graph);
    result = new treadle_graph(std::make_unique<Planner>(graph_from_json(text_from(json))));
  });
}

treadle_status treadle_graph_destroy(treadle_graph* graph) {
  return guarded([&] { delete graph; });
}

treadle_status treadle_graph_tensor_count(const treadle_graph* graph, size_t* count) {
  return guarded([&] { TREADLE_NON_NULL(count) = graph_of(graph).tensors.size(); });
}

treadle_status treadle_graph_tensor(const treadle_graph* graph, size_t index, treadle_tensor* tensor) {
  return guarded([&] {
    const std::vector<Tensor>& tensors = graph_of(graph).tensors;
    if (index >= tensors.size())
      fail(Status::INVALID_VALUE, "there is no tensor {}: the graph has {}", index, tensors.size());
    TREADLE_NON_NULL(tensor) = record_of(tensors[index]);
  });
}

treadle_status treadle_graph_slots(const treadle_graph* graph, const treadle_slot** slots, size_t* count) {
  return guarded([&] {
    TREADLE_NON_NULL(slots) = TREADLE_NON_NULL(graph).slots.data();
    TREADLE_NON_NULL(count) = graph->slots.size();
  });
}

treadle_status treadle_graph_key(const treadle_graph* graph, uint64_t* key) {
  return guarded([&] { TREADLE_NON_NULL(key) = key_of(graph_of(graph)); });
}

treadle_status treadle_graph_text(const treadle_graph* graph, treadle_text_kind kind, const char** text) {
  return guarded([&] {
    const auto write = [&] {
      switch (kind) {
        case TREADLE_TEXT_JSON: return to_json(graph_of(graph));
        case TREADLE_TEXT_EXPLAIN: return planner_of(graph).explain();
        case TREADLE_TEXT_DOT: return to_dot(graph_of(graph), planner_of(graph).selected_or_best());
      }
      fail(Status::INVALID_VALUE, "{} is no treadle_text_kind", static_cast<int>(kind));
    };
    TREADLE_NON_NULL(text) = returned(write()).c_str();
  });
}

treadle_status treadle_graph_plan(treadle_graph* graph, const treadle_target* target, const treadle_heur_mode* modes,
                                  size_t count) {
  return guarded([&] {
    std::vector<HeurMode_t> checked;
    for (const treadle_heur_mode mode : array_from(modes, count, "modes"))
      checked.push_back(enum_from<HeurMode_t>(mode));
    planner_of(graph).place(placement_from(TREADLE_NON_NULL(target)), std::move(checked));
  });
}

treadle_status treadle_graph_filter(treadle_graph* graph, treadle_filter_kind kind, int64_t value, const char* text) {
  return guarded([&] {
    Filters filters = planner_of(graph).filters();
    switch (kind) {
      case TREADLE_SELECT_NUMERICAL_NOTE: filters.selected_numerical |= note_from<NumericalNote_t>(value); break;
      case TREADLE_DESELECT_NUMERICAL_NOTE: filters.deselected_numerical |= note_from<NumericalNote_t>(value); break;
      case TREADLE_SELECT_BEHAVIOR_NOTE: filters.selected_behavior |= note_from<BehaviorNote_t>(value); break;
      case TREADLE_DESELECT_BEHAVIOR_NOTE: filters.deselected_behavior |= note_from<BehaviorNote_t>(value); break;
      case TREADLE_SELECT_ENGINE: filters.selected_names.emplace_back(&TREADLE_NON_NULL(text)); break;
      case TREADLE_DESELECT_ENGINE: filters.deselected_names.emplace_back(&TREADLE_NON_NULL(text)); break;
      case TREADLE_LIMIT_WORKSPACE: filters.workspace_limit = value; break;
      case TREADLE_LIMIT_SHARED_MEMORY: filters.shared_limit = value; break;
      default: fail(Status::INVALID_VALUE, "{} is no treadle_filter_kind", static_cast<int>(kind));
    }
    planner_of(graph).set_filters(std::move(filters));
  });
}

treadle_status treadle_graph_check_support(treadle_graph* graph) {
  return guarded([&] { planner_of(graph).check_support(); });
}

treadle_status treadle_graph_plan_count(treadle_graph* graph, int64_t* count) {
  return guarded([&] { TREADLE_NON_NULL(count) = planner_of(graph).plan_count(); });
}

treadle_status treadle_graph_plan_info(treadle_graph* graph, int64_t plan, treadle_plan_info* info) {
  return guarded([&] {
    Planner& planner = planner_of(graph);
    const Plan& found = planner.plan(plan);
    const EngineSetting setting = planner.list().setting_of(found);
    TREADLE_NON_NULL(info) = {found.name().c_str(),
                              planner.list().index_of(found.name()),
                              found.workspace_bytes(),
                              found.numerical_notes(),
                              found.schedule().behavior_notes,
                              setting.engine,
                              setting.engine < 0 || found.is_vendors() ? -1 : setting.configuration(),
                              planner.placement().device,
                              found.executable() != nullptr};
  });
}

treadle_status treadle_graph_engines(treadle_graph* graph, treadle_integers* configuration_counts) {
  return guarded([&] {
    thread_local Dims counts;
    counts = planner_of(graph).list().configuration_counts();
    TREADLE_NON_NULL(configuration_counts) = record_of(counts);
  });
}

treadle_status treadle_graph_add_plan(treadle_graph* graph, int64_t engine, int64_t configuration) {
  const treadle_knob_value knob{TREADLE_KNOB_TYPE_KERNEL_CFG, configuration};
  return treadle_graph_add_plan_by_knobs(graph, engine, &knob, configuration == 0 ? 0 : 1);
}

treadle_status treadle_graph_engine_knobs(treadle_graph* graph, int64_t engine, const treadle_knob** knobs,
                                          size_t* count) {
  return guarded([&] {
    thread_local std::vector<treadle_knob> records;
    records.clear();
    for (const auto& [type, lowest, highest, step] : planner_of(graph).list().knobs_of(engine))
      records.push_back({static_cast<treadle_knob_type>(type), lowest, highest, step});
    TREADLE_NON_NULL(knobs) = records.data();
    TREADLE_NON_NULL(count) = records.size();
  });
}

treadle_status treadle_graph_plan_knobs(treadle_graph* graph, int64_t plan, const treadle_knob_value** values,
                                        size_t* count) {
  return guarded([&] {
    thread_local std::vector<treadle_knob_value> records;
    records.clear();
    for (const auto& [type, value] : planner_of(graph).list().setting_of(planner_of(graph).plan(plan)).knobs)
      records.push_back({static_cast<treadle_knob_type>(type), value});
    TREADLE_NON_NULL(values) = records.data();
    TREADLE_NON_NULL(count) = records.size();
  });
}

treadle_status treadle_graph_add_plan_by_knobs(treadle_graph* graph, int64_t engine, const treadle_knob_value* values,
                                               size_t count) {
  return guarded([&] {
    EngineSetting setting{engine};
    for (const auto& [type, value] : array_from(values, count, "values"))
      setting.knobs.push_back({enum_from<KnobType_t>(type), value});
    planner_of(graph).add_plan(setting);
  });
}

treadle_status treadle_graph_build(treadle_graph* graph, int64_t plan) {
  return guarded([&] { planner_of(graph).build(plan); });
}

treadle_status treadle_graph_build_all(treadle_graph* graph) {
  return guarded([&] { planner_of(graph).build_all(); });
}

treadle_status treadle_graph_compile_ahead(treadle_graph* graph) {
  return guarded([&] { planner_of(graph).compile_ahead(); });
}

treadle_status treadle_graph_warm_up(treadle_graph* graph, treadle_context context) {
  return guarded([&] { planner_of(graph).warm_up({context.device, context.stream}); });
}

treadle_status treadle_graph_workspace(treadle_graph* graph, const treadle_call* call, int64_t* bytes) {
  return guarded(
      [&] { TREADLE_NON_NULL(bytes) = planner_of(graph).workspace_bytes(call_from(TREADLE_NON_NULL(call))); });
}

treadle_status treadle_graph_execute(treadle_graph* graph, const treadle_call* call) {
  return guarded([&] { planner_of(graph).execute(call_from(TREADLE_NON_NULL(call))); });
}

treadle_status treadle_graph_autotune(treadle_graph* graph, const treadle_call* call) {
  return guarded([&] { planner_of(graph).autotune(call_from(TREADLE_NON_NULL(call))); });
}

treadle_status treadle_graph_is_tuned(treadle_graph* graph, int32_t* is_tuned) {
  return guarded([&] { TREADLE_NON_NULL(is_tuned) = planner_of(graph).is_tuned(); });
}

treadle_status treadle_graph_populate_cuda_graph(treadle_graph* graph, const treadle_call* call, void* cuda_graph) {
  return guarded([&] { capture_call(graph, call, cuda_graph, populate_cuda_graph); });
}

treadle_status treadle_graph_update_cuda_graph(treadle_graph* graph, const treadle_call* call, void* cuda_graph) {
  return guarded([&] { capture_call(graph, call, cuda_graph, update_cuda_graph); });
}

treadle_status treadle_graph_serialize(treadle_graph* graph, treadle_bytes* bytes) {
  return guarded([&] {
    const std::string& stored = returned(store_plan(planner_of(graph)));
    TREADLE_NON_NULL(bytes) = {stored.data(), stored.size()};
  });
}

treadle_status treadle_graph_deserialize(treadle_bytes bytes, const treadle_target* target, treadle_graph** graph) {
  return guarded([&] {
    treadle_graph*& result = TREADLE_NON_NULL(graph);
    result = new treadle_graph(restore_plan(text_from(bytes), placement_from(TREADLE_NON_NULL(target))));
  });
}
