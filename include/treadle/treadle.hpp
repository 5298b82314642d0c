// treadle's C++ interface: header-only C++17 over treadle.h. See docs/cpp.md.
#pragma once

#include "treadle/basic_graph.hpp"
#include "treadle/direct.hpp"
#include "treadle/ops/all.hpp"

namespace treadle::graph {

/// Describe tensors and operations, build once, execute many times.
class Graph : public BasicGraph<Graph>, public Operations<Graph> {
 public:
  Graph() = default;
  Graph(const Graph&) = default;
  Graph(Graph&&) = default;
  Graph& operator=(const Graph&) = default;
  Graph& operator=(Graph&&) = default;
  virtual ~Graph() = default;
};

template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, const Graph& graph) {
  return stream << graph.print();
}

/// Lets nlohmann::json convert a graph.
template <class Json, class = typename Json::object_t>
void to_json(Json& json, const Graph& graph) {
  graph.serialize(json);
}

}  // namespace treadle::graph
