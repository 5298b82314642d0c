// Vectors in rows that start anywhere. Each row's runs begin where one operand, the lead, has its first aligned vector.
// The points before them and after them are the row's edges, which threads take singly.
#pragma once

#include "map/runs.cuh"

namespace treadle::kernels::map {

template <int kRank, class Offset, int kWidth, int kRuns>
struct SkewedRuns : Runs<kRank, Offset, kWidth, kRuns> {
  using Plain = Runs<kRank, Offset, kWidth, kRuns>;
  using Place = typename Plain::Place;
  static constexpr int kCount = Plain::kCount + kEdgePoints;

  Place edges[kEdgePoints];

  /// `plain` has the thread's runs as they would lie without a skew. `members` threads share the edges of `row`.
  template <class Lead>
  static TREADLE_DEVICE SkewedRuns of(const Plain& plain, const Place& row, Offset extent,
                                      const OperandArgument<kRank>& lead, Offset member, Offset members) {
    const int skew = -(uint32_t(lead.base / sizeof(Lead)) + uint32_t(row.offset_in(lead))) % kWidth;
    const Offset in_runs = skewed_runs(extent, Offset{kWidth}) * kWidth;
    SkewedRuns result{plain};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) result.first[run].coordinates[kRank - 1] += skew;
#pragma unroll
    for (int i = 0; i < kEdgePoints; ++i) {
      const Offset edge = member + i * members;
      const bool exists = edge < extent - in_runs;
      result.edges[i] = row;
      result.edges[i].inside &= exists;
      result.edges[i].coordinates[kRank - 1] = !exists ? 0 : edge < skew ? edge : edge + in_runs;
    }
    return result;
  }

  TREADLE_DEVICE Place operator[](int i) const {
    if (i >= Plain::kCount) return edges[i - Plain::kCount];
    return Plain::operator[](i);
  }
};

/// A thread's points in a kernel whose Config may name a lead.
template <class Config, int kRank, class Unskewed>
using MaybeSkewed = Conditional<(Config::kLead >= 0),
                                SkewedRuns<kRank, typename Config::Offset, Config::kWidth, Config::kRuns>, Unskewed>;

}  // namespace treadle::kernels::map
