// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "treadle/basic_graph.hpp"

namespace treadle::python {

namespace nb = nanobind;
using namespace nb::literals;
using detail::Library;
using graph::Tensor_attributes;
using graph::TensorPtr;

/// Raises the Python exception that stands for the code. It may be called without the GIL.
[[noreturn]] void raise_error(error_code_t code, const std::string& message);

inline void check(const error_t& error) {
  if (error.is_bad()) raise_error(error.code, error.err_msg);
}

/// An address that Python holds as an int.
inline void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }  // NOLINT(*-no-int-to-ptr)

/// What a handle stands for.
Handle context_of(int64_t handle);
/// The current GPU, or the CPU where there is none.
Handle default_context();

/// From a data_type, a PyTorch or NumPy type, or None.
DataType_t to_data_type(nb::handle type);
/// NOT_SET if there is no such type.
DataType_t to_data_type(nb::handle array, uint8_t dlpack_code, int bits);

/// A copy that lives as long as the process, which a NodeRecord asks of its names.
const char* interned(const char* name);

void bind_enums(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_direct_calls(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_node(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_torch_calls(nb::module_& module);

}  // namespace treadle::python
