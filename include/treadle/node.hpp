// What the user says about one operation: its ports and attributes, by name. The classes in ops/ fill it in.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <utility>

#include "treadle/tensor.hpp"

namespace treadle::graph {

class Graph;

/// Adds pointwise nodes to the graph, from the tensor that it is given to the one that it returns.
using TensorFunction = std::function<TensorPtr(std::shared_ptr<Graph>, TensorPtr)>;

/// Whole numbers, or anything with a numerator and a denominator.
class Fractions {
 public:
  struct Fraction {
    int64_t numerator;
    int64_t denominator;
  };

  // NOLINTBEGIN(google-explicit-constructor)
  Fractions(std::initializer_list<int64_t> values) { append(values); }
  Fractions(std::initializer_list<Fraction> values) { append(values); }
  template <class T>
  Fractions(const std::vector<T>& values) {
    append(values);
  }
  // NOLINTEND(google-explicit-constructor)

  const std::vector<int64_t>& pairs() const { return pairs_; }

 private:
  template <class Values>
  void append(const Values& values) {
    for (const auto& value : values) {
      if constexpr (std::is_integral_v<typename Values::value_type>) {
        pairs_.insert(pairs_.end(), {value, 1});
      } else {
        pairs_.insert(pairs_.end(), {value.numerator, value.denominator});
      }
    }
  }

  std::vector<int64_t> pairs_;
};

}  // namespace treadle::graph

namespace treadle::detail {

using graph::TensorPtr;

inline std::vector<int64_t> flattened(const std::vector<std::pair<int64_t, int64_t>>& pairs) {
  std::vector<int64_t> values;
  for (const auto& [first, second] : pairs) values.insert(values.end(), {first, second});
  return values;
}

/// An output that an operation returns, and its place among all the outputs of its op.
struct Result {
  const char* port;
  int position;
};

/// Every name of an op, a port or an attribute must outlive the graph. Setting a thing again replaces it.
struct NodeRecord {
  struct Port {
    const char* name;
    TensorPtr tensor;
  };
  struct Attribute {
    const char* name;
    int64_t integer = 0;
    double real = 0;
    std::vector<int64_t> integers;
  };
  /// A function's argument is the output `op_output` of a node of `op`, which takes the `shared` inputs and attributes
  /// of this node. The argument goes to `argument_port` and the function's result to `port`.
  struct CallbackPorts {
    const char* port;
    const char* argument_port;
    const char* op;
    const char* op_output;
    std::vector<const char*> shared;
  };
  struct Callback {
    CallbackPorts ports;
    std::function<TensorPtr(void* graph, TensorPtr)> function;
  };

  const char* op = nullptr;
  std::string name;
  DataType_t compute_data_type = DataType_t::NOT_SET;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Attribute> attributes;
  std::vector<Callback> callbacks;

  static bool same(const char* left, const char* right) { return std::string_view(left) == right; }

  void set_input(const char* port, const TensorPtr& tensor) { set_port(inputs, port, &tensor, 1); }
  void set_input(const char* port, const std::vector<TensorPtr>& list) {
    set_port(inputs, port, list.data(), list.size());
  }
  void set_input(const char* port, float number) {
    set_input(port, std::make_shared<graph::Tensor_attributes>(number));
  }
  void set_output(const char* port, const TensorPtr& tensor) { set_port(outputs, port, &tensor, 1); }

  /// Also flags and enumerations.
  template <class T>
  void set_integer(const char* key, T value) {
    attribute(key).integer = static_cast<int64_t>(value);
  }
  void set_real(const char* key, double value) { attribute(key).real = value; }
  void set_integers(const char* key, const std::vector<int64_t>& values) { integers(key) = values; }
  std::vector<int64_t>& integers(const char* key) { return attribute(key).integers; }

  /// An empty function removes the callback. They are kept, and traced, in the order of their ports' names, so that
  /// SCORE_MOD_BPROP may use tensors that SCORE_MOD made.
  void set_callback(Callback callback) {
    auto place = callbacks.begin();
    while (place != callbacks.end() && std::string_view(place->ports.port) < callback.ports.port) ++place;
    if (place != callbacks.end() && same(place->ports.port, callback.ports.port)) place = callbacks.erase(place);
    if (callback.function) callbacks.insert(place, std::move(callback));
  }
  void set_callback(CallbackPorts ports, const graph::TensorFunction& function) {
    const auto on_graph = [function](void* graph, TensorPtr argument) {
      // The graph may live on the stack, so this pointer owns nothing.
      return function({std::shared_ptr<void>(), static_cast<graph::Graph*>(graph)}, std::move(argument));
    };
    set_callback({std::move(ports), function ? decltype(Callback::function)(on_graph) : nullptr});
  }

 private:
  [[gnu::noinline]] static void set_port(std::vector<Port>& ports, const char* port, const TensorPtr* tensors,
                                         size_t count) {
    for (auto old = ports.begin(); old != ports.end();) old = same(old->name, port) ? ports.erase(old) : old + 1;
    for (size_t index = 0; index < count; ++index) {
      if (tensors[index] != nullptr) ports.push_back({port, tensors[index]});
    }
  }
  [[gnu::noinline]] Attribute& attribute(const char* key) {
    for (Attribute& existing : attributes) {
      if (same(existing.name, key)) return existing;
    }
    return attributes.emplace_back(Attribute{key, 0, 0, {}});
  }
};

}  // namespace treadle::detail

namespace treadle::graph {

/// The base of every attribute class.
template <class Derived>
class Attributes {
 public:
  Derived& set_name(const std::string& name) {
    node_.name = name;
    return static_cast<Derived&>(*this);
  }
  Derived& set_compute_data_type(DataType_t type) {
    node_.compute_data_type = type;
    return static_cast<Derived&>(*this);
  }
  const std::string& get_name() const { return node_.name; }
  DataType_t get_compute_data_type() const { return node_.compute_data_type; }

  /// For the graph, which completes the record and takes it.
  detail::NodeRecord& record() { return node_; }

 protected:
  detail::NodeRecord node_;
};

}  // namespace treadle::graph
