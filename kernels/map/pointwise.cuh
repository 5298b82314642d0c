// Evaluates an expression at every point of its box.
#pragma once

#include "map/skew.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
struct Pointwise {
  static constexpr int kThreads = kBlockThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kRank = Body::kRank, kWidth = Config::kWidth, kRuns = Config::kRuns;
  using Offset = typename Config::Offset;
  using Plain = Runs<kRank, Offset, kWidth, kRuns>;
  using Points =
      MaybeSkewed<Config, kRank, Conditional<Config::kStraddles, StraddlingRuns<kRank, Offset, kWidth, kRuns>, Plain>>;
  static constexpr bool kIsSkewed = Config::kLead >= 0;
  using Place = typename Points::Place;

  struct Params {
    PointwiseShape shape;
    Box<kRank> box;
    Operands<Body> body;
  };

  /// Each `step` threads share a row.
  static TREADLE_DEVICE Points skewed_points_of(const Params& params, Offset thread) {
    const Offset step = params.shape.step.value, extent = params.box.extents[kRank - 1].value;
    const Offset member = peel(thread, params.shape.step), rows = params.shape.rows;
    const Offset runs = skewed_runs(extent, Offset{kWidth});
    Place row{{}, thread < rows};
    if constexpr (kRank > 1) params.box.template locate<0, kRank - 1>(row, min(thread, rows - 1));
    Plain plain;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      plain.first[run] = row;
      plain.first[run].inside &= member + run * step < runs;
      plain.first[run].coordinates[kRank - 1] = min(member + run * step, runs - 1) * kWidth;
    }
    return Points::template of<ElementAt<Body, Config::kLead>>(plain, row, extent, params.body[Config::kLead], member,
                                                               step);
  }

  static TREADLE_DEVICE Points points_of(const Params& params, Offset thread) {
    if constexpr (kIsSkewed) return skewed_points_of(params, thread);
    const Offset runs = params.shape.runs;
    const Offset step = params.shape.step.value;
    const Offset start = thread + quotient(thread, params.shape.step) * step * (kRuns - 1);
    Points points;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Offset index = min(start + run * step, runs - 1) * kWidth;
      points.first[run].inside = start + run * step < runs;
      params.box.locate(points.first[run], index);
      if constexpr (Config::kStraddles) {
        points.last[run].inside = points.first[run].inside;
        params.box.locate(points.last[run], index + kWidth - 1);
      }
    }
    return points;
  }

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    const Offset thread = Offset(ptx::block_index()) * kThreads + ptx::thread_index();
    RunIo<Body, Points, Config::kBlockSize> io(params.body, points_of(params, thread));
    ptx::wait_for_prior_grid();
    if (params.shape.runs > 0) Body::run(io);

    if constexpr (kWidth > 1 && Config::kBlockSize == 0 && !kIsSkewed && (kRank == 1 || Config::kStraddles)) {
      if (thread >= params.shape.remainder) return;
      GeneralIo<Body, OnePoint<Place>> single{params.body, {{{}, true}}};
      params.box.locate(single.points.point, Offset(params.shape.runs * kWidth + thread));
      Body::run(single);
    }
  }
};

}  // namespace treadle::kernels::map
