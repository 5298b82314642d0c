// Extents, strides and sets of axes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/types.h"

namespace treadle {

using kernels::ceil_div;
using kernels::round_up;

/// Extents or strides, in elements and in logical order.
using Dims = std::vector<int64_t>;

/// Axes in an order; for a layout, from the slowest to the fastest.
using AxisList = std::vector<int>;

/// Bit i stands for axis i.
using AxisSet = uint32_t;

constexpr AxisSet axis_bit(int axis) { return AxisSet{1} << axis; }
constexpr AxisSet all_axes(size_t rank) { return (AxisSet{1} << rank) - 1; }
constexpr bool contains(AxisSet axes, int axis) { return (axes & axis_bit(axis)) != 0; }
inline int rank_of(const Dims& dims) { return static_cast<int>(dims.size()); }

int64_t volume(const Dims& dims, AxisSet axes = ~AxisSet{0});
/// Elements from the first to the last that a tensor touches; 0 if it is empty.
int64_t span_of(const Dims& dims, const Dims& strides);

/// The axes whose extent is not 1.
AxisSet spanned_axes(const Dims& dims);
/// `dims` with 1 on `axes`.
Dims reduced(Dims dims, AxisSet axes);
/// `dims` with `filler` put in front until it has `rank` entries.
Dims padded_to_rank(const Dims& dims, int rank, int64_t filler = 1);
Dims permuted(const Dims& dims, const AxisList& order);
AxisList inverse(const AxisList& order);
/// By NumPy's rule; nothing if they clash.
std::optional<Dims> broadcast_dims(const Dims& a, const Dims& b);
inline bool broadcasts_to(const Dims& from, const Dims& to) { return broadcast_dims(from, to) == to; }

AxisList row_major_order(int rank);
/// Axis 1 is the fastest, then the last axis backwards; axis 0 is the slowest.
AxisList channels_last_order(int rank);
/// An axis of extent 1 or stride 0 says nothing about a layout, so it keeps its logical place.
AxisList layout_order(const Dims& dims, const Dims& strides);
Dims packed_strides(const Dims& dims, const AxisList& order);
inline Dims row_major_strides(const Dims& dims) { return packed_strides(dims, row_major_order(rank_of(dims))); }

/// Whether two sets of strides address the same elements.
bool same_layout(const Dims& dims, const Dims& a, const Dims& b);
/// Whether the strides put two elements in one place. Some interleaved overlaps go unnoticed.
bool surely_overlaps(const Dims& dims, const Dims& strides);
/// Whether the elements fill their span, in any order.
bool is_dense(const Dims& dims, const Dims& strides);

}  // namespace treadle
