// Node has a method for each kind of port and attribute. None leaves it unset; a value of another type is a TypeError.
#include <set>

#include "pygraph.h"

namespace treadle::python {
namespace {

using detail::NodeRecord;

[[noreturn]] void refuse(const NodeRecord& node, const char* name, const char* expected, nb::handle value) {
  nb::raise_type_error("%s '%s': %s must be %s, but is a %s", node.op, node.name.c_str(), name, expected,
                       nb::inst_name(value).c_str());
}

template <class T>
T convert(const NodeRecord& node, const char* name, const char* expected, nb::handle value) {
  T converted{};
  if (!nb::try_cast(value, converted)) refuse(node, name, expected, value);
  return converted;
}

template <class T, class Store>
void def_setter(nb::class_<NodeRecord>& type, const char* method, const char* expected, Store store) {
  type.def(
      method,
      [=](NodeRecord& node, const char* name, nb::handle value) {
        if (!value.is_none()) std::invoke(store, node, interned(name), convert<T>(node, name, expected, value));
      },
      "name"_a, "value"_a.none());
}

void set_tensor_or_number(NodeRecord& node, const char* name, nb::handle value) {
  if (nb::isinstance<Tensor_attributes>(value)) return node.set_input(name, nb::cast<TensorPtr>(value));
  node.set_input(name, static_cast<float>(convert<double>(node, name, "a tensor or a number", value)));
}

void set_enum(NodeRecord& node, const char* name, nb::handle value, nb::handle type) {
  if (value.is_none()) return;
  if (!value.type().is(type)) refuse(node, name, ("a " + nb::cast<std::string>(type.attr("__name__"))).c_str(), value);
  node.set_integer(interned(name), nb::cast<int64_t>(value.attr("_value_")));
}

void set_callback(NodeRecord& node, const char* name, nb::handle value, const char* op, const char* op_output,
                  const std::vector<std::string>& shared) {
  if (value.is_none()) return;
  detail::Callback callback{
      interned(name), interned((std::string(name) + "_ARGUMENT").c_str()), interned(op), interned(op_output), {}, {}};
  for (const std::string& shared_name : shared) callback.shared.push_back(interned(shared_name.c_str()));
  callback.function = [port = callback.port, function = convert<nb::callable>(node, name, "a function", value)](
                          void* graph, const TensorPtr& argument) {
    const nb::object result = function(nb::find(static_cast<PyGraph*>(graph)), argument);
    if (!nb::isinstance<Tensor_attributes>(result)) {
      nb::raise_type_error("%s must return a tensor, but returned a %s", port, nb::inst_name(result).c_str());
    }
    return nb::cast<TensorPtr>(result);
  };
  node.set_callback(std::move(callback));
}

}  // namespace

const char* interned(const char* name) {
  static auto& names = *new std::set<std::string, std::less<>>;
  const auto found = names.find(std::string_view(name));
  return (found != names.end() ? found : names.emplace(name).first)->c_str();
}

void bind_node(nb::module_& module) {
  nb::class_<NodeRecord> type(module, "Node");
  type.def(
      "__init__",
      [](NodeRecord* place, const char* op, std::optional<std::string> name, nb::handle compute_data_type) {
        const DataType_t compute = to_data_type(compute_data_type);
        new (place) NodeRecord{interned(op), std::move(name).value_or(""), compute, {}};
      },
      "op"_a, "name"_a.none(), "compute_data_type"_a.none());

  const auto set_input = [](NodeRecord& node, const char* name, const auto& value) { node.set_input(name, value); };
  def_setter<TensorPtr>(type, "tensor", "a tensor", set_input);
  def_setter<std::vector<TensorPtr>>(type, "tensors", "a list of tensors", set_input);
  def_setter<nb::handle>(type, "tensor_or_number", "", set_tensor_or_number);
  def_setter<TensorPtr>(type, "output", "a tensor", [](NodeRecord& node, const char* name, const TensorPtr& tensor) {
    tensor->set_is_pass_by_value(false);  // Which tensor_like() makes of one element on the CPU.
    node.set_output(name, tensor);
  });
  def_setter<nb::handle>(type, "flag", "", [](NodeRecord& node, const char* name, nb::handle value) {
    node.set_integer(name, static_cast<bool>(nb::bool_(value)));
  });
  def_setter<int64_t>(type, "integer", "an int", &NodeRecord::set_integer<int64_t>);
  def_setter<double>(type, "real", "a number", &NodeRecord::set_real);
  def_setter<std::vector<int64_t>>(type, "integers", "a list of ints", &NodeRecord::set_integers);
  type.def("enum", &set_enum, "name"_a, "value"_a.none(), "type"_a);
  type.def("callback", &set_callback, "name"_a, "value"_a.none(), "op"_a, "op_output"_a, "shared"_a);
}

}  // namespace treadle::python
