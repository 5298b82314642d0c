// The F8_128x4 layout of block scales: 512-element tiles of 128 rows by 4 blocks, which strides cannot describe.
#pragma once

#include "graph/graph.h"
#include "graph/value.h"

namespace treadle {

inline bool is_tiled(const Tensor& tensor) {
  return tensor.reordering == TensorReordering_t::F8_128x4 && !tensor.is_virtual && !tensor.is_by_value;
}

class ScaleTiles {
 public:
  /// The tensor's strides tell which axis counts blocks (the fastest) and which rows (the next).
  explicit ScaleTiles(const Tensor& tensor);

  /// Padding included.
  int64_t elements() const { return volume(dims_) == 0 ? 0 : batch_elements_ * volume(reduced(dims_, tile_axes())); }
  /// Of the element at one coordinate for each axis.
  Value offset(const std::vector<Value>& coordinates) const;

 private:
  AxisSet tile_axes() const { return axis_bit(row_axis_) | axis_bit(block_axis_); }

  Dims dims_;
  AxisList order_;
  int row_axis_, block_axis_;
  int64_t batch_elements_;
};

}  // namespace treadle
