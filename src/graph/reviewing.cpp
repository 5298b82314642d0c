// The Builder's two ways of getting past a change of view without a copy: moving the view to the loads of the work
// before it, and moving the work after it to the other side.
#include <algorithm>

#include "graph/builder.h"

namespace treadle {
namespace {

bool is_same_memory(const View& a, const View& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.dims == b.dims && same_layout(a.dims, a.strides, b.strides);
}

}  // namespace

std::optional<Value> Builder::review(Value value, const ViewChange& change) {
  if ((*this)[value].is_cheap()) return rebuild(value, change, false);
  const Dims dims = value.dims();
  if (!change((*this)[value].home.value_or(View{.dims = dims, .strides = packed_strides(dims, layout_of(value))})))
    return std::nullopt;
  return load(*change(stored(value)));
}

std::optional<Value> Builder::rebuild(Value value, const ViewChange& change, bool takes_contents) {
  const Dims dims = value.dims(), new_dims = change({.dims = dims, .strides = Dims(dims.size())}).value().dims;
  std::unordered_map<int, Value> rebuilt;
  for (const int id : std::vector<int>((*this)[value].recipe)) {
    Instruction copy = program_.instructions[id];
    Value& result = rebuilt[id] = {this, id};
    if (copy.dims.empty()) continue;
    // What has been stored is not computed again: the store may have overwritten its inputs.
    if (copy.home) copy = {.term = {Term::Kind::kRead}, .operand = Operand{Operand::Role::kLoad, *copy.home}};
    for (int& argument : copy.term.arguments) {
      if (argument != Term::kNone) argument = rebuilt[argument].id;
    }
    if (copy.operand) {
      const std::optional<View> view = change(copy.operand->view.broadcast_to(dims));
      if (!view) return std::nullopt;
      copy.operand->view = *view;
    }
    if (copy.term.kind != Term::Kind::kRead) {
      result = add({.term = copy.term, .dims = new_dims, .operand = copy.operand});
    } else if (copy.operand->role != Operand::Role::kLoad) {
      result = read(*copy.operand);
    } else {
      const auto contents = takes_contents ? contents_of(copy.operand->view.buffer) : std::nullopt;
      result = contents && is_same_memory(*(*this)[*contents].home, copy.operand->view) ? *contents
                                                                                        : load(copy.operand->view);
    }
  }
  return broadcast(rebuilt[value.id], new_dims);
}

std::optional<Value> Builder::contents_of(BufferId buffer) {
  const auto found = contents_.find(buffer);
  return found == contents_.end() ? std::nullopt : std::optional(Value{this, found->second});
}

bool Builder::store_at_source(Value value, const View& view) {
  // Of the values that it sees whole through a view, the latest, since it cannot be computed before that one.
  std::optional<Value> source;
  AxisList order;
  for (const int id : (*this)[value].recipe) {
    const std::optional<View>& seen = program_.instructions[id].home;
    const auto contents = seen ? contents_of(seen->buffer) : std::nullopt;
    if (!contents || (source && contents->id < source->id) || contents->id == id || seen->dims != view.dims) continue;
    if (volume(seen->dims) != volume(contents->dims()) || !is_dense(seen->dims, seen->strides)) continue;
    source = contents;
    order = layout_order(seen->dims, seen->strides);
  }
  if (!source || volume(view.dims) == 0) return false;

  const View home = *(*this)[*source].home;
  const AxisList source_order = layout_order(home.dims, home.strides);
  const auto undo = [&](const View& seen) -> std::optional<View> {
    const auto reshaped = seen.permute(order).reshape(permuted(home.dims, source_order));
    return reshaped ? std::optional(reshaped->permute(inverse(source_order))) : std::nullopt;
  };
  const std::optional<View> destination = undo(view);
  const std::optional<Value> moved = destination ? rebuild(value, undo, true) : std::nullopt;
  if (moved) store_here(*moved, *destination);
  return moved.has_value();
}

}  // namespace treadle
