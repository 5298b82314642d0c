// Builds the program of primitives that a graph is lowered to.
#pragma once

#include <unordered_map>

#include "graph/program.h"
#include "graph/value.h"

namespace treadle {

class Builder {
 public:
  const Program& program() const { return program_; }
  Program release() && { return std::move(program_); }
  const Instruction& operator[](Value value) const { return program_.instructions[value.id]; }

  /// Later instructions belong to this node.
  void begin_node(int node) { node_ = node; }
  /// Reuses an equal instruction where that is safe.
  Value add(Instruction instruction);

  // ---- Values from nowhere ----

  Value constant(double value, Dtype dtype);
  /// A number that stays out of generated source.
  Value parameter(double value, Dtype dtype);
  Value integer_parameter(int64_t value, Dtype dtype);
  /// `first` plus each point's coordinates times `steps`; int32 where that and the dims are well inside its range.
  Value index(const Dims& dims, const Dims& steps, int64_t first = 0);
  /// Each point's coordinate along one axis; the other axes have extent 1.
  Value coordinate(const Dims& dims, int axis);
  std::vector<Value> coordinates(const Dims& dims);
  /// Stands for a value that a kernel will supply; see `function`.
  Value placeholder(const Dims& dims, Dtype dtype);

  // ---- Memory ----

  /// A buffer of the caller's. `slot` is its place in the call.
  BufferId bind(int slot, std::string_view name, int64_t bytes);
  /// Workspace, uninitialised.
  View allocate(Dtype dtype, const Dims& dims, const Dims& strides) { return program_.allocate(dtype, dims, strides); }
  Value load(const View& view);
  Value load_host_value(const View& view);
  /// Casts and broadcasts the value to the view. Two stores must not overlap; a scatter or an anchor may overwrite one.
  /// Returns the value that later work should use.
  Value store(Value value, const View& view);
  /// The same into a caller's buffer. A value that fills a workspace buffer of that layout is made there instead.
  Value deliver(Value value, const View& view);
  /// `offset` counts elements from the view's first. With a block, only its first point writes.
  Value gather(const View& view, Value offset, Value mask);
  void scatter(Value value, const View& view, Value offset, Value mask, Block block = {});

  /// Where the value lies in memory; it is put in the workspace if it lies nowhere yet.
  View stored(Value value);
  /// The same, with the given strides.
  View stored(Value value, const Dims& strides);
  /// Work on what is loaded from the buffer will not be moved into the step that stores it.
  void seal(BufferId buffer) { contents_.erase(buffer); }
  /// The axis order that suits the value: that of the memory it is computed from, unless it was told another.
  AxisList layout_of(Value value) const;
  void prefer_layout(Value value, const AxisList& order);

  // ---- Anchors ----

  /// One whose result stays in registers for the work that follows it.
  Value anchor(std::shared_ptr<const Anchor> anchor, const Dims& dims, Dtype dtype);
  /// One that writes its own outputs.
  void run(std::shared_ptr<const Anchor> anchor);
  /// An expression over `dims` for an anchor to carry. Its anchor i is `placeholders[i]` and it yields `results`.
  /// Throws unless the way from the former to the latter is pointwise.
  Expression function(const Dims& dims, const std::vector<Value>& placeholders, const std::vector<Value>& results);

  /// Gives nothing for a view whose strides cannot express the change.
  using ViewChange = std::function<std::optional<View>(const View&)>;
  /// Applies a change of view to a value: to the loads that it is computed from if that is cheap, else to its memory.
  std::optional<Value> review(Value value, const ViewChange& change);

 private:
  Value read(Operand operand);
  void store_here(Value value, const View& view);
  /// If a cheap value follows a view of some computed value, stores it from that value's own step.
  bool store_at_source(Value value, const View& view);
  /// A cheap value over changed views. With `takes_contents`, a load of a whole stored value becomes that value.
  std::optional<Value> rebuild(Value value, const ViewChange& change, bool takes_contents);
  std::optional<Value> contents_of(BufferId buffer);
  bool fills_its_buffer(const View& view) const;
  Value offsets_of(const View& view);
  std::vector<int> recipe_of(const Instruction& instruction) const;

  Program program_;
  int node_ = 0;
  std::unordered_multimap<uint64_t, int> by_hash_;
  std::unordered_map<BufferId, int> contents_;  ///< The buffers that one store fills, and its value.
};

}  // namespace treadle
