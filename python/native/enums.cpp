// The enumerations, and the names that array libraries give to data types.
#include <nanobind/ndarray.h>

#include "common.h"

namespace treadle::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct ArrayType {
  DataType_t type;
  std::string_view name;  ///< In PyTorch, NumPy and ml_dtypes.
  Code code;
  int bits;
};

constexpr ArrayType kArrayTypes[] = {
    {DataType_t::BFLOAT16, "bfloat16", Code::Bfloat, 16},
    {DataType_t::HALF, "float16", Code::Float, 16},
    {DataType_t::FLOAT, "float32", Code::Float, 32},
    {DataType_t::DOUBLE, "float64", Code::Float, 64},
    {DataType_t::INT8, "int8", Code::Int, 8},
    {DataType_t::INT32, "int32", Code::Int, 32},
    {DataType_t::INT64, "int64", Code::Int, 64},
    {DataType_t::UINT8, "uint8", Code::UInt, 8},
    {DataType_t::BOOLEAN, "bool", Code::Bool, 8},
    {DataType_t::FP8_E4M3, "float8_e4m3fn", Code::Float8_E4M3FN, 8},
    {DataType_t::FP8_E5M2, "float8_e5m2", Code::Float8_E5M2, 8},
    {DataType_t::FP8_E8M0, "float8_e8m0fnu", Code::Float8_E8M0FNU, 8},
    {DataType_t::FP4_E2M1, "float4_e2m1fn_x2", Code::Float4_E2M1FN, 4},
    {DataType_t::COMPLEX_FP32, "complex64", Code::Complex, 64},
    {DataType_t::COMPLEX_FP64, "complex128", Code::Complex, 128},
};

template <class Enum>
void bind_enum(nb::module_& module, const char* name) {
  nb::enum_<Enum> type(module, name);
  for (int value = 0; value < enum_count<Enum>(); ++value) type.value(enum_name(Enum{value}), Enum{value});
  // Not an IntEnum: programs rely on NOT_SET being true.
  type.def("__int__", [](Enum value) { return static_cast<int>(value); });
  type.def("__index__", [](Enum value) { return static_cast<int>(value); });
}

DataType_t find_by_name(nb::handle type) {
  const nb::str text(nb::getattr(type, "__name__", type));
  std::string_view name = text.c_str();
  name.remove_prefix(name.find('.') + 1);  // "torch.float16"
  for (const ArrayType& entry : kArrayTypes) {
    if (entry.name == name) return entry.type;
  }
  return DataType_t::NOT_SET;
}

}  // namespace

DataType_t to_data_type(nb::handle type) {
  DataType_t found = DataType_t::NOT_SET;
  if (type.is_none() || nb::try_cast(type, found, false)) return found;
  found = find_by_name(type);
  if (found == DataType_t::NOT_SET) nb::raise_type_error("%s is not a data type of treadle", nb::repr(type).c_str());
  return found;
}

DataType_t to_data_type(nb::handle array, uint8_t dlpack_code, int bits) {
  // An array of ml_dtypes is read through an unsigned view.
  if (Code{dlpack_code} == Code::UInt && nb::hasattr(array, "dtype")) return find_by_name(array.attr("dtype"));
  for (const ArrayType& entry : kArrayTypes) {
    if (entry.code == Code{dlpack_code} && entry.bits == bits) return entry.type;
  }
  return DataType_t::NOT_SET;
}

void bind_enums(nb::module_& module) {
#define TREADLE_BIND_ENUM(Enum, lower, P, list) bind_enum<Enum>(module, #lower);
  TREADLE_ENUMS(TREADLE_BIND_ENUM)
#undef TREADLE_BIND_ENUM

  module.def("array_type_names", [] {
    std::vector<std::pair<DataType_t, std::string>> names;
    for (const ArrayType& entry : kArrayTypes) names.emplace_back(entry.type, entry.name);
    return names;
  });
}

}  // namespace treadle::python
