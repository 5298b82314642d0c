#include "graph/ports.h"

#include "support/error.h"

namespace treadle {
namespace {

template <class Definition>
size_t index_of(const Node& node, const std::vector<Definition>& definitions, std::string_view kind,
                std::string_view name) {
  if (const auto index = find_named(definitions, name)) return *index;
  std::vector<std::string> names;
  names.reserve(definitions.size());
  for (const Definition& definition : definitions) names.emplace_back(definition.name);
  fail(Status::INVALID_VALUE, "{} '{}': there is no {} '{}'; the op has: {}", node.op->name, node.name, kind, name,
       join(names, ", "));
}

}  // namespace

Node make_node(std::string_view op, std::string_view name) {
  Node node{.op = &find_op(op), .name = std::string(name)};
  node.inputs.resize(node.op->inputs.size());
  node.outputs.resize(node.op->outputs.size());
  node.attributes.resize(node.op->attributes.size());
  return node;
}

void add_input(Node& node, std::string_view port, TensorId tensor) {
  const size_t index = index_of(node, node.op->inputs, "input", port);
  if (!node.inputs[index].empty() && !node.op->inputs[index].is_list) {
    fail(Status::INVALID_VALUE, "{} '{}': input {} takes one tensor, but was given several", node.op->name, node.name,
         port);
  }
  node.inputs[index].push_back(tensor);
}

void set_output(Node& node, std::string_view port, TensorId tensor) {
  node.outputs[index_of(node, node.op->outputs, "output", port)] = tensor;
}

const AttributeDef& attribute_definition(const Node& node, std::string_view name) {
  return node.op->attributes[index_of(node, node.op->attributes, "attribute", name)];
}

void set_attribute(Node& node, const AttributeDef& definition, Attribute value) {
  if (definition.kind == AttributeDef::Kind::kEnum) {
    const int64_t number = std::get<int64_t>(value);
    if (number < 0 || number >= std::ssize(definition.enum_values)) {
      fail(Status::INVALID_VALUE, "{} '{}': attribute {} is {}, which is no value of {}", node.op->name, node.name,
           definition.name, number, definition.enum_name);
    }
    if (std::string_view(definition.enum_values[number]) == "NOT_SET") value = {};
  }
  node.attributes[&definition - node.op->attributes.data()] = std::move(value);
}

}  // namespace treadle
