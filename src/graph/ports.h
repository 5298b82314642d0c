// Fills in and walks a node's ports and attributes.
#pragma once

#include "graph/op_def.h"

namespace treadle {

template <class Definition>
std::optional<size_t> find_named(const std::vector<Definition>& definitions, std::string_view name) {
  for (size_t index = 0; index < definitions.size(); ++index) {
    if (definitions[index].name == name) return index;
  }
  return std::nullopt;
}

/// These throw, naming what the op has instead, if it lacks the port or attribute.
Node make_node(std::string_view op, std::string_view name);
void add_input(Node& node, std::string_view port, TensorId tensor);
void set_output(Node& node, std::string_view port, TensorId tensor);
const AttributeDef& attribute_definition(const Node& node, std::string_view name);
/// The value has the kind that the definition gives. An enumeration's NOT_SET leaves it unset.
void set_attribute(Node& node, const AttributeDef& definition, Attribute value);

/// Calls `visit(port name, tensor)`.
template <class Visit>
void for_each_input(const Node& node, Visit visit) {
  for (size_t port = 0; port < node.inputs.size(); ++port) {
    for (const TensorId id : node.inputs[port]) visit(node.op->inputs[port].name, id);
  }
}

template <class Visit>
void for_each_output(const Node& node, Visit visit) {
  for (size_t port = 0; port < node.outputs.size(); ++port) {
    if (const auto& id = node.outputs[port]) visit(node.op->outputs[port].name, *id);
  }
}

template <class Visit>
void for_each_port(const Node& node, Visit visit) {
  for_each_input(node, visit);
  for_each_output(node, visit);
}

}  // namespace treadle
