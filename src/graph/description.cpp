#include "graph/description.h"

#include <cmath>

#include "graph/ports.h"
#include "support/hash.h"
#include "support/json.h"

namespace treadle {
namespace {

constexpr std::string_view kFormat = "treadle.graph";
constexpr int64_t kVersion = 1;
constexpr Status kBad = Status::UNSUPPORTED_GRAPH_FORMAT;

// JSON has no infinity, and masks are full of them.
Json real_to_json(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

double real_of(const Json& json) {
  if (json == "nan") return NAN;
  if (json == "inf") return INFINITY;
  return json == "-inf" ? -INFINITY : json.get<double>();
}

const Json::array_t& array_of(const Json& json) {
  if (!json.is_array()) fail(kBad, "the graph description has {:.40} where an array belongs", dump_json(json));
  return json.get_ref<const Json::array_t&>();
}

const Json::object_t& object_of(const Json& json) {
  if (!json.is_object()) fail(kBad, "the graph description has {:.40} where an object belongs", dump_json(json));
  return json.get_ref<const Json::object_t&>();
}

TensorId id_of(const Json& json) { return static_cast<TensorId>(integer_of(json, 0, INT32_MAX)); }

Dims dims_of(const Json& json) {
  Dims dims;
  for (const Json& entry : array_of(json)) dims.push_back(integer_of(entry));
  return dims;
}

int64_t enumerator_of(const Json& json, std::string_view type, std::span<const char* const> names) {
  const auto found = std::ranges::find(names, json.get<std::string>());
  if (found == names.end())
    fail(kBad, "the graph description has {:.40}, which is no value of {}; those are {}", dump_json(json), type,
         join(std::vector<std::string>(names.begin(), names.end()), ", "));
  return found - names.begin();
}

/// Calls `read`, and puts `place` before its errors, so that they spell out the way to the faulty value.
template <class Read>
void within(std::string_view place, Read read) {
  try {
    read();
  } catch (const Json::exception& error) {
    fail(kBad, "{:.40}: {}", place, message_of(error));
  } catch (const Error& error) {
    fail(error.status(), "{:.40}: {}", place, error.what());
  }
}

/// Calls `visit(key, field)` for each field that is stored as it is.
void for_each_field(auto& tensor, auto visit)
  requires std::is_same_v<std::remove_cvref_t<decltype(tensor)>, Tensor>
{
  visit("name", tensor.name);
  visit("dim", tensor.dims);
  visit("stride", tensor.strides);
  visit("data_type", tensor.data_type);
  visit("is_virtual", tensor.is_virtual);
  visit("is_pass_by_value", tensor.is_by_value);
  visit("is_bool_array", tensor.is_bool_array);
  visit("alignment", tensor.alignment);
  visit("reordering_type", tensor.reordering);
  visit("ragged_offset_multiplier", tensor.ragged_multiplier);
  visit("vector_count", tensor.vector_count);
  visit("vector_dimension", tensor.vector_axis);
}

void for_each_field(auto& graph, auto visit)
  requires std::is_same_v<std::remove_cvref_t<decltype(graph)>, Graph>
{
  visit("name", graph.name);
  visit("io_data_type", graph.io_type);
  visit("intermediate_data_type", graph.intermediate_type);
  visit("compute_data_type", graph.compute_type);
}

struct FieldWriter {
  Json& json;

  template <class T>
  void operator()(const char* key, const T& field) const {
    if constexpr (std::is_enum_v<T>) {
      json[key] = enum_name(field);
    } else {
      json[key] = field;
    }
  }
};

/// Leaves absent fields at their defaults. A key that nothing asked for is a misspelling, and ignoring it would change
/// the graph.
class FieldReader {
 public:
  explicit FieldReader(const Json& json) : object_(object_of(json)) {}

  const Json* find(const char* key) {
    known_.emplace_back(key);
    const auto found = object_.find(key);
    return found == object_.end() ? nullptr : &found->second;
  }

  const Json& at(const char* key) {
    const Json* found = find(key);
    if (found == nullptr) fail(kBad, "the graph description lacks the key '{}'", key);
    return *found;
  }

  template <class T>
  void operator()(const char* key, T& field) {
    optional(key, [&](const Json& json) {
      if constexpr (std::is_enum_v<T>) {
        field = static_cast<T>(enumerator_of(json, EnumNames<T>::kName, EnumNames<T>::kValues));
      } else if constexpr (std::is_same_v<T, Dims>) {
        field = dims_of(json);
      } else if constexpr (std::is_same_v<T, int64_t>) {
        field = integer_of(json);
      } else {
        field = json.get<T>();
      }
    });
  }

  template <class Read>
  void optional(const char* key, Read read) {
    if (const Json* json = find(key)) within(key, [&] { read(*json); });
  }

  template <class Read>
  void each_member(const char* key, Read read) {
    optional(key, [&](const Json& object) {
      for (const auto& member : object_of(object)) within(member.first, [&] { read(member.first, member.second); });
    });
  }

  template <class T>
  void list(const char* key, std::vector<T>& items, T (*read)(const Json&)) {
    for (const Json& item : array_of(at(key)))
      within(format("{}[{}]", key, items.size()), [&] { items.push_back(read(item)); });
  }

  void refuse_other_keys() const {
    for (const auto& [key, value] : object_) {
      if (std::ranges::find(known_, key) == known_.end())
        fail(kBad, "the graph description has the unknown key '{:.40}'", key);
    }
  }

 private:
  const Json::object_t& object_;
  std::vector<std::string_view> known_;
};

Json tensor_to_json(const Tensor& tensor) {
  Json json;
  for_each_field(tensor, FieldWriter{json});
  if (tensor.uid) json["uid"] = *tensor.uid;
  if (tensor.ragged_offset) json["ragged_offset"] = *tensor.ragged_offset;
  if (const auto* real = tensor.embedded ? std::get_if<double>(&*tensor.embedded) : nullptr) {
    json["real"] = real_to_json(*real);
  } else if (tensor.embedded) {
    json["integer"] = std::get<int64_t>(*tensor.embedded);
  }
  return json;
}

Tensor tensor_of(const Json& json) {
  Tensor tensor;
  FieldReader fields(json);
  for_each_field(tensor, std::ref(fields));
  fields.optional("uid", [&](const Json& uid) { tensor.uid = integer_of(uid); });
  fields.optional("ragged_offset", [&](const Json& offsets) { tensor.ragged_offset = id_of(offsets); });
  fields.optional("real", [&](const Json& real) { tensor.embedded = real_of(real); });
  fields.optional("integer", [&](const Json& integer) { tensor.embedded = integer_of(integer); });
  fields.refuse_other_keys();
  return tensor;
}

Json attribute_to_json(const AttributeDef& definition, const Attribute& value) {
  switch (definition.kind) {
    case AttributeDef::Kind::kFlag: return std::get<int64_t>(value) != 0;
    case AttributeDef::Kind::kInteger: return std::get<int64_t>(value);
    case AttributeDef::Kind::kReal: return real_to_json(std::get<double>(value));
    case AttributeDef::Kind::kIntegers: return std::get<Dims>(value);
    default: return definition.enum_values[std::get<int64_t>(value)];
  }
}

Attribute attribute_of(const AttributeDef& definition, const Json& json) {
  switch (definition.kind) {
    case AttributeDef::Kind::kFlag: return static_cast<int64_t>(json.get<bool>());
    case AttributeDef::Kind::kInteger: return integer_of(json);
    case AttributeDef::Kind::kReal: return real_of(json);
    case AttributeDef::Kind::kIntegers: return dims_of(json);
    default: return enumerator_of(json, definition.enum_name, definition.enum_values);
  }
}

Json node_to_json(const Node& node) {
  Json inputs = Json::object(), outputs = Json::object(), attributes = Json::object();
  for_each_input(node, [&](std::string_view port, TensorId id) { inputs[port].push_back(id); });
  for_each_output(node, [&](std::string_view port, TensorId id) { outputs[port] = id; });
  for (size_t index = 0; index < node.attributes.size(); ++index) {
    const AttributeDef& definition = node.op->attributes[index];
    if (node.attributes[index].index() != 0)
      attributes[definition.name] = attribute_to_json(definition, node.attributes[index]);
  }
  return {{"op", node.op->name}, {"name", node.name},  {"compute_data_type", enum_name(node.compute_type)},
          {"inputs", inputs},    {"outputs", outputs}, {"attributes", attributes}};
}

Node node_of(const Json& json) {
  FieldReader fields(json);
  Node node = make_node(fields.at("op").get<std::string>(), "");
  fields("name", node.name);
  fields("compute_data_type", node.compute_type);
  fields.each_member("inputs", [&](std::string_view port, const Json& ids) {
    for (const Json& id : array_of(ids)) add_input(node, port, id_of(id));
  });
  fields.each_member("outputs", [&](std::string_view port, const Json& id) { set_output(node, port, id_of(id)); });
  fields.each_member("attributes", [&](std::string_view name, const Json& value) {
    const AttributeDef& definition = attribute_definition(node, name);
    set_attribute(node, definition, attribute_of(definition, value));
  });
  fields.refuse_other_keys();
  return node;
}

template <class... Types>
void add_variant(Hasher& hasher, const std::variant<Types...>& value) {
  hasher.add(value.index());
  std::visit(
      [&]<class T>(const T& held) {
        if constexpr (!std::is_same_v<T, std::monostate>) hasher.add(held);
      },
      value);
}

}  // namespace

std::string to_json(const Graph& graph) {
  Json json{{"format", kFormat}, {"version", kVersion}, {"tensors", Json::array()}, {"nodes", Json::array()}};
  for_each_field(graph, FieldWriter{json});
  for (const Tensor& tensor : graph.tensors) json["tensors"].push_back(tensor_to_json(tensor));
  for (const Node& node : graph.nodes) json["nodes"].push_back(node_to_json(node));
  return dump_json(json);
}

Graph graph_from_json(std::string_view text) {
  return read_json(text, "graph description", [](const Json& json) {
    FieldReader fields(json);
    if (const Json* name = fields.find("format"); name == nullptr || name->get<std::string>() != kFormat) {
      fail(kBad, "this JSON is not a treadle graph description: its \"format\" is not \"{}\"", kFormat);
    }
    if (const int64_t version = integer_of(fields.at("version"), 1); version > kVersion) {
      fail(kBad, "the graph description has format version {}, but this treadle reads versions 1 to {}", version,
           kVersion);
    }
    Graph graph;
    for_each_field(graph, std::ref(fields));
    fields.list("tensors", graph.tensors, tensor_of);
    fields.list("nodes", graph.nodes, node_of);
    fields.refuse_other_keys();
    return graph;
  });
}

uint64_t key_of(const Graph& graph) {
  Hasher hasher;
  for (const Tensor& tensor : graph.tensors) {
    for_each_field(tensor, [&]<class T>(const char*, const T& field) {
      if constexpr (!std::is_same_v<T, std::string>) hasher.add(field);
    });
    hasher.add(tensor.uid.value_or(0)).add(tensor.ragged_offset.value_or(-1));
    if (tensor.embedded) add_variant(hasher, *tensor.embedded);
  }
  for (const Node& node : graph.nodes) {
    hasher.add(node.op->name).add(node.compute_type);
    for_each_port(node, [&](std::string_view port, TensorId id) { hasher.add(port).add(id); });
    // Stored tunings go by this key, so it must survive an op's gaining an attribute.
    for (size_t index = 0; index < node.attributes.size(); ++index) {
      if (!std::holds_alternative<std::monostate>(node.attributes[index]))
        add_variant(hasher.add(node.op->attributes[index].name), node.attributes[index]);
    }
  }
  return hasher.value();
}

}  // namespace treadle
