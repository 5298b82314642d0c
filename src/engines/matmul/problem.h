// A matmul step in the terms of the GPU kernels, and the launch arguments that those have in common.
#pragma once

#include "engines/engine.h"
#include "graph/anchors/matmul.h"
#include "matmul/params.h"

namespace treadle::products {

using namespace kernels::matmul;  // NOLINT(google-build-using-namespace): the two sides of one interface.
using kernels::Divisor;

struct Problem {
  Factor a;               ///< Rows by depth.
  std::vector<Factor> b;  ///< Columns by depth, for each product of `a`.
  Dtype sum_dtype;
  std::optional<Groups> groups;
  std::optional<View> result_rows;
  Expression body;             ///< Over one or more batch axes, rows and columns.
  bool is_transposed = false;  ///< Its rows are the step's columns.

  int64_t rows() const { return a.extent(kLineAxis); }
  int64_t columns() const { return b.front().extent(kLineAxis); }
  int64_t depth() const { return a.extent(kDepthAxis); }
  int64_t batches() const { return volume(body.dims, all_axes(body.dims.size() - 2)); }
  Grouping grouping() const;
  /// Whether positions, and the number of tiles, fit the kernels' 32-bit integers.
  bool is_addressable() const;
};

/// The step's anchors are products. It is transposed where that makes the stored rows contiguous, or gives two
/// products their left factor in common. Nothing if they cannot have that.
std::optional<Problem> problem_of(const Step& step);

/// "Grouping::kRows".
std::string_view source_of(Grouping grouping);

/// A factor's batch axes, without those that it is broadcast along, and merged where they can be.
struct BatchSteps {
  std::vector<BatchAxis> axes;
  Dims strides;
};
BatchSteps batch_steps_of(const View& view);

/// The driver wants a multiple of 16 bytes even where there is no step to take.
void give_unit_axes_strides(TensorMapSpec& spec);

/// How a product is cut among clusters.
struct Partition {
  int tile_rows, tile_columns;  ///< Of one block.
  int cluster_rows = 1, cluster_columns = 1;
  int64_t split_tiles = 0;  ///< The last ones.
  int parts = 1;
  bool stacks_pairs = false;  ///< See ScheduleParams.

  int cluster() const { return cluster_rows * cluster_columns; }
  int64_t row_tiles(const Problem& problem) const { return ceil_div(problem.rows(), tile_rows * cluster_rows); }
  int64_t column_tiles(const Problem& problem) const {
    return ceil_div(problem.columns(), tile_columns * cluster_columns);
  }
  /// For grouped rows, at most.
  int64_t tiles(const Problem& problem) const;
};

/// Fills the parts of a kernel's parameter that point at buffers. It must be the next to be appended, with no padding
/// before it.
class Binder {
 public:
  Binder(Arguments& arguments, const void* params)
      : arguments_(arguments), params_(params), start_(arguments.bytes().size()) {}

  template <class T>
  void bind(T*& pointer, Address address, int alignment) {
    arguments_.bind_pointer(offset_of(static_cast<const void*>(&pointer)), address, alignment);
  }
  void bind(kernels::TensorMap& map, TensorMapSpec spec) {
    arguments_.bind_tensor_map(offset_of(&map), std::move(spec));
  }
  void bind(IndexParams& params, const View& indices, int64_t limit);
  /// The view's last two axes become the matrix's.
  void bind(StridedParams& params, const View& view, const std::optional<Factor::Selection>& selection,
            int alignment = 1);
  void bind(ResultParams& params, const Problem& problem);
  void bind(ScheduleParams& params, const Problem& problem, const Partition& partition, const Target& target);

 private:
  size_t offset_of(const void* member) const {
    return start_ + (static_cast<const std::byte*>(member) - static_cast<const std::byte*>(params_));
  }

  Arguments& arguments_;
  const void* params_;
  size_t start_;
};

}  // namespace treadle::products
