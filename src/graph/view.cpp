#include "graph/view.h"

namespace treadle {

int View::alignment(AxisSet ignored) const {
  int64_t bits = int64_t{8} * (16 | buffer_alignment) | offset * bits_of(dtype);
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (!contains(ignored, axis) && dims[axis] > 1) bits |= strides[axis] * bits_of(dtype);
  }
  return static_cast<int>((bits & -bits) / 8);
}

View View::broadcast_to(const Dims& target) const {
  View view = *this;
  view.dims = target;
  view.strides.assign(target.size(), 0);
  const int shift = rank_of(target) - rank_of(dims);
  for (int axis = 0; axis < rank_of(dims); ++axis) {
    if (dims[axis] != 1) view.strides[shift + axis] = strides[axis];
  }
  return view;
}

View View::permute(const AxisList& order) const {
  View view = *this;
  view.dims = permuted(dims, order);
  view.strides = permuted(strides, order);
  return view;
}

View View::slice(int axis, int64_t start, int64_t count, int64_t step) const {
  View view = *this;
  if (count > 0) view.offset += start * strides[axis];
  view.dims[axis] = count;
  if (count > 1) view.strides[axis] *= step;
  return view;
}

View View::split(int axis, const Dims& extents) const {
  View view = *this;
  Dims steps = row_major_strides(extents);
  for (int64_t& step : steps) step *= strides[axis];
  view.dims.insert(view.dims.erase(view.dims.begin() + axis), extents.begin(), extents.end());
  view.strides.insert(view.strides.erase(view.strides.begin() + axis), steps.begin(), steps.end());
  return view;
}

std::optional<View> View::reshape(const Dims& target) const {
  View view = *this;
  view.dims = target;
  view.strides = row_major_strides(target);
  if (volume(dims) == 0) return view;

  // From the fastest axis outwards, each new axis is cut from a run of evenly spaced elements.
  int next = rank_of(dims) - 1;
  int64_t run = 1, step = 1;
  for (int axis = rank_of(target) - 1; axis >= 0; --axis) {
    for (; run % target[axis] != 0; --next) {
      if (dims[next] == 1) continue;
      if (run == 1) step = strides[next];
      if (strides[next] != step * run) return std::nullopt;
      run *= dims[next];
    }
    view.strides[axis] = step;
    step *= target[axis];
    run /= target[axis];
  }
  return view;
}

}  // namespace treadle
