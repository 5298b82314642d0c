// Attention over some of a row's keys, and how such parts add up.
#pragma once

#include "attention/hopper/params.h"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::hopper {

/// A few value features, not yet normalised.
struct RowPart {
  static constexpr int kWidth = 4;

  RowSoftmax softmax{-float_infinity(), 0};
  Vec<float, kWidth> sums{};

  /// The other's maximum is at most this one's.
  TREADLE_DEVICE void add(const RowPart& other, bool counts = true) {
    const float weight = other.softmax.decay_to(softmax.max);
    softmax.sum = counts ? ptx::fma(weight, other.softmax.sum, softmax.sum) : softmax.sum;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = counts ? ptx::fma(weight, other.sums[i], sums[i]) : sums[i];
  }
};

/// From any workspace that has `softmax` and `sums`.
template <class Workspace>
TREADLE_DEVICE RowPart load_part(const Workspace& workspace, int64_t row, int64_t offset) {
  return {ptx::load_global(reinterpret_cast<const RowSoftmax*>(workspace.softmax) + row),
          load_vector<float, RowPart::kWidth>(workspace.sums, offset)};
}

/// The sum of `load(0)` to `load(count - 1)`, of which there is at least one.
template <int kInFlight, class Load>
TREADLE_DEVICE RowPart add_parts(int count, Load load) {
  RowPart total;
  int first = 0;
#pragma unroll 1
  do {
    RowPart parts[kInFlight];
    // Beyond the end they repeat the last, since reads that have a condition would wait for one another.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) parts[i] = load(min(first + i, count - 1));
    RowPart sum{{total.softmax.max, 0}};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum.softmax.max = ptx::max(sum.softmax.max, parts[i].softmax.max);
    sum.add(total);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum.add(parts[i], first + i < count);
    total = sum;
  } while ((first += kInFlight) < count);
  return total;
}

}  // namespace treadle::kernels::attention::hopper
