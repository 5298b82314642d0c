// A node's ports and attributes, by name.
#pragma once

#include "graph/graph.h"
#include "graph/op_def.h"
#include "support/error.h"

namespace treadle {

class NodeReader {
 public:
  NodeReader(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  /// Whether an input, output or attribute is set. A name that the op lacks is not, so ops can share code.
  bool has(std::string_view name) const;

  /// An input or an output.
  const Tensor& tensor(std::string_view port, size_t position = 0) const { return graph_.tensors[id(port, position)]; }
  const Dims& dims(std::string_view port) const { return tensor(port).dims; }
  size_t list_size(std::string_view port) const;

  /// T is as the op declares it. Throws ATTRIBUTE_NOT_SET.
  template <class T>
  T get(std::string_view name) const {
    if constexpr (std::is_same_v<T, double> || std::is_same_v<T, Dims>) {
      return std::get<T>(attribute(name));
    } else {
      return static_cast<T>(std::get<int64_t>(attribute(name)));
    }
  }
  template <class T>
  T get_or(std::string_view name, const T& fallback) const {
    return has(name) ? get<T>(name) : fallback;
  }
  bool flag(std::string_view name) const { return get_or(name, false); }

  /// An attribute that names an axis of a tensor; a negative one counts from the end.
  int axis(std::string_view name, std::string_view port, int64_t fallback = -1) const;

  /// The node's compute type, widened.
  Dtype compute_dtype() const { return widened(dtype_of(node_.compute_type)); }

  const Graph& graph() const { return graph_; }
  const Node& node() const { return node_; }
  TensorId id(std::string_view port, size_t position = 0) const;

  /// "B ('weights', dims [4, 8])".
  std::string describe(std::string_view port, size_t position = 0) const;

  /// The message starts with the node's op and name.
  template <class... Args>
  [[noreturn]] void fail(Status status, fmt::format_string<Args...> pattern, Args&&... arguments) const {
    treadle::fail(status, "{} '{}': {}", node_.op->name, node_.name,
                  treadle::format(pattern, std::forward<Args>(arguments)...));
  }

 private:
  const Attribute& attribute(std::string_view name) const;

  const Graph& graph_;
  const Node& node_;
};

}  // namespace treadle
