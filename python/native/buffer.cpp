#include "buffer.h"

#include <nanobind/ndarray.h>

#include <bit>

namespace treadle::python {
namespace {

using nb::dlpack::dltensor;

/// DLPackExchangeAPI, from DLPack 1.2. It describes a tensor in tens of nanoseconds; __dlpack__ takes microseconds.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* unused[4];
  int (*describe)(PyObject* tensor, dltensor* view);
};

/// Null if the type has none.
const ExchangeApi* exchange_api(nb::handle type) {
  static std::unordered_map<PyObject*, const ExchangeApi*> known;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) != 0) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (api->major_version != 1 || api->describe == nullptr) api = nullptr;
  }
  type.inc_ref();  // Or another type could come to live at its address.
  return known[type.ptr()] = api;
}

/// An unsigned view, or None. NumPy does not export the types of ml_dtypes, nor PyTorch 2.9 its 8-bit floats.
nb::object bits_of(nb::handle object) {
  if (!nb::hasattr(object, "view") || !nb::hasattr(object, "itemsize")) return nb::none();
  const nb::object size = object.attr("itemsize");
  if (nb::hasattr(object, "__array_interface__")) return object.attr("view")(nb::str("u{}").format(size));
  if (!nb::hasattr(object, "untyped_storage") || nb::cast<int>(size) != 1) return nb::none();
  return object.attr("view")(nb::module_::import_("torch").attr("uint8"));
}

/// What nanobind is to read. PyTorch 2.9's __dlpack__ makes the default stream wait for the current one, which spoils a
/// stream capture, so a tensor gives its capsule the other way.
nb::object exported(nb::handle object) {
  if (!nb::hasattr(object, "untyped_storage")) return nb::borrow(object);
  try {
    return nb::module_::import_("torch").attr("to_dlpack")(object);
  } catch (const nb::python_error&) {  // It has no memory, or DLPack lacks its type.
    return nb::none();
  }
}

/// Calls `read` on a view of the array, which does not outlive the call.
template <class Reader>
auto read_array(nb::handle object, Reader read) -> std::optional<decltype(read(dltensor{}))> {
  if (const ExchangeApi* api = exchange_api(object.type())) {
    dltensor view;
    if (api->describe(object.ptr(), &view) != 0) nb::raise_python_error();
    return read(view);
  }
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(exported(object), array, false) || !array.is_valid()) {
    if (!nb::try_cast(exported(bits_of(object)), array, false) || !array.is_valid()) return std::nullopt;
  }
  return read(dltensor{const_cast<void*>(array.data()),
                       {array.device_type(), array.device_id()},
                       static_cast<int32_t>(array.ndim()),
                       array.dtype(),
                       const_cast<int64_t*>(array.shape_ptr()),
                       const_cast<int64_t*>(array.stride_ptr())});
}

int32_t device_of(const dltensor& view) {
  switch (view.device.device_type) {
    case nb::device::cpu::value: return TREADLE_DEVICE_CPU;
    case nb::device::cuda::value: return view.device.device_id;
    case nb::device::cuda_host::value:
    case nb::device::cuda_managed::value: return Buffer::kAnyDevice;
    default: return Buffer::kOtherDevice;
  }
}

int64_t extent_in_bytes(const dltensor& view) {
  int64_t elements = 1;
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] == 0) return 0;
    elements += (view.shape[axis] - 1) * std::max<int64_t>(view.strides[axis], 0);
  }
  return (elements * view.dtype.bits * view.dtype.lanes + 7) / 8;
}

}  // namespace

std::string device_name(int32_t device) {
  if (device == Buffer::kOtherDevice) return "a device that is not a CPU or CUDA GPU";
  return device == TREADLE_DEVICE_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

std::optional<Buffer> buffer_of(nb::handle object) {
  if (PyLong_CheckExact(object.ptr())) return Buffer{pointer(nb::cast<uintptr_t>(object))};
  return read_array(object, [](const dltensor& view) {
    return Buffer{static_cast<char*>(view.data) + view.byte_offset, extent_in_bytes(view), device_of(view)};
  });
}

std::optional<Buffer> buffer_and_layout_of(nb::handle array, std::string& layout) {
  return read_array(array, [&](const dltensor& view) {
    constexpr uintptr_t kAlignment = 16;
    const Buffer buffer{static_cast<char*>(view.data) + view.byte_offset, extent_in_bytes(view), device_of(view)};
    const auto misalignment = static_cast<int32_t>(reinterpret_cast<uintptr_t>(buffer.address) % kAlignment);
    const bool may_be_bits = view.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::UInt);
    const DataType_t named = may_be_bits ? to_data_type(array, view.dtype.code, view.dtype.bits) : DataType_t::NOT_SET;
    const int32_t header[] = {view.ndim, std::bit_cast<int32_t>(view.dtype), static_cast<int32_t>(named), buffer.device,
                              misalignment};
    layout.append(reinterpret_cast<const char*>(header), sizeof header);
    for (const int64_t* numbers : {view.shape, view.strides}) {
      if (view.ndim > 0) layout.append(reinterpret_cast<const char*>(numbers), view.ndim * sizeof *numbers);
    }
    return buffer;
  });
}

int64_t bytes_to_end_of_storage(nb::handle object, const Buffer& buffer) {
  if (buffer.bytes <= 0 || !nb::hasattr(object, "untyped_storage")) return buffer.bytes;
  const nb::object storage = object.attr("untyped_storage")();
  const auto end = nb::cast<int64_t>(storage.attr("data_ptr")()) + nb::cast<int64_t>(storage.attr("nbytes")());
  return end - reinterpret_cast<int64_t>(buffer.address);
}

Tensor_attributes describe_array(nb::handle array) {
  const auto described = read_array(array, [&](const dltensor& view) {
    Tensor_attributes tensor;
    if (view.ndim == 0) {
      tensor.set_dim({1}).set_stride({1});
    } else {
      tensor.set_dim({view.shape, view.shape + view.ndim}).set_stride({view.strides, view.strides + view.ndim});
    }
    const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    tensor.set_alignment(int64_t{1} << std::countr_zero(address | tensor.get_alignment()));
    // The dims of a packed type count bytes and not elements, so it matches no type here.
    const DataType_t type = to_data_type(array, view.dtype.code, view.dtype.bits * view.dtype.lanes);
    return tensor.set_data_type(type)
        .set_is_bool_array(type == DataType_t::BOOLEAN)
        .set_is_pass_by_value(device_of(view) == TREADLE_DEVICE_CPU);
  });
  if (!described) {
    raise_error(error_code_t::INVALID_VARIANT_PACK,
                std::string("a ") + nb::inst_name(array).c_str() + " is not a tensor or an array with __dlpack__");
  }
  return *described;
}

}  // namespace treadle::python
