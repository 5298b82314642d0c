// Matrix products.
#pragma once

#include <optional>

#include "graph/value.h"

namespace treadle {

/// One side of a product: a matrix for each batch entry.
struct Factor {
  /// Position i along `axis` stands for position indices[i] of the memory, or for zeros if that is not in [0, limit).
  struct Selection {
    View indices;  ///< One axis, int32.
    int axis;      ///< 0 for the matrix's rows, 1 for its columns.
    int64_t limit;

    bool operator==(const Selection&) const = default;
  };

  /// A multiplier for each block of the matrix.
  struct Scales {
    View view;  ///< Has the factor's batch dims.
    int64_t block_rows, block_columns;
    Dtype result;  ///< Scaled values may be rounded to this.

    bool operator==(const Scales&) const = default;
  };

  View view;  ///< Stride 0 on the batch axes that it is broadcast along.
  std::optional<Selection> selection;
  /// Only an op's `specialize` may set this.
  std::optional<Scales> scales;

  int64_t extent(int axis) const { return view.dims.end()[axis - 2]; }
  int64_t stride(int axis) const { return view.strides.end()[axis - 2]; }
  /// Of the values that enter the product.
  Dtype dtype() const { return scales ? scales->result : view.dtype; }
  Factor transposed() const;
  Factor broadcast_to(const Dims& batch) const;
  bool operator==(const Factor&) const = default;
};

/// Cuts an axis of a product into runs whose bounds are on the device. Bounds are clamped to the axis, and a run that
/// would end before it begins is empty.
struct Groups {
  enum class Axis : uint8_t {
    kRows,   ///< Run g of the one matrix `a` meets matrix g mod E of `b`. Rows in no run have no result.
    kDepth,  ///< Batch entry g of the result sums over run g.
  };

  Axis axis;
  View offsets;  ///< Int32 or int64: where each run begins, and optionally where the last one ends.
  int64_t count;

  bool operator==(const Groups&) const = default;
};

/// result[..., m, n] = the sum over k of a[..., m, k] * b[..., k, n]. The step's body is its epilogue.
struct Matmul : Anchor {
  Factor a, b;                        ///< With the result's batch dims, but for the E matrices of grouped rows.
  Dtype sum_dtype = Dtype::kFloat32;  ///< Each factor either widens to this, or is a small integer and this is fp32.
  std::optional<Groups> groups;
  /// Row m of the product is row result_rows[m] of the result; it is dropped if there is none such. One axis, int32.
  std::optional<View> result_rows;

  int64_t rows() const { return a.extent(0); }
  int64_t columns() const { return b.extent(1); }
  int64_t depth() const { return a.extent(1); }
  Dims batch_dims() const { return {a.view.dims.begin(), a.view.dims.end() - 2}; }
  bool has_groups(Groups::Axis axis) const { return groups && groups->axis == axis; }

  std::string describe() const override;
  std::vector<BufferId> reads() const override;
  bool shares_work_with(const Anchor& other) const override;
};

constexpr bool is_small_integer(Dtype dtype) { return is_integer(dtype) && bits_of(dtype) <= 8; }

/// Data times scales, as in MXFP8 and NVFP4, often has so few bits that tensor cores can take it as it is.
bool product_fits_bfloat16(Dtype a, Dtype b);

/// The type of the sums of a product that is computed in `compute`. A real one names only the precision of complex
/// sums.
Dtype sum_dtype_of(Dtype compute, Value a, Value b);

/// The value in memory, in a type that a product with sums of type `accumulate` takes.
Factor factor_of(Value value, Dtype accumulate);

/// a [..., M, K] times b [..., K, N], of any types. Batch axes broadcast. The result has the widened type `accumulate`.
Value matmul(Value a, Value b, Dtype accumulate);
Value matmul(Builder& builder, const Factor& a, const Factor& b, Dtype accumulate);

/// The result of a product that is grouped by rows, [1, rows, N], or by depth, [groups, M, N]. Its factors have three
/// axes. `result_rows` is the result's extent if the product maps its rows.
Value grouped_matmul(Builder& builder, Matmul product, std::optional<int64_t> result_rows = std::nullopt);

/// A grouped product's result, read back from memory as `dims`. Work on that covers the rows that the product skipped,
/// which it would not if it were fused into the epilogue.
Value read_back(Value result, const Dims& dims);

/// Row i of the result is row indices[i] of the factor.
Factor select_rows(Factor factor, const View& indices);

}  // namespace treadle
