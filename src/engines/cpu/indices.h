// Reads of the integer tensors that steer a product.
#pragma once

#include "graph/view.h"

namespace treadle::cpu {

/// The view has one axis, of int32 or int64.
inline int64_t integer_at(const View& view, const Addresses& addresses, int64_t position) {
  const std::byte* base = addresses[view.address()];
  const int64_t offset = position * view.strides[0];
  return view.dtype == Dtype::kInt64 ? reinterpret_cast<const int64_t*>(base)[offset]
                                     : reinterpret_cast<const int32_t*>(base)[offset];
}

}  // namespace treadle::cpu
