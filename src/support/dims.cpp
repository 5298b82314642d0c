#include "support/dims.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace treadle {

int64_t volume(const Dims& dims, AxisSet axes) {
  int64_t product = 1;
  bool overflows = false;
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (!contains(axes, axis)) continue;
    if (dims[axis] == 0) return 0;
    overflows |= __builtin_mul_overflow(product, dims[axis], &product);
  }
  // Tensors are far smaller, but a box that joins their axes may not be. Its bits must still be countable.
  if (overflows || product >= int64_t{1} << 55) {
    fail(Status::GRAPH_NOT_SUPPORTED, "the work over dims {} has 2^55 points or more", dims);
  }
  return product;
}

int64_t span_of(const Dims& dims, const Dims& strides) {
  if (volume(dims) == 0) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < rank_of(dims); ++axis) last += (dims[axis] - 1) * strides[axis];
  return last + 1;
}

AxisSet spanned_axes(const Dims& dims) {
  AxisSet axes = 0;
  for (int axis = 0; axis < rank_of(dims); ++axis) axes |= dims[axis] != 1 ? axis_bit(axis) : 0;
  return axes;
}

Dims reduced(Dims dims, AxisSet axes) {
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (contains(axes, axis)) dims[axis] = 1;
  }
  return dims;
}

Dims padded_to_rank(const Dims& dims, int rank, int64_t filler) {
  Dims padded(std::max(rank, rank_of(dims)), filler);
  std::ranges::copy_backward(dims, padded.end());
  return padded;
}

Dims permuted(const Dims& dims, const AxisList& order) {
  Dims result;
  result.reserve(order.size());
  for (const int axis : order) result.push_back(dims[axis]);
  return result;
}

AxisList inverse(const AxisList& order) {
  AxisList places(order.size());
  for (int place = 0; place < std::ssize(order); ++place) places[order[place]] = place;
  return places;
}

std::optional<Dims> broadcast_dims(const Dims& a, const Dims& b) {
  Dims result = padded_to_rank(a, rank_of(b));
  const int shift = rank_of(result) - rank_of(b);
  for (int axis = 0; axis < rank_of(b); ++axis) {
    int64_t& extent = result[shift + axis];
    if (extent == 1) extent = b[axis];
    if (extent != b[axis] && b[axis] != 1) return std::nullopt;
  }
  return result;
}

AxisList row_major_order(int rank) {
  AxisList order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

AxisList channels_last_order(int rank) {
  AxisList order = row_major_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

AxisList layout_order(const Dims& dims, const Dims& strides) {
  const auto decides = [&](int axis) { return dims[axis] != 1 && strides[axis] != 0; };
  AxisList order = row_major_order(rank_of(dims));
  AxisList deciding = order;
  std::erase_if(deciding, [&](int axis) { return !decides(axis); });
  std::ranges::stable_sort(deciding, [&](int a, int b) { return strides[a] > strides[b]; });
  auto next = deciding.begin();
  for (int& axis : order) {
    if (decides(axis)) axis = *next++;
  }
  return order;
}

Dims packed_strides(const Dims& dims, const AxisList& order) {
  Dims strides(dims.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= std::max<int64_t>(dims[*axis], 1);
  }
  return strides;
}

bool same_layout(const Dims& dims, const Dims& a, const Dims& b) {
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (dims[axis] > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

bool surely_overlaps(const Dims& dims, const Dims& strides) {
  if (volume(dims) == 0) return false;
  // From the smallest stride up, the axes so far need at least as many places as they have elements.
  AxisList order = row_major_order(rank_of(dims));
  std::ranges::sort(order, {}, [&](int axis) { return strides[axis]; });
  int64_t elements = 1, span = 1, previous = 0;
  for (const int axis : order) {
    if (dims[axis] == 1) continue;
    elements *= dims[axis];
    span += (dims[axis] - 1) * strides[axis];
    if (span < elements || strides[axis] == previous) return true;
    previous = strides[axis];
  }
  return false;
}

bool is_dense(const Dims& dims, const Dims& strides) {
  return same_layout(dims, strides, packed_strides(dims, layout_order(dims, strides)));
}

}  // namespace treadle
