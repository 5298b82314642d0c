// Everything that a graph does besides its operations. The C++ Graph and Python's pygraph both derive from it.
#pragma once

#include "treadle/detail/graph_state.hpp"

namespace treadle::graph {

/// A `Pack` maps uids or tensors to buffers, as std::unordered_map<int64_t, void*> does.
template <class Self>
class BasicGraph {
 protected:
  using Library = detail::Library;
  using Uids = std::vector<int64_t>;
  using Shapes = std::vector<std::vector<int64_t>>;
  using UidPack = std::unordered_map<int64_t, void*>;

 public:
  // ---- Settings ----

  Self& set_name(const std::string& name) { return set(settings().name, name); }
  /// The type of a tensor that has none and is not virtual.
  Self& set_io_data_type(DataType_t type) { return set(settings().io_data_type, type); }
  /// The type of a virtual tensor that has none.
  Self& set_intermediate_data_type(DataType_t type) { return set(settings().intermediate_data_type, type); }
  Self& set_compute_data_type(DataType_t type) { return set(settings().compute_data_type, type); }
  Self& set_sm_count(int32_t count) { return set(state_.sm_count, count); }
  Self& set_sm_version(int32_t version) { return set(state_.sm_version, version); }
  Self& set_device_properties(const std::shared_ptr<const DeviceProperties>& gpu) {
    return set(state_.properties, gpu);
  }
  /// These three change nothing: every graph shares its kernels, and takes overrides.
  Self& set_dynamic_shape_enabled(bool /*is_enabled*/) { return self(); }
  Self& set_override_shape_enabled(bool /*is_enabled*/) { return self(); }
  Self& set_kernel_cache(const std::shared_ptr<KernelCache>& /*cache*/) { return self(); }

  // ---- Tensors ----

