#include "engines/map/teams.h"

#include "engines/map/terms.h"

namespace treadle::map {

Fastest fastest_of(const Expression& expression, AxisSet reduced) {
  const bool is_kept = volume(expression.dims, ~reduced) > 1 && !contains(reduced, expression.memory_order().back());
  return is_kept ? Fastest::kKept : Fastest::kReduced;
}

int state_parts(Reducer reducer) { return reducer == Reducer::kSquaredDeviation ? 3 : 1; }

int state_bytes(const Reduction::Input& input) {
  return static_cast<int>(bytes_of(input.dtype, state_parts(input.reducer)));
}

void restore_axes(std::vector<View>& states, const Dims& dims, const AxisList& order) {
  for (View& state : states) {
    state.dims = padded_to_rank(dims, rank_of(dims) + 1, state.dims.front());
    state.strides = padded_to_rank(packed_strides(dims, order), rank_of(dims) + 1, volume(dims));
  }
}

AxisSet TeamKernel::reduced_axes() const {
  const int rank = rank_of(body.dims);
  return fastest == Fastest::kKept ? all_axes(rank - kept_rank) : all_axes(rank) & ~all_axes(kept_rank);
}

int64_t TeamKernel::kept() const { return volume(body.dims, ~reduced_axes()) / results(); }

int64_t TeamKernel::reduced() const {
  const int64_t points = volume(body.dims, reduced_axes());
  return fastest == Fastest::kKept ? points : mapping.runs_in(points);
}

int TeamKernel::runs_in_sector() const {
  return std::max(kernels::map::kSectorBits / (mapping.width * major_bits(body)), 1);
}

bool TeamKernel::allows_runs(int runs) const {
  return fastest == Fastest::kKept || mapping.width > 1 || runs < kernels::map::kStretchRuns ||
         reduced() >= kWarpThreads * runs;
}

std::vector<View> TeamKernel::store_states(int axis, AxisSet shared_axes, int64_t count, Launches& launches) {
  const Dims result_dims = treadle::reduced(body.dims, shared_axes);
  const Dims all_dims = padded_to_rank(result_dims, rank_of(result_dims) + 1, count);
  tail = {result_dims};
  tail.dims[axis] = count;
  std::vector<View> views;
  for (size_t input = 0; input < inputs.size(); ++input) {
    for (int part = 0; part < state_parts(inputs[input].reducer); ++part) {
      View view =
          views.emplace_back(launches.allocate(inputs[input].dtype, all_dims, row_major_order(rank_of(all_dims))));
      view.dims = tail.dims;
      view.strides[axis + 1] = view.strides.front();
      view.strides.erase(view.strides.begin());
      const int anchor = static_cast<int>(input + part * inputs.size());
      add_store(tail, add_term(tail, {.kind = Term::Kind::kAnchor, .dtype = view.dtype, .index = anchor}), view);
    }
  }
  return views;
}

StructWriter TeamKernel::config(int blocks_per_sm, bool may_split) const {
  std::vector<std::string> reducers;
  reducers.reserve(inputs.size());
  for (const Reduction::Input& input : inputs) reducers.push_back(reducer_type(input.reducer, input.dtype));
  return mapping.config(blocks_per_sm)
      .expression("kFastest", fastest == Fastest::kKept ? "map::Fastest::kKept" : "map::Fastest::kReduced")
      .constant("kKeptRank", kept_rank)
      .constant("kMaySplit", may_split)
      .type("Reducers", format("TypeList<{}>", join(reducers, ", ")));
}

ChooseAccess TeamKernel::body_access() const { return is_general ? general_access : mapping.chooser(); }

ChooseAccess TeamKernel::tail_access() const {
  return tail_width > 1 && !mapping.lead ? Mapping{.width = tail_width, .run_axes = ~AxisSet{0}}.chooser()
                                         : general_access;
}

std::string TeamKernel::definitions(const StructWriter& config) const {
  return config.str() + fusion_source("Body", body, body_access()) + fusion_source("Tail", tail, tail_access());
}

void TeamKernel::append_shape(Arguments& arguments, int buffer_bytes) const {
  arguments.append(kernels::map::TeamShape{kept(), reduced(), mapping.divisor(members * columns),
                                           mapping.divisor(splits), teams, members, columns, buffer_bytes});
}

void TeamKernel::append_box_and_operands(Arguments& arguments) const {
  mapping.append_box(arguments, body.dims);
  append_operands(arguments, body, body_access());
  append_operands(arguments, tail, tail_access());
}

}  // namespace treadle::map
