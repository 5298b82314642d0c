#include "api/op_report.h"

#include <nlohmann/json.hpp>

#include "graph/op_def.h"

namespace treadle {
namespace {

using nlohmann::json;

json describe(const InputDef& input) {
  return {{"name", input.name},
          {"is_optional", input.is_optional},
          {"is_list", input.is_list},
          {"takes_number", input.takes_number},
          {"callback_op", input.callback_op}};
}

json describe(const OutputDef& output) {
  return {{"name", output.name}, {"is_optional", output.exists != nullptr}, {"is_given", output.is_given}};
}

json describe(const AttributeDef& attribute) {
  static constexpr const char* kKinds[] = {"flag", "integer", "real", "integers", "enum"};
  return {{"name", attribute.name},
          {"kind", kKinds[static_cast<int>(attribute.kind)]},
          {"is_required", attribute.is_required},
          {"enum", attribute.enum_name}};
}

template <class Definition>
json describe(const std::vector<Definition>& definitions) {
  json list = json::array();
  for (const Definition& definition : definitions) list.push_back(describe(definition));
  return list;
}

json describe(const OpDef& op) {
  return {{"name", op.name},
          {"summary", op.summary},
          {"file", op.location.file_name()},
          {"inputs", describe(op.inputs)},
          {"attributes", describe(op.attributes)},
          {"outputs", describe(op.outputs)},
          {"python", op.spellings.python},
          {"cpp_class", op.spellings.cpp_class},
          {"cpp_calls", op.spellings.cpp_calls},
          {"cpp_setters", op.spellings.cpp_setters}};
}

json describe_enum(const char* python_name, std::span<const char* const> values) {
  return {{"python", python_name}, {"values", std::vector<std::string_view>(values.begin(), values.end())}};
}

}  // namespace

std::string describe_ops() {
  json report;
  for (const OpDef* op : all_ops()) report["ops"].push_back(describe(*op));
#define TREADLE_DESCRIBE_ENUM(Enum, lower, P, list) \
  report["enums"][#Enum] = describe_enum(#lower, EnumNames<Enum>::kValues);
  TREADLE_ENUMS(TREADLE_DESCRIBE_ENUM)
#undef TREADLE_DESCRIBE_ENUM
  return report.dump();
}

}  // namespace treadle
