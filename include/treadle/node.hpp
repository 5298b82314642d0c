// What the user says about one operation: its ports and attributes, by name. The classes in ops/ fill it in.
#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <utility>

#include "treadle/tensor.hpp"

/// Spares every program that does not call a function the time to compile what it uses.
#define TREADLE_LAZY template <int = 0>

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
  TREADLE_LAZY Fractions(std::initializer_list<int64_t> values) { append(values); }
  TREADLE_LAZY Fractions(std::initializer_list<Fraction> values) { append(values); }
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
        pairs_.push_back(value);
        pairs_.push_back(1);
      } else {
        pairs_.push_back(value.numerator);
        pairs_.push_back(value.denominator);
      }
    }
  }

  std::vector<int64_t> pairs_;
};

}  // namespace treadle::graph

namespace treadle::detail {

using graph::TensorPtr;

template <class Pairs>
std::vector<int64_t> flattened(const Pairs& pairs) {
  std::vector<int64_t> values;
  for (const auto& [first, second] : pairs) values.insert(values.end(), {first, second});
  return values;
}

/// An output that an operation returns, and its place among all the outputs of its op.
struct Result {
  const char* port;
  int position;
};

/// A function that makes the input `port`. Its argument, which goes to `argument_port`, is the output `op_output` of a
/// node of `op`. That node takes the `shared` inputs and attributes of the one that has the callback.
struct Callback {
  const char* port;
  const char* argument_port;
  const char* op;
  const char* op_output;
  std::vector<const char*> shared;
  std::function<TensorPtr(void* graph, TensorPtr)> function;
};

/// A port or an attribute. One type serves them all, because each container type adds to every user's compile time.
struct Field {
  enum Kind : uint8_t { kInput, kOutput, kAttribute, kCallback };

  Kind kind;
  const char* name;
  TensorPtr tensor;
  int64_t integer = 0;
  double real = 0;
  std::vector<int64_t> integers;
  std::shared_ptr<const Callback> callback;

  bool is_named(const char* other) const { return std::strcmp(name, other) == 0; }
};

/// Every name of an op, a port or an attribute must outlive the graph. Setting a thing again replaces it.
struct NodeRecord {
  const char* op = nullptr;
  std::string name;
  DataType_t compute_data_type = DataType_t::NOT_SET;
  /// A port that takes a list appears once for each tensor. One without a tensor is not set.
  std::vector<Field> fields;

  [[gnu::noinline]] void set_input(const char* port, const TensorPtr& tensor) {
    field(Field::kInput, port).tensor = tensor;
  }
  template <class Tensor>
  void set_input(const char* port, const std::vector<Tensor>& list) {
    for (Field& old : fields) {
      if (old.kind == Field::kInput && old.is_named(port)) old.tensor = nullptr;
    }
    for (const TensorPtr& tensor : list) append(Field::kInput, port).tensor = tensor;
  }
  [[gnu::noinline]] void set_input(const char* port, float number) { set_input(port, new_tensor(number)); }
  [[gnu::noinline]] void set_output(const char* port, const TensorPtr& tensor) {
    field(Field::kOutput, port).tensor = tensor;
  }

  /// Also flags and enumerations.
  template <class T>
  void set_integer(const char* key, T value) {
    field(Field::kAttribute, key).integer = static_cast<int64_t>(value);
  }
  void set_real(const char* key, double value) { field(Field::kAttribute, key).real = value; }
  void set_integers(const char* key, const std::vector<int64_t>& values) { integers(key) = values; }
  std::vector<int64_t>& integers(const char* key) { return field(Field::kAttribute, key).integers; }

  TREADLE_LAZY void set_callback(Callback callback) {
    Field& place = field(Field::kCallback, callback.port);
    place.callback = callback.function ? std::make_shared<Callback>(std::move(callback)) : nullptr;
  }
  TREADLE_LAZY void set_callback(Callback callback, const graph::TensorFunction& function) {
    if (function) {
      callback.function = [function](void* graph, TensorPtr argument) {
        // The graph may live on the stack, so this pointer owns nothing.
        return function({std::shared_ptr<void>(), static_cast<graph::Graph*>(graph)}, std::move(argument));
      };
    }
    set_callback(std::move(callback));
  }

  [[gnu::noinline]] Field& field(Field::Kind kind, const char* key) {
    for (Field& existing : fields) {
      if (existing.kind == kind && existing.is_named(key)) return existing;
    }
    return append(kind, key);
  }
  [[gnu::noinline]] Field& append(Field::Kind kind, const char* key) {
    Field& added = fields.emplace_back();
    added.kind = kind;
    added.name = key;
    return added;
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
