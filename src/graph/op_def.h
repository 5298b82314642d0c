// An operation, written once. The front ends and the op reference are generated from its spellings.
#pragma once

#include <source_location>
#include <span>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace treadle {

class NodeReader;
class Inference;
class Lowering;

struct InputDef {
  std::string_view name;
  bool is_optional = false;
  bool is_list = false;
  /// The front ends turn a number given here into an embedded fp32 scalar.
  bool takes_number = false;
  /// If set, the front ends take a function (graph, tensor) -> tensor for this port. They add a node of the op named
  /// here, with those inputs and attributes of this node that it has too, and call the function on its output. That
  /// output goes to the port called "<name>_ARGUMENT" and the function's result to this one.
  std::string_view callback_op;

  constexpr InputDef(const char* name) : name(name) {}  // NOLINT(google-explicit-constructor)
  constexpr InputDef optional() const { return with(&InputDef::is_optional, true); }
  constexpr InputDef list() const { return with(&InputDef::is_list, true); }
  constexpr InputDef or_number() const { return with(&InputDef::takes_number, true); }
  constexpr InputDef callback(std::string_view op) const { return optional().with(&InputDef::callback_op, op); }

 private:
  template <class T>
  constexpr InputDef with(T InputDef::* field, T value) const {
    InputDef copy = *this;
    copy.*field = value;
    return copy;
  }
};

constexpr InputDef input(const char* name) { return name; }

struct OutputDef {
  std::string_view name;
  /// Whether a node has this output, from its attributes and which inputs it has. Null means always.
  bool (*exists)(const NodeReader&) = nullptr;
  /// The program makes this tensor itself, if it wants it, and passes it like an input. It is not returned.
  bool is_given = false;

  constexpr OutputDef(const char* name) : name(name) {}  // NOLINT(google-explicit-constructor)
  constexpr OutputDef when(bool (*condition)(const NodeReader&)) const {
    OutputDef copy = *this;
    copy.exists = condition;
    return copy;
  }
  constexpr OutputDef given() const {
    OutputDef copy = *this;
    copy.is_given = true;
    return copy;
  }
};

constexpr OutputDef output(const char* name) { return name; }

struct AttributeDef {
  enum class Kind : uint8_t { kFlag, kInteger, kReal, kIntegers, kEnum };

  std::string_view name;
  Kind kind;
  bool is_required = false;
  std::string_view enum_name;
  std::span<const char* const> enum_values;
};

/// T is bool, int64_t, double, Dims or a public enumeration.
template <class T>
constexpr AttributeDef attribute(std::string_view name) {
  using enum AttributeDef::Kind;
  if constexpr (std::is_enum_v<T>) {
    return {name, kEnum, false, EnumNames<T>::kName, EnumNames<T>::kValues};
  } else {
    return {name, std::is_same_v<T, bool>     ? kFlag
                  : std::is_same_v<T, double> ? kReal
                  : std::is_same_v<T, Dims>   ? kIntegers
                                              : kInteger};
  }
}

template <class T>
constexpr AttributeDef required(std::string_view name) {
  AttributeDef definition = attribute<T>(name);
  definition.is_required = true;
  return definition;
}

/// Spellings are signatures whose parameters name the ports and attributes that they fill.
///
/// Python: "rmsnorm(norm_forward_phase: forward_phase, input: X, scale, bias=None, epsilon, ...)".
///   A parameter without a target fills the port or attribute of its own name, in any case. `...` is
///   `compute_data_type, name`. "padding: pre_padding & post_padding" fills both. A tuple is written
///   "dropout: (probability, SEED, OFFSET) | (MASK, SCALE)". " with mode=ADD" after the signature fixes an attribute.
///   Signatures that share a name are overloads.
/// C++: a call "rmsnorm(X, SCALE)", which also takes the attribute class; a setter "set_epsilon(EPSILON)", likewise
///   with `&` and `with`. A setter that ends in a brace is C++ text without its return type and statement,
///   "set_causal_mask(bool on) { if (on) set_right_bound(0); }". It may call the other setters and those of `node_`
///   (include/treadle/node.hpp). Ops that name the same class share it.
/// Both: "<attribute> as <form>" fills a list of integers from another form. `bounds` is (start, stop) pairs, which in
///   Python are slices; `steps` is the steps of slices; `fractions` is (numerator, denominator) pairs or whole numbers.
struct Spellings {
  std::vector<std::string_view> python;
  std::string_view cpp_class;
  std::vector<std::string_view> cpp_calls;
  std::vector<std::string_view> cpp_setters;
};

struct OpDef {
  std::string_view name;
  std::string_view summary;  ///< For the op reference and docstrings.
  std::vector<InputDef> inputs;
  std::vector<AttributeDef> attributes;
  std::vector<OutputDef> outputs;
  Spellings spellings;

  /// Optional: refuses attributes that clash, as soon as the node is added. No tensor may be read yet.
  void (*check)(const NodeReader& op) = nullptr;
  /// Checks the inputs, and fills in only what the user left unset.
  void (*infer)(Inference& op) = nullptr;
  /// Into work that the generic and CPU engines always take.
  void (*decompose)(Lowering& op) = nullptr;
  /// Optional: a form that only tuned engines take. If it returns false, having added nothing, or they all decline,
  /// `decompose` is used.
  bool (*specialize)(Lowering& op) = nullptr;
  /// Optional: the dims of a graph input that the program left without any.
  Dims (*default_input_dims)(const NodeReader& op, std::string_view port) = nullptr;
  /// A graph with such an op holds its BOOLEAN tensors eight to a byte, as the original's norms and convolutions do.
  bool packs_masks = false;

  /// The ops of one source file are a family, and share their generated files.
  std::source_location location = std::source_location::current();
};

/// Listed in ops/ops.inc.
std::span<const OpDef* const> all_ops();
/// Throws if there is none.
const OpDef& find_op(std::string_view name);

}  // namespace treadle