  TensorPtr tensor(const Tensor_attributes& attributes) { return detail::new_tensor(attributes); }
  template <class T, class = detail::IfScalar<T>>
  TensorPtr tensor(const T& value, ScalarType kind) {
    return tensor(Tensor_attributes(value, kind));
  }
  /// A copy, without the name and uid.
  TensorPtr tensor_like(const TensorPtr& model, const std::string& name = {}) {
    return tensor(Tensor_attributes(*model).clear_uid().set_name(name));
  }
  error_t query_tensor_attributes_of_uid(int64_t uid, Tensor_attributes& found) const {
    size_t count = 0;
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_tensor_count, &count));
    for (size_t index = 0; index < count; ++index) {
      treadle_tensor candidate{};
      TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_tensor, index, &candidate));
      if (candidate.uid == uid) return detail::Description::read_tensor(state_.graph(), index, found);
    }
    return {error_code_t::INVALID_VALUE, "no tensor of the graph has the uid " + std::to_string(uid)};
  }

  // ---- Building ----

  /// Checks the graph, and fills in the dims, strides and types that were left unset.
  error_t validate() { return complete(false); }
  /// Validates, and gives a uid to each tensor that has none.
  error_t build_operation_graph() { return complete(true); }
  error_t build_operation_graph(Handle handle) { return on(handle).build_operation_graph(); }

  /// Ranks the plans.
  error_t create_execution_plans(const std::vector<HeurMode_t>& modes) {
    TREADLE_RETURN_IF_BAD(build_operation_graph());
    return state_.plan(modes);
  }
  /// Fails, with the reasons, if the filters have left no plan.
  error_t check_support() {
    TREADLE_RETURN_IF_BAD(state_.apply_filters());
    return state_.ask(&Library::graph_check_support);
  }
  error_t check_support(Handle /*handle*/) { return check_support(); }

  /// Compiles the best plan, or all of them (in parallel, whatever the last argument says).
  error_t build_plans(BuildPlanPolicy_t policy = BuildPlanPolicy_t::HEURISTICS_CHOICE, bool /*in_parallel*/ = false) {
    TREADLE_RETURN_IF_BAD(state_.apply_filters());
    if (policy == BuildPlanPolicy_t::ALL) return state_.ask(&Library::graph_build_all);
    return build_plan_at_index(TREADLE_SELECTED_PLAN);
  }
  error_t build_plans(Handle /*handle*/, BuildPlanPolicy_t policy = BuildPlanPolicy_t::HEURISTICS_CHOICE,
                      bool in_parallel = false) {
    return build_plans(policy, in_parallel);
  }
  /// Compiles a plan and selects it. Several threads may call it.
  error_t build_plan_at_index(int64_t index) { return state_.ask(&Library::graph_build, index); }
  error_t build_plan_at_index(Handle /*handle*/, int64_t index) { return build_plan_at_index(index); }

  /// All the steps above.
  error_t build(const std::vector<HeurMode_t>& modes, BuildPlanPolicy_t policy = BuildPlanPolicy_t::HEURISTICS_CHOICE,
                bool in_parallel = false) {
    TREADLE_RETURN_IF_BAD(create_execution_plans(modes));
    TREADLE_RETURN_IF_BAD(check_support());
    return build_plans(policy, in_parallel);
  }
  error_t build(Handle handle, const std::vector<HeurMode_t>& modes,
                BuildPlanPolicy_t policy = BuildPlanPolicy_t::HEURISTICS_CHOICE, bool in_parallel = false) {
    return on(handle).build(modes, policy, in_parallel);
  }

  // ---- Plans ----

  /// 0 until plans are created.
  int64_t get_execution_plan_count() const {
    int64_t count = 0;
    return state_.ask(&Library::graph_plan_count, &count).is_good() ? count : 0;
  }
  error_t get_plan_name(std::string& name) const { return get_plan_name_at_index(TREADLE_SELECTED_PLAN, name); }
  error_t get_plan_name_at_index(int64_t index, std::string& name) const {
    return read_plan(index, [&](const treadle_plan_info& plan) { name = plan.name; });
  }
  /// Of the plan that was built.
  error_t get_behavior_notes(std::vector<BehaviorNote_t>& notes) const {
    bool is_built = false;
    TREADLE_RETURN_IF_BAD(read_plan(TREADLE_SELECTED_PLAN, [&](const auto& plan) { is_built = plan.is_built != 0; }));
    if (!is_built) return {error_code_t::GRAPH_EXECUTION_FAILED, "no plan is built yet; ask for one by its index"};
    return get_behavior_notes_for_plan_at_index(TREADLE_SELECTED_PLAN, notes);
  }
  error_t get_behavior_notes_for_plan_at_index(int64_t index, std::vector<BehaviorNote_t>& notes) const {
    return read_plan(index, [&](const treadle_plan_info& plan) { unpack(plan.behavior_notes, notes); });
  }
  error_t get_numeric_notes_for_plan_at_index(int64_t index, std::vector<NumericalNote_t>& notes) const {
    return read_plan(index, [&](const treadle_plan_info& plan) { unpack(plan.numerical_notes, notes); });
  }

  /// The engines that can run the graph's largest step. Each of ours has one knob, KERNEL_CFG.
  error_t get_engine_count(int64_t& count) {
    treadle_integers engines{};
    TREADLE_RETURN_IF_BAD(create_execution_plans({}));
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_engines, &engines));
    count = static_cast<int64_t>(engines.count);
    return {};
  }
  error_t get_knobs_for_engine(int64_t engine, std::vector<Knob>& knobs) {
    const treadle_knob* knob = nullptr;
    size_t count = 0;
    TREADLE_RETURN_IF_BAD(create_execution_plans({}));
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_engine_knobs, engine, &knob, &count));
    for (knobs.clear(); knobs.size() < count; ++knob)
      knobs.emplace_back(static_cast<KnobType_t>(knob->type), knob->highest, knob->lowest, knob->step);
    return {};
  }
  /// Appends a plan.
  error_t create_execution_plan(int64_t engine, const std::unordered_map<KnobType_t, int64_t>& knobs) {
    detail::Scratch<treadle_knob_value> values(knobs.size());
    size_t count = 0;
    for (const auto& [type, value] : knobs) values[count++] = {static_cast<treadle_knob_type>(type), value};
    TREADLE_RETURN_IF_BAD(create_execution_plans({}));
    return state_.ask(&Library::graph_add_plan_by_knobs, engine, values.data(), count);
  }
  /// What create_execution_plan takes to make that plan again.
  error_t get_engine_and_knobs_at_index(int64_t index, int64_t& engine,
                                        std::unordered_map<KnobType_t, int64_t>& knobs) const {
    const treadle_knob_value* knob = nullptr;
    size_t count = 0;
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_plan_knobs, index, &knob, &count));
    for (knobs.clear(); count-- > 0; ++knob) knobs[static_cast<KnobType_t>(knob->type)] = knob->value;
    return read_plan(index, [&](const treadle_plan_info& plan) { engine = plan.engine; });
  }

  // ---- Filters ----

  Self& select_numeric_notes(const std::vector<NumericalNote_t>& notes) {
    return filter(TREADLE_SELECT_NUMERICAL_NOTE, notes);
  }
  Self& deselect_numeric_notes(const std::vector<NumericalNote_t>& notes) {
    return filter(TREADLE_DESELECT_NUMERICAL_NOTE, notes);
  }
  Self& select_behavior_notes(const std::vector<BehaviorNote_t>& notes) {
    return filter(TREADLE_SELECT_BEHAVIOR_NOTE, notes);
  }
  Self& deselect_behavior_notes(const std::vector<BehaviorNote_t>& notes) {
    return filter(TREADLE_DESELECT_BEHAVIOR_NOTE, notes);
  }
  /// Keeps the plans that use an engine whose name contains one of these. Some engines are listed only then.
  Self& select_engines(const std::vector<std::string>& names) { return filter_names(TREADLE_SELECT_ENGINE, names); }
  /// Drops the plans whose name contains one of these.
  Self& deselect_engines(const std::vector<std::string>& names) { return filter_names(TREADLE_DESELECT_ENGINE, names); }
  Self& deselect_workspace_greater_than(int64_t bytes) { return filter(TREADLE_LIMIT_WORKSPACE, std::array{bytes}); }
  Self& deselect_shared_mem_greater_than(int64_t bytes) {
    return filter(TREADLE_LIMIT_SHARED_MEMORY, std::array{bytes});
  }

  // ---- Workspace. The forms that return a size give 0 where there is no such plan. ----

  error_t get_workspace_size(int64_t& bytes) const {
    return get_workspace_size_plan_at_index(TREADLE_SELECTED_PLAN, bytes);
  }
  error_t get_workspace_size(Handle handle, int64_t& bytes, const Uids& uids, const Shapes& dims,
                             const Shapes& strides) const {
    return get_workspace_size_plan_at_index(handle, TREADLE_SELECTED_PLAN, bytes, uids, dims, strides);
  }
  int64_t get_workspace_size() const { return get_workspace_size_plan_at_index(TREADLE_SELECTED_PLAN); }
  error_t get_workspace_size_plan_at_index(int64_t index, int64_t& bytes) const {
    return state_.workspace_bytes(index, nullptr, bytes);
  }
  error_t get_workspace_size_plan_at_index(Handle /*handle*/, int64_t index, int64_t& bytes, const Uids& uids,
                                           const Shapes& dims, const Shapes& strides) const {
    const detail::Overrides overrides{uids, dims, strides};
    TREADLE_RETURN_IF_BAD(overrides.check());
    return state_.workspace_bytes(index, &overrides, bytes);
  }
  int64_t get_workspace_size_plan_at_index(int64_t index) const {
    int64_t bytes = 0;
    return get_workspace_size_plan_at_index(index, bytes).is_good() ? bytes : 0;
  }
  /// Enough for any plan.
  int64_t get_autotune_workspace_size() const {
    int64_t most = 0;
    for (int64_t index = get_execution_plan_count(); index-- > 0;) {
      const int64_t bytes = get_workspace_size_plan_at_index(index);
      if (bytes > most) most = bytes;
    }
    return most;
  }

  // ---- Running. On a GPU it is asynchronous, on the handle's stream. ----

  template <class Pack = UidPack>
  error_t execute(Handle handle, const Pack& pack, void* workspace) const {
    return execute_plan_at_index(handle, pack, workspace, TREADLE_SELECTED_PLAN);
  }
  /// Runs on other shapes: the listed tensors take these dims and strides.
  template <class Pack = UidPack>
  error_t execute(Handle handle, const Pack& pack, void* workspace, const Uids& uids, const Shapes& dims,
                  const Shapes& strides) const {
    return execute_plan_at_index(handle, pack, workspace, TREADLE_SELECTED_PLAN, uids, dims, strides);
  }
  /// The buffers are in the order of get_variant_pack_uids_sorted().
  error_t execute(Handle handle, void* const* buffers, int count, void* workspace) const {
    return execute(handle, std::pair(buffers, count), workspace);
  }
  template <class Pack = UidPack>
  error_t execute_plan_at_index(Handle handle, const Pack& pack, void* workspace, int64_t index) const {
    return state_.run(&Library::graph_execute, handle, pack, workspace, index, nullptr);
  }
  template <class Pack = UidPack>
  error_t execute_plan_at_index(Handle handle, const Pack& pack, void* workspace, int64_t index, const Uids& uids,
                                const Shapes& dims, const Shapes& strides) const {
    const detail::Overrides overrides{uids, dims, strides};
    TREADLE_RETURN_IF_BAD(overrides.check());
    return state_.run(&Library::graph_execute, handle, pack, workspace, index, &overrides);
  }
  error_t execute_plan_at_index(Handle handle, void* const* buffers, int count, void* workspace, int64_t index) const {
    return execute_plan_at_index(handle, std::pair(buffers, count), workspace, index);
  }
  Uids get_variant_pack_uids_sorted() const {
    Uids uids;
    for (const treadle_slot& slot : state_.slots()) uids.push_back(slot.uid);
    return uids;
  }
  /// Nothing needs preparing.
  error_t prepare_variant_pack_template() { return {}; }

  /// Builds every plan, times them on these buffers, and selects the fastest, with which later builds of such a graph
  /// start. Inputs keep their contents, even those that an output shares; other outputs do not.
  template <class Pack = UidPack>
  error_t autotune(Handle handle, const Pack& pack, void* workspace) {
    return state_.run(&Library::graph_autotune, handle, pack, workspace, TREADLE_SELECTED_PLAN, nullptr);
  }
  /// Whether the plan that would run won an autotuning, in this process or an earlier one.
  bool is_tuned() const {
    int32_t answer = 0;
    return state_.ask(&Library::graph_is_tuned, &answer).is_good() && answer != 0;
  }
  /// Compiles the best plan, and on the spare cores the kernels that other sizes are likely to choose.
  error_t compile_ahead() { return state_.ask(&Library::graph_compile_ahead); }
  /// Loads the kernels, so that the first call costs no more than later ones.
  error_t warmup(Handle handle) { return state_.ask(&Library::graph_warm_up, treadle_context(handle)); }

  /// Puts the work into an empty cudaGraph_t.
  template <class Pack = UidPack>
  error_t populate_cuda_graph(Handle handle, const Pack& pack, void* workspace, void* cuda_graph) const {
    return state_.run(&Library::graph_populate_cuda_graph, handle, pack, workspace, TREADLE_SELECTED_PLAN, nullptr,
                      cuda_graph);
  }
  /// Gives the work in a populated cudaGraph_t other buffers and scalars.
  template <class Pack = UidPack>
  error_t update_cuda_graph(Handle handle, const Pack& pack, void* workspace, void* cuda_graph) const {
    return state_.run(&Library::graph_update_cuda_graph, handle, pack, workspace, TREADLE_SELECTED_PLAN, nullptr,
                      cuda_graph);
  }

  // ---- Saving and showing ----

  /// The description with the selected plan.
  error_t serialize(std::vector<uint8_t>& bytes) const {
    treadle_bytes saved{};
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_serialize, &saved));
    const auto* first = static_cast<const uint8_t*>(saved.data);
    bytes.assign(first, first + saved.size);
    return {};
  }
  /// The restored graph is ready to execute, by uid.
  error_t deserialize(Handle handle, const std::vector<uint8_t>& bytes) {
    return on(handle).state_.restore_plan({bytes.data(), bytes.size()});
  }
  /// The description alone, as an nlohmann::json. It is null if the graph is invalid.
  template <class Json, class = typename Json::object_t>
  void serialize(Json& json) const {
    std::string text;
    json = get_text(TREADLE_TEXT_JSON, text).is_good() ? Json::parse(text) : Json();
  }
  /// The restored graph has yet to be built.
  template <class Json, class = typename Json::object_t>
  error_t deserialize(const Json& json) {
    return deserialize_json(json.dump());
  }
  error_t deserialize_json(const std::string& json) { return state_.restore_description({json.data(), json.size()}); }

  /// A hash of the description without its names. It is 0 if the graph is invalid.
  size_t key() const {
    uint64_t hash = 0;
    return refresh().is_good() && state_.ask(&Library::graph_key, &hash).is_good() ? hash : 0;
  }

  /// The description as JSON. Where this and the next two fail, they give the error's message.
  std::string print() const { return text_or_message(TREADLE_TEXT_JSON); }
  /// Which engine runs each step of the selected plan, and why the others declined.
  std::string explain() const { return text_or_message(TREADLE_TEXT_EXPLAIN); }
  /// A picture for Graphviz, with the fused steps once there is a plan.
  std::string to_dot() const { return text_or_message(TREADLE_TEXT_DOT); }

  /// For the generated operations. They cannot return a failure, so validation reports it.
  template <size_t kCount>
  std::array<TensorPtr, kCount> add_node(const char* op, detail::NodeRecord& node,
                                         const detail::Result (&results)[kCount]) {
    node.op = op;
    std::array<TensorPtr, kCount> tensors;
    static_cast<void>(state_.description.add(std::move(node), results, tensors.data(), kCount));
    return tensors;
  }

 protected:
  error_t get_text(treadle_text_kind kind, std::string& text) const {
    const char* result = nullptr;
    TREADLE_RETURN_IF_BAD(refresh());
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_text, kind, &result));
    text = result;
    return {};
  }
  /// For the calls that only look. They must not cost a graph its plans, so they show a planned one as it was planned.
  /// Sending the record does not change what it says, though callbacks need a graph that they can add to.
  error_t refresh() const {
    return state_.is_planned() ? error_t() : state_.update(&const_cast<BasicGraph*>(this)->self());
  }

  mutable detail::GraphState state_;

 private:
  Self& self() { return static_cast<Self&>(*this); }
  detail::Description::Settings& settings() { return state_.description.change_settings(); }
  template <class T>
  Self& set(T& field, const T& value) {
    field = value;
    return self();
  }
  BasicGraph& on(Handle handle) { return set(state_.device, handle.device); }

  error_t complete(bool with_uids) {
    TREADLE_RETURN_IF_BAD(state_.update(&self()));
    return state_.description.read_back(state_.graph(), with_uids);
  }
  Self& filter_names(treadle_filter_kind kind, const std::vector<std::string>& names) {
    for (const std::string& name : names) state_.add_filter(kind, 0, name);
    return self();
  }
  template <class Reader>
  error_t read_plan(int64_t index, Reader read) const {
    treadle_plan_info plan{};
    TREADLE_RETURN_IF_BAD(state_.ask(&Library::graph_plan_info, index, &plan));
    read(plan);
    return {};
  }
  template <class Note>
  static void unpack(uint32_t bits, std::vector<Note>& notes) {
    notes.clear();
    for (int note = 0; note < enum_count<Note>(); ++note) {
      if ((bits >> note & 1) != 0) notes.push_back(static_cast<Note>(note));
    }
  }
  template <class Values>
  Self& filter(treadle_filter_kind kind, const Values& values) {
    for (const auto value : values) state_.add_filter(kind, static_cast<int64_t>(value));
    return self();
  }
  std::string text_or_message(treadle_text_kind kind) const {
    std::string text;
    const error_t error = get_text(kind, text);
    return error.is_good() ? text : error.err_msg;
  }
};

}  // namespace treadle::graph
