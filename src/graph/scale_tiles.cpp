#include "graph/scale_tiles.h"

#include "graph/builder.h"

namespace treadle {
namespace {

constexpr int kTileRows = 128, kTileBlocks = 4;

}  // namespace

ScaleTiles::ScaleTiles(const Tensor& tensor) : dims_(tensor.dims), order_(layout_order(tensor.dims, tensor.strides)) {
  // Norms give (rows, blocks, 1, 1) or (batch, rows, blocks, 1).
  int last = tensor.rank() - 1;
  if (last == 3 && dims_[2] == 1 && dims_[3] == 1) last = 1;
  if (last == 3 && dims_[3] == 1 && tensor.strides[3] != 1 && tensor.strides[2] == 1) last = 2;
  const int64_t stride = tensor.strides[last], other_stride = tensor.strides[last - 1];
  // Both strides are 1 when a row has one block.
  const bool blocks_are_last = stride == other_stride ? dims_[last] == 1 : stride < other_stride;
  block_axis_ = blocks_are_last ? last : last - 1;
  row_axis_ = blocks_are_last ? last - 1 : last;
  batch_elements_ = round_up(dims_[row_axis_], kTileRows) * round_up(dims_[block_axis_], kTileBlocks);
}

Value ScaleTiles::offset(const std::vector<Value>& coordinates) const {
  const Value row = coordinates[row_axis_], block = coordinates[block_axis_];
  Builder& builder = *row.builder;
  const Dtype dtype = elements() > INT32_MAX ? Dtype::kInt64 : Dtype::kInt32;
  const auto bits = [](Value value, double first, double mask) {
    return apply(Function::kBitAnd, {apply(Function::kShiftRight, {value, first}), mask});
  };
  const Value tile_row_elements =
      builder.integer_parameter(kTileRows * round_up(dims_[block_axis_], kTileBlocks), dtype);
  Value offset = bits(row, 7, -1) * tile_row_elements + bits(block, 2, -1) * (kTileRows * kTileBlocks) +
                 bits(row, 0, 31) * 16 + bits(row, 5, 3) * 4 + bits(block, 0, 3);
  const Dims batch_strides = packed_strides(reduced(dims_, tile_axes()), order_);
  for (int axis = 0; axis < rank_of(dims_); ++axis) {
    if (contains(tile_axes(), axis) || dims_[axis] == 1) continue;
    offset = offset + coordinates[axis] * builder.integer_parameter(batch_strides[axis] * batch_elements_, dtype);
  }
  return offset;
}

}  // namespace treadle
