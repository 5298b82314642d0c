// Python objects that stand for memory: arrays of any library that speaks DLPack, and plain addresses.
#pragma once

#include "common.h"

namespace treadle::python {

/// "cpu" or "cuda:1".
std::string device_name(int32_t device);

struct Buffer {
  static constexpr int32_t kAnyDevice = -3;  ///< A plain address, or memory that the host and GPUs share.
  static constexpr int32_t kOtherDevice = -4;

  void* address = nullptr;
  int64_t bytes = detail::Call::kUnknownSize;  ///< From its first element to its last.
  int32_t device = kAnyDevice;

  bool is_on(int32_t expected) const { return device == expected || device == kAnyDevice || bytes == 0; }
};

/// Nothing if the object is not an address or an array.
std::optional<Buffer> buffer_of(nb::handle object);

/// The array's address. Appends to `layout` bytes that differ wherever describe_array or the device would.
std::optional<Buffer> buffer_and_layout_of(nb::handle array, std::string& layout);

/// How much memory follows the buffer's address. Programs may pass a view as the start of a larger tensor.
int64_t bytes_to_end_of_storage(nb::handle object, const Buffer& buffer);

/// The array's dims, strides, type and alignment. One in host memory is pass-by-value.
Tensor_attributes describe_array(nb::handle array);

}  // namespace treadle::python
