// Intervals of indices, and reads of the integer tensors that steer a product.
#pragma once

#include <algorithm>

#include "graph/view.h"

namespace treadle::cpu {

struct Interval {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  /// The first `most` of it from `first` on.
  Interval part(int64_t first, int64_t most) const { return {first, std::min(first + most, end)}; }
};

/// The view has one axis, of int32 or int64.
inline int64_t integer_at(const View& view, const Addresses& addresses, int64_t position) {
  const std::byte* base = addresses[view.address()];
  const int64_t offset = position * view.strides[0];
  return view.dtype == Dtype::kInt64 ? reinterpret_cast<const int64_t*>(base)[offset]
                                     : reinterpret_cast<const int32_t*>(base)[offset];
}

}  // namespace treadle::cpu
