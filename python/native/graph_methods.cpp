// The methods of pygraph, other than its operations.
#include <nanobind/stl/unordered_map.h>

#include "pygraph.h"

namespace treadle::python {
namespace {

using Class = nb::class_<PyGraph>;
using Integers = std::vector<int64_t>;
using Uids = std::optional<Integers>;
using Shapes = std::optional<std::vector<Integers>>;
using Knobs = std::unordered_map<KnobType_t, int64_t>;
using Pack = nb::typed<nb::dict, nb::any, nb::any>;

constexpr int64_t kSelected = TREADLE_SELECTED_PLAN;
constexpr auto kSelf = nb::rv_policy::none;

/// The value that a method gives through its last parameter.
template <class T, class Method, class... Arguments>
T fetch(PyGraph& graph, Method method, Arguments... arguments) {
  T value{};
  check((graph.*method)(arguments..., value));
  return value;
}

/// Lets other threads run during a call that may compile.
template <class Work>
void check_unlocked(Work work) {
  const nb::gil_scoped_release unlocked;
  check(work());
}

void construct(PyGraph* place, const std::string& name, nb::handle io_type, nb::handle intermediate_type,
               nb::handle compute_type, OptionalHandle handle, std::optional<int32_t> sm_count,
               std::optional<int32_t> sm_version, const KernelCache* /*cache*/, const DeviceProperties* properties,
               bool /*is_dynamic*/, bool /*takes_overrides*/) {
  PyGraph graph;
  graph.set_name(name)
      .set_io_data_type(to_data_type(io_type))
      .set_intermediate_data_type(to_data_type(intermediate_type))
      .set_compute_data_type(to_data_type(compute_type))
      .set_sm_count(sm_count.value_or(0))
      .set_sm_version(sm_version.value_or(0));
  if (properties != nullptr) graph.set_device_properties(std::make_shared<DeviceProperties>(*properties));
  graph.use_handle(handle);
  new (place) PyGraph(std::move(graph));
}

TensorPtr make_tensor(PyGraph& graph, const Integers& dim, const Uids& stride, nb::handle type, bool is_virtual,
                      bool is_by_value, const TensorPtr& ragged_offset, TensorReordering_t reordering,
                      const std::string& name, int64_t uid, int64_t ragged_multiplier) {
  TensorPtr tensor = graph.tensor(Tensor_attributes());
  tensor->set_dim(dim)
      .set_stride(stride.value_or(Integers()))
      .set_data_type(to_data_type(type))
      .set_is_virtual(is_virtual)
      .set_is_pass_by_value(is_by_value)
      .set_ragged_offset(ragged_offset)
      .set_ragged_offset_multiplier(ragged_multiplier)
      .set_reordering_type(reordering)
      .set_name(name);
  if (uid != -1) tensor->set_uid(uid);
  return tensor;
}

TensorPtr make_scalar(PyGraph& graph, nb::handle value, ScalarType kind) {
  if (!nb::hasattr(value, "__index__")) return graph.tensor(static_cast<float>(double(nb::float_(value))), kind);
  const auto integer = nb::cast<int64_t>(nb::int_(value));
  const auto narrow = static_cast<int32_t>(integer);
  return narrow == integer ? graph.tensor(narrow, kind) : graph.tensor(integer, kind);
}

void bind_declaring(Class& type) {
  type.def("__init__", &construct, "name"_a = "test_graph", "io_data_type"_a = nb::none(),
           "intermediate_data_type"_a = nb::none(), "compute_data_type"_a = nb::none(), "handle"_a = nb::none(),
           "sm_count"_a = nb::none(), "sm_version"_a = nb::none(), "kernel_cache"_a = nb::none(),
           "device_property"_a = nb::none(), "is_dynamic_shape_enabled"_a = false,
           "is_override_shape_enabled"_a = false)
      .def("_use_handle", &PyGraph::use_handle, "handle"_a)
      .def("_add_node", &PyGraph::add, "node"_a, "results"_a)
      .def("_make_tensor", &make_tensor, "dim"_a, "stride"_a = nb::none(), "data_type"_a = nb::none(),
           "is_virtual"_a = false, "is_pass_by_value"_a = false, "ragged_offset"_a = nb::none(),
           "reordering_type"_a = TensorReordering_t::NONE, "name"_a = "", "uid"_a = -1,
           "ragged_offset_multiplier"_a = 1,
           "Declares a tensor. Strides count elements, and are row-major if left out.")
      .def(
          "tensor_like",
          [](PyGraph& graph, nb::handle model, const std::string& name) {
            if (nb::isinstance<Tensor_attributes>(model)) return graph.tensor_like(nb::cast<TensorPtr>(model), name);
            TensorPtr tensor = graph.tensor_like_array(model);
            tensor->set_name(name);
            return tensor;
          },
          "input"_a, "name"_a = "",
          "Declares a tensor like another, or like an array. A host array gives a pass-by-value tensor; on the CPU, "
          "only one of a single element does.")
      .def("tensor_scalar", &make_scalar, "value"_a, "scalar_type"_a = ScalarType::RUNTIME_PARAM,
           "A scalar that carries its value, and so needs no buffer.")
      .def(
          "query_tensor_attributes_of_uid",
          [](PyGraph& graph, int64_t uid) {
            return fetch<Tensor_attributes>(graph, &PyGraph::query_tensor_attributes_of_uid, uid);
          },
          "uid"_a);
}

void bind_building(Class& type) {
  const std::vector<HeurMode_t> default_modes{HeurMode_t::A, HeurMode_t::FALLBACK};
  type.def(
          "validate", [](PyGraph& graph) { check(graph.validate()); },
          "Checks the graph, and fills in the dims, strides and types that were left unset.")
      .def(
          "build_operation_graph", [](PyGraph& graph) { check(graph.build_operation_graph()); },
          "Validates, and gives a uid to each tensor that has none.")
      .def(
          "create_execution_plans",
          [default_modes](PyGraph& graph, const std::optional<std::vector<HeurMode_t>>& modes) {
            check(graph.build_operation_graph());  // With the GIL, which callbacks need.
            check_unlocked([&] { return graph.create_execution_plans(modes.value_or(default_modes)); });
          },
          "modes"_a = nb::none(), "Ranks the plans.")
      .def(
          "check_support", [](PyGraph& graph) { check(graph.check_support()); },
          "Raises cudnnGraphNotSupportedError, with the reasons, if the filters have left no plan.")
      .def(
          "build_plans",
          [](PyGraph& graph, BuildPlanPolicy_t policy) { check_unlocked([&] { return graph.build_plans(policy); }); },
          "policy"_a = BuildPlanPolicy_t::HEURISTICS_CHOICE, "Compiles the best plan, or all of them.")
      .def(
          "build_plan_at_index",
          [](PyGraph& graph, int64_t index) { check_unlocked([&] { return graph.build_plan_at_index(index); }); },
          "index"_a, "Compiles a plan and selects it.")
      .def(
          "build",
          [](PyGraph& graph, const std::optional<std::vector<HeurMode_t>>& modes) {
            check(graph.build_operation_graph());  // With the GIL, which callbacks need.
            if (modes) check_unlocked([&] { return graph.build(*modes); });
          },
          "modes"_a = nb::none(), "Every step up to build_plans; without modes, only up to build_operation_graph.");
}

void bind_plans(Class& type) {
  using Notes = std::vector<BehaviorNote_t>;
  type.def("get_execution_plan_count", &PyGraph::get_execution_plan_count, "0 until plans are created.")
      .def("get_plan_name", [](PyGraph& graph) { return fetch<std::string>(graph, &PyGraph::get_plan_name); })
      .def(
          "get_plan_name_at_index",
          [](PyGraph& graph, int64_t index) {
            return fetch<std::string>(graph, &PyGraph::get_plan_name_at_index, index);
          },
          "index"_a)
      .def("get_behavior_notes", [](PyGraph& graph) { return fetch<Notes>(graph, &PyGraph::get_behavior_notes); })
      .def(
          "get_behavior_notes_for_plan_at_index",
          [](PyGraph& graph, int64_t index) {
            return fetch<Notes>(graph, &PyGraph::get_behavior_notes_for_plan_at_index, index);
          },
          "index"_a)
      .def(
          "get_numeric_notes_for_plan_at_index",
          [](PyGraph& graph, int64_t index) {
            return fetch<std::vector<NumericalNote_t>>(graph, &PyGraph::get_numeric_notes_for_plan_at_index, index);
          },
          "index"_a)
      .def("get_engine_count", [](PyGraph& graph) { return fetch<int64_t>(graph, &PyGraph::get_engine_count); })
      .def(
          "get_knobs_for_engine",
          [](PyGraph& graph, int64_t engine) {
            return fetch<std::vector<Knob>>(graph, &PyGraph::get_knobs_for_engine, engine);
          },
          "engine_id"_a)
      .def(
          "create_execution_plan",
          [](PyGraph& graph, int64_t engine, const Knobs& knobs) { check(graph.create_execution_plan(engine, knobs)); },
          "engine_id"_a, "knobs"_a, "Appends a plan.")
      .def(
          "get_engine_and_knobs_at_index",
          [](PyGraph& graph, int64_t index) {
            std::pair<int64_t, Knobs> found;
            check(graph.get_engine_and_knobs_at_index(index, found.first, found.second));
            return found;
          },
          "index"_a, "What create_execution_plan takes to make that plan again.")
      .def("select_numeric_notes", &PyGraph::select_numeric_notes, "notes"_a, kSelf)
      .def("deselect_numeric_notes", &PyGraph::deselect_numeric_notes, "notes"_a, kSelf)
      .def("select_behavior_notes", &PyGraph::select_behavior_notes, "notes"_a, kSelf)
      .def("deselect_behavior_notes", &PyGraph::deselect_behavior_notes, "notes"_a, kSelf)
      .def("select_engines", &PyGraph::select_engines, "engine_names"_a, kSelf,
           "Keeps the plans that use an engine whose name contains one of these. Some engines are listed only then.")
      .def("deselect_engines", &PyGraph::deselect_engines, "engine_names"_a, kSelf,
           "Drops the plans whose name contains one of these.")
      .def("deselect_workspace_greater_than", &PyGraph::deselect_workspace_greater_than, "workspace"_a, kSelf)
      .def("deselect_shared_mem_greater_than", &PyGraph::deselect_shared_mem_greater_than, "shared_memory"_a, kSelf);
}

/// Defines a method whose last parameters are a handle and the three lists of overrides.
template <class Function, class... Extra>
void def_with_overrides(Class& type, const char* name, const char* documentation, Function function, Extra... extra) {
  type.def(name, function, extra..., "handle"_a = nb::none(), "override_uids"_a = nb::none(),
           "override_shapes"_a = nb::none(), "override_strides"_a = nb::none(), documentation);
}

void bind_running(Class& type) {
  def_with_overrides(type, "get_workspace_size", "In bytes.",
                     [](const PyGraph& graph, OptionalHandle /*handle*/, Uids uids, Shapes dims, Shapes strides) {
                       return graph.workspace_bytes(kSelected, {std::move(uids), std::move(dims), std::move(strides)});
                     });
  def_with_overrides(
      type, "get_workspace_size_plan_at_index", "In bytes.",
      [](const PyGraph& graph, int64_t index, OptionalHandle /*handle*/, Uids uids, Shapes dims, Shapes strides) {
        return graph.workspace_bytes(index, {std::move(uids), std::move(dims), std::move(strides)});
      },
      "index"_a);
  def_with_overrides(
      type, "execute",
      "Runs the selected plan; on a GPU, asynchronously on the handle's stream. Keys are tensors or uids. Buffers are "
      "arrays or addresses. The overrides give some tensors other dims and strides for this call.",
      [](const PyGraph& graph, const Pack& pack, nb::handle workspace, OptionalHandle handle, Uids uids, Shapes dims,
         Shapes strides) {
        graph.run(&Library::graph_execute, handle, pack, workspace, kSelected,
                  {std::move(uids), std::move(dims), std::move(strides)});
      },
      "tensor_to_device_buffer"_a, "workspace"_a.none());
  def_with_overrides(
      type, "execute_plan_at_index", "As execute, with another plan that has been built.",
      [](const PyGraph& graph, const Pack& pack, nb::handle workspace, int64_t index, OptionalHandle handle, Uids uids,
         Shapes dims, Shapes strides) {
        graph.run(&Library::graph_execute, handle, pack, workspace, index,
                  {std::move(uids), std::move(dims), std::move(strides)});
      },
      "tensor_to_device_buffer"_a, "workspace"_a.none(), "index"_a);

  type.def("get_autotune_workspace_size", &PyGraph::get_autotune_workspace_size, "Enough for any plan.")
      .def(
          "autotune",
          [](PyGraph& graph, const Pack& pack, nb::handle workspace, OptionalHandle handle) {
            graph.run(&Library::graph_autotune, handle, pack, workspace, kSelected, {});
          },
          "tensor_to_device_buffer"_a, "workspace"_a.none(), "handle"_a = nb::none(),
          "Builds every plan, times them on these buffers, and selects the fastest, with which later builds of such a "
          "graph start. Inputs keep their contents, even those that an output shares; other outputs do not.")
      .def("is_tuned", &PyGraph::is_tuned,
           "Whether the plan that would run won an autotuning, in this process or an earlier one.")
      .def(
          "compile_ahead", [](PyGraph& graph) { check_unlocked([&] { return graph.compile_ahead(); }); },
          "Compiles the best plan, and on the spare cores the kernels that other sizes are likely to choose.")
      .def(
          "warmup", [](PyGraph& graph, OptionalHandle handle) { check(graph.warmup(graph.context(handle))); },
          "handle"_a = nb::none(), "Loads the kernels, so that the first call costs no more than later ones.")
      .def("_get_variant_pack_uids_sorted", &PyGraph::get_variant_pack_uids_sorted)
      .def(
          "_execute_with_ptrs",
          [](const PyGraph& graph, nb::handle buffers, nb::handle workspace, OptionalHandle handle) {
            graph.run(&Library::graph_execute, handle, buffers, workspace, kSelected, {});
          },
          "user_ptrs"_a, "workspace"_a.none(), "handle"_a.none())
      .def(
          "_execute_with_raw_ptrs",
          [](const PyGraph& graph, uintptr_t buffers, int count, uintptr_t workspace, OptionalHandle handle) {
            check(
                graph.execute(graph.context(handle), static_cast<void**>(pointer(buffers)), count, pointer(workspace)));
          },
          "user_ptrs_array"_a, "n_user"_a, "workspace"_a, "handle"_a.none());

  const auto def_cuda_graph = [&](const char* name, auto function, const char* documentation) {
    type.def(
        name,
        [function](const PyGraph& graph, OptionalHandle handle, const Pack& pack, nb::handle workspace, uintptr_t to) {
          graph.run(function, handle, pack, workspace, kSelected, {}, pointer(to));
        },
        "handle"_a.none(), "var_pack"_a, "workspace"_a.none(), "cuda_graph"_a, documentation);
  };
  def_cuda_graph("populate_cuda_graph", &Library::graph_populate_cuda_graph, "Puts the work into an empty CUDA graph.");
  def_cuda_graph("update_cuda_graph", &Library::graph_update_cuda_graph, "Gives that work other buffers and scalars.");
}

void restore(PyGraph& graph, OptionalHandle handle, nb::handle saved) {
  if (nb::isinstance<nb::str>(saved)) return check(graph.deserialize_json(nb::cast<std::string>(saved)));
  if (!nb::isinstance<nb::sequence>(saved))
    throw nb::type_error("deserialize takes bytes, a list of them, or JSON text");
  const nb::bytes bytes(saved);
  const auto* first = static_cast<const uint8_t*>(bytes.data());
  check(graph.deserialize(graph.context(handle), {first, first + bytes.size()}));
}

void bind_saving(Class& type) {
  type.def(
          "serialize",
          [](const PyGraph& graph) {
            std::vector<uint8_t> bytes;
            check(graph.serialize(bytes));
            return bytes;
          },
          "The description and the selected plan, as a list of byte values.")
      .def("deserialize", &restore, "handle_"_a.none(), "pyobj"_a)
      .def(
          "deserialize", [](PyGraph& graph, nb::handle saved) { restore(graph, {}, saved); }, "pyobj"_a,
          "Restores a plan, which is ready to execute by uid, or from text a description, which has yet to be built.")
      .def(
          "key",
          [](const PyGraph& graph) {
            graph.require_valid();
            return graph.key();
          },
          "A hash of the description without its names.")
      .def(
          "explain", [](const PyGraph& graph) { return graph.text(TREADLE_TEXT_EXPLAIN); },
          "Which engine runs each step of the selected plan, and why the others declined.")
      .def(
          "to_dot", [](const PyGraph& graph) { return graph.text(TREADLE_TEXT_DOT); },
          "A picture for Graphviz, with the fused steps once there is a plan.")
      .def("__repr__", &PyGraph::print);
}

}  // namespace

void bind_graph(nb::module_& module) {
  Class type(module, "GraphBase");
  bind_declaring(type);
  bind_building(type);
  bind_plans(type);
  bind_running(type);
  bind_saving(type);
}

}  // namespace treadle::python
