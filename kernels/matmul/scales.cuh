// Block scales of fp8 factors. They travel through the ring with their stage: a consumer that fetched its own would
// wait behind all the loads that are in flight.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/tiles.cuh"

namespace treadle::kernels::matmul {

/// A stage has a scale for each row, and then one for each chunk of columns.
template <class T>
class ScaleLoader {
 public:
  TREADLE_DEVICE ScaleLoader(const HopperParams& p, const Work& work) : p_(p) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = work.row + i * kWarpThreads + ptx::lane_index();
      offsets_[i] = line_offset(p.scales[0], work.batch, min(row, p.schedule.rows - 1));
    }
    const int column = work.column + ptx::lane_index() % kMaxChunks * kChunkColumns;
    offsets_[kRowsPerLane] = line_offset(p.scales[1], work.batch, min(column, p.schedule.columns - 1));
  }

  /// A whole warp calls it. The barrier gets an arrival from each lane.
  TREADLE_DEVICE void copy(typename T::StageScales to, int depth, uint32_t barrier) const {
#pragma unroll
    for (int i = 0; i <= kRowsPerLane; ++i) {
      const ScaleParams& scales = p_.scales[i / kRowsPerLane];
      const float* from = scales.data + (offsets_[i] + depth / T::kBlockDepth * scales.strides[kDepthAxis]);
      if (i < kRowsPerLane || ptx::lane_index() < kMaxChunks) {
        ptx::copy_async<sizeof(float)>(to.address_of(i * kWarpThreads + ptx::lane_index()), from);
      }
    }
    ptx::copy_async_arrive(barrier);
  }

 private:
  static constexpr int kRowsPerLane = T::kTileRows / kWarpThreads;

  static TREADLE_DEVICE int line_offset(const ScaleParams& p, int batch, int line) {
    int offset = p.block_lines.quotient(max(selected(p.lines, line, true), 0)) * p.strides[kLineAxis];
#pragma unroll
    for (int axis = 0; axis < kMapBatchRank; ++axis)
      offset += p.batch_axes[axis].coordinate(batch) * p.batch_strides[axis];
    return offset;
  }

  const HopperParams& p_;
  int offsets_[kRowsPerLane + 1];
};

/// What a thread's sums of one stage are multiplied by.
template <class T>
class BlockWeights {
 public:
  TREADLE_DEVICE BlockWeights(const Ring<T>& ring, int stage, int first_row)
      : columns_(ptx::load_shared<Columns>(ring.scales[stage].address_of(T::kTileRows))) {
#pragma unroll
    for (int i = 0; i < 2 * T::kBands; ++i) {
      rows_[i] = ring.scales[stage].load(first_row + i / 2 * kFragmentRows + T::Band::row(i % 2 * 2));
    }
  }

  TREADLE_DEVICE float at(int band, int row_half, int column) const {
    return rows_[2 * band + row_half] * columns_[column / kSpan * kSpan / kChunkColumns];
  }

 private:
  using Columns = Vec<float, kMaxChunks>;
  /// Blocks are multiples of 128 columns, so none ends within this many from the start of a tile.
  static constexpr int kSpan = T::kTileColumns % 128 == 0 ? 128 : kChunkColumns;

  Columns columns_;
  float rows_[2 * T::kBands];
};

}  // namespace treadle::kernels::matmul
