// What an op's `decompose` works with.
#pragma once

#include "graph/builder.h"
#include "graph/node_reader.h"

namespace treadle {

class TensorValues;

class Lowering : public NodeReader {
 public:
  Lowering(const Graph& graph, const Node& node, Builder& builder, TensorValues& values)
      : NodeReader(graph, node), builder_(builder), values_(values) {}

  Builder& builder() { return builder_; }

  /// An input in its own type. Reordered and vectorised layouts are already undone.
  Value raw(std::string_view port, size_t position = 0);
  /// An input in the node's compute type.
  Value in(std::string_view port, size_t position = 0);
  /// An input in memory, for an anchor. A ragged tensor comes with its dims and strides as declared.
  View view(std::string_view port) { return builder_.stored(raw(port)); }
  /// The earlier node whose output is this input, for an op that looks through it.
  std::optional<Lowering> producer(std::string_view port) const;
  /// The memory of an input whose reordering the op undoes itself.
  View reordered(std::string_view port);
  /// The offsets of a ragged input or output.
  std::optional<View> ragged_offsets(std::string_view port);
  /// A number in the compute type that stays out of generated source.
  Value number(double value) { return builder_.parameter(value, compute_dtype()); }

  /// Rounds and broadcasts the value to the output, if the node has it.
  void out(std::string_view port, Value value);
  /// The same for pieces that lie one after another along an axis. A piece without a value is left as it is.
  void out_in_pieces(std::string_view port, int axis, const std::vector<std::pair<int64_t, Value>>& extents_and_values);
  /// Memory for an output that the op writes itself, before it returns.
  View destination(std::string_view port);
  /// For an output with an element for each block of `value`, which is constant within them (with no block, for each of
  /// its elements). The output may be larger; the rest of it is cleared.
  void out_per_block(std::string_view port, Value value, Block block);

  /// Throws if the op treated a ragged tensor as a dense one.
  void check_ragged_tensors_were_handled() const;

 private:
  std::vector<TensorId> handled_ragged_;
  Builder& builder_;
  TensorValues& values_;
};

}  // namespace treadle
