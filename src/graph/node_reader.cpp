#include "graph/node_reader.h"

#include "graph/ports.h"

namespace treadle {

bool NodeReader::has(std::string_view name) const {
  if (const auto input = find_named(node_.op->inputs, name)) return !node_.inputs[*input].empty();
  if (const auto output = find_named(node_.op->outputs, name)) return node_.outputs[*output].has_value();
  const auto attribute = find_named(node_.op->attributes, name);
  return attribute && !std::holds_alternative<std::monostate>(node_.attributes[*attribute]);
}

size_t NodeReader::list_size(std::string_view port) const {
  const auto input = find_named(node_.op->inputs, port);
  return input ? node_.inputs[*input].size() : 0;
}

TensorId NodeReader::id(std::string_view port, size_t position) const {
  if (const auto input = find_named(node_.op->inputs, port)) {
    if (position < node_.inputs[*input].size()) return node_.inputs[*input][position];
  } else if (const auto output = find_named(node_.op->outputs, port)) {
    if (const auto& id = node_.outputs[*output]) return *id;
  }
  fail(Status::ATTRIBUTE_NOT_SET, "tensor {} is required, but not set", port);
}

int NodeReader::axis(std::string_view name, std::string_view port, int64_t fallback) const {
  const int64_t axis = get_or(name, fallback), rank = tensor(port).rank();
  if (axis < -rank || axis >= rank)
    fail(Status::INVALID_VALUE, "{} is {}, but {} has {} axes", name, axis, describe(port), rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::string NodeReader::describe(std::string_view port, size_t position) const {
  const Tensor& found = tensor(port, position);
  return format("{} ('{}', dims {})", port, found.name, found.dims);
}

const Attribute& NodeReader::attribute(std::string_view name) const {
  const auto index = find_named(node_.op->attributes, name);
  if (!index || std::holds_alternative<std::monostate>(node_.attributes[*index])) {
    fail(Status::ATTRIBUTE_NOT_SET, "attribute {} is required, but not set", name);
  }
  return node_.attributes[*index];
}

}  // namespace treadle
