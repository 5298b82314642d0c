// Pointwise work in which some inputs are contiguous along the last axis but one. A block takes a square tile of the
// last two axes, and turns those inputs round in shared memory.
#pragma once

#include "map/runs.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
struct Transpose {
  static constexpr int kThreads = kBlockThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kRank = Body::kRank, kWidth = Config::kWidth, kRuns = Config::kRuns;
  static constexpr int kAlong = kRank - 1, kAcross = kRank - 2;
  static constexpr int kRunsInLine = kTransposeTile / kWidth;
  static_assert(kThreads * kRuns == kTransposeTile * kRunsInLine);
  using Offset = typename Config::Offset;
  using Points = Runs<kRank, Offset, kWidth, kRuns>;
  using Place = typename Points::Place;

  struct Params {
    TransposeShape shape;
    Box<kRank> box;
    Operands<Body> body;
  };

  template <int kIndex>
  static constexpr bool kIsTransposed = kHasAccess<Body, kIndex, Access::kTransposed>;
  /// A Vec pads narrow elements to a bank each.
  template <int kIndex>
  using Tile = SharedArray<Vec<ElementAt<Body, kIndex>, 1>, kTransposeTile * kTransposePitch>;

  template <int kIndex>
  static TREADLE_DEVICE Tile<kIndex> tile_of() {
    SharedAllocator shared;
    for_each_index<kIndex>([&](auto index) {
      if constexpr (kIsTransposed<decltype(index)::kValue>) shared.take<Tile<decltype(index)::kValue>>();
    });
    return shared.take<Tile<kIndex>>();
  }

  // A thread's runs in a tile, whichever way its lines go.
  static TREADLE_DEVICE int line_of(int run) { return (run * kThreads + ptx::thread_index()) / kRunsInLine; }
  static TREADLE_DEVICE int start_in_line() { return ptx::thread_index() % kRunsInLine * kWidth; }

  template <int kRunAxis, int kLineAxis>
  static TREADLE_DEVICE Place place_of(const Params& params, Place corner, int run) {
    const Offset start = corner.coordinates[kRunAxis] + start_in_line();
    const Offset line = corner.coordinates[kLineAxis] + line_of(run);
    corner.coordinates[kRunAxis] = min(start, Offset(params.box.extents[kRunAxis].value) - kWidth);
    corner.coordinates[kLineAxis] = min(line, Offset(params.box.extents[kLineAxis].value) - 1);
    corner.inside = corner.coordinates[kRunAxis] == start && corner.coordinates[kLineAxis] == line;
    return corner;
  }

  template <int kIndex>
  static TREADLE_DEVICE void stage(const Params& params, const Place& corner) {
    using T = ElementAt<Body, kIndex>;
    const auto& operand = params.body[kIndex];
    Vec<T, kWidth> values[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Offset offset = place_of<kAcross, kAlong>(params, corner, run).offset_in(operand);
      if constexpr (kWidth == 1)
        values[run] = splat(load_element<T>(operand.pointer(), offset));
      else
        values[run] = load_vector<T, kWidth>(operand.pointer(), offset);
    }
#pragma unroll
    for (int i = 0; i < Points::kCount; ++i) {
      const int slot = (start_in_line() + i % kWidth) * kTransposePitch + line_of(i / kWidth);
      tile_of<kIndex>().store(slot, splat(values[i / kWidth][i % kWidth]));
    }
  }

  struct Io : RunIo<Body, Points> {
    using RunIo<Body, Points>::RunIo;

    template <int kIndex>
    TREADLE_DEVICE auto read() const {
      if constexpr (kIsTransposed<kIndex>) {
        return make_vec<Points::kCount>([](int i) {
          return tile_of<kIndex>().load(line_of(i / kWidth) * kTransposePitch + start_in_line() + i % kWidth)[0];
        });
      } else {
        return RunIo<Body, Points>::template read<kIndex>();
      }
    }
  };

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    Place corner{};
    Offset tile = ptx::block_index();
    corner.coordinates[kAlong] = peel(tile, params.shape.tiles_along) * kTransposeTile;
    corner.coordinates[kAcross] = peel(tile, params.shape.tiles_across) * kTransposeTile;
    params.box.template locate<0, kAcross>(corner, tile);
    ptx::wait_for_prior_grid();

    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      if constexpr (kIsTransposed<decltype(index)::kValue>) stage<decltype(index)::kValue>(params, corner);
    });
    ptx::sync_block();

    Points points;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) points.first[run] = place_of<kAlong, kAcross>(params, corner, run);
    Io io(params.body, points);
    Body::run(io);
  }
};

}  // namespace treadle::kernels::map
