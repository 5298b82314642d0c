// A strided window on a buffer.
#pragma once

#include <string_view>

#include "runtime/launch.h"
#include "support/dims.h"
#include "support/dtype.h"

namespace treadle {

struct View {
  BufferId buffer = kScratch;
  Dtype dtype = Dtype::kFloat32;
  int64_t offset = 0;  ///< Elements. In the views that engines see, it is a whole number of bytes.
  Dims dims;
  Dims strides;
  int buffer_alignment = 16;  ///< Bytes, as the tensor declares it.
  std::string_view name;      ///< For messages. It never enters generated source.

  Address address() const { return {buffer, offset * bits_of(dtype) / 8}; }

  /// The largest power of two, up to 16, that divides the address of the first element and every step in bytes along
  /// the axes outside `ignored`. 0 if a step is not a whole number of bytes.
  int alignment(AxisSet ignored = ~AxisSet{0}) const;

  /// With stride 0 on the axes that it lacks or has extent 1 on.
  View broadcast_to(const Dims& target) const;
  View permute(const AxisList& order) const;
  View slice(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  /// Replaces an axis by several, whose extents multiply to its own.
  View split(int axis, const Dims& extents) const;
  /// The same elements in row-major order under other dims, if strides can express that.
  std::optional<View> reshape(const Dims& target) const;

  bool operator==(const View&) const = default;
};

}  // namespace treadle
