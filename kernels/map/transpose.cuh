// Pointwise work in which some inputs are contiguous along the last axis but one. A block takes a tile of the last two
// axes, and turns those inputs round in shared memory. Either way round, the tile is cut into runs line after line. So
// where it has whole lines that follow one another in memory, the runs are vectors whatever the lines' length.
#pragma once

#include "map/runs.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::map {

template <class Config, class Body>
struct Transpose {
  static constexpr int kThreads = kBlockThreads, kBlocksPerSm = Config::kBlocksPerSm;
  static constexpr int kRank = Body::kRank, kWidth = Config::kWidth, kRuns = Config::kRuns, kCount = kWidth * kRuns;
  static constexpr int kAlong = kRank - 1, kAcross = kRank - 2;
  static_assert(kThreads * kCount == kTransposePoints);
  using Offset = typename Config::Offset;
  using Place = Point<kRank, Offset, Offset>;

  struct Params {
    TransposeShape shape;
    Box<kRank> box;
    Operands<Body> body;
  };

  /// A thread's runs of kRunWidth along kRunAxis. If kCrosses, one may pass the ends of lines.
  template <int kRunAxis, int kRunWidth, bool kCrosses>
  struct TileRuns : Runs<kRank, Offset, kRunWidth, kCount / kRunWidth> {
    static constexpr int kLineAxis = kAlong + kAcross - kRunAxis;

    const TransposeShape& shape;
    Place corner;
    Offset starts[kCount / kRunWidth];  ///< Counted through the tile.

    TREADLE_DEVICE TileRuns(const Params& params, const Place& corner, bool is_full)
        : shape(params.shape), corner(corner) {
      const auto room = [&](int axis) {
        if (is_full) return Offset{axis == kRunAxis ? kFixedSide : kTransposePoints / kFixedSide};
        return min(Offset(side(axis).value), Offset(params.box.extents[axis].value) - corner.coordinates[axis]);
      };
#pragma unroll
      for (int run = 0; run < kCount / kRunWidth; ++run) {
        Offset line = starts[run] = (run * kThreads + ptx::thread_index()) * kRunWidth;
        const Offset in_line = kRunWidth == 1 ? single_in_line() : peel(line, side(kRunAxis));
        if (kRunWidth == 1) line = single_line(run);
        Place& place = this->first[run] = corner;
        place.inside = in_line < room(kRunAxis) && line < room(kLineAxis);
        if (kCrosses && !place.inside) starts[run] = 0;
        place.coordinates[kRunAxis] += (kCrosses ? place.inside : in_line < room(kRunAxis)) ? in_line : 0;
        place.coordinates[kLineAxis] += kCrosses ? (place.inside ? line : 0) : min(line, room(kLineAxis) - 1);
      }
    }

    // Single points are many, so their tiles have fixed sides, and their places differ by constants.
    static constexpr int kFixedSide = kRunAxis == kAlong ? Config::kFixedAlong : kTransposePoints / Config::kFixedAlong;
    static TREADLE_DEVICE uint32_t single_in_line() { return uint32_t(ptx::thread_index()) % kFixedSide; }
    static TREADLE_DEVICE uint32_t single_line(int run) {
      return run * (kThreads / kFixedSide) + uint32_t(ptx::thread_index()) % kThreads / kFixedSide;
    }

    TREADLE_DEVICE const WideDivisor& side(int axis) const { return axis == kAlong ? shape.along : shape.across; }

    TREADLE_DEVICE Place operator[](int i) const {
      Place point = this->first[i / kRunWidth];
      if constexpr (kCrosses) {
        Offset line = starts[i / kRunWidth] + i % kRunWidth;
        point.coordinates[kRunAxis] = corner.coordinates[kRunAxis] + peel(line, side(kRunAxis));
        point.coordinates[kLineAxis] = corner.coordinates[kLineAxis] + line;
      } else {
        point.coordinates[kRunAxis] += i % kRunWidth;
      }
      return point;
    }

    TREADLE_DEVICE int slot(int i) const {
      if constexpr (kRunWidth == 1) {
        return kRunAxis == kAlong
                   ? transpose_slot(single_in_line(), single_line(i), transpose_pitch(Config::kFixedAlong))
                   : transpose_slot(single_line(i), single_in_line(), transpose_pitch(Config::kFixedAlong));
      }
      const bool is_exact = kCrosses || i % kRunWidth == 0;  // Else the slots of a run are evenly spaced.
      const Place point = (*this)[is_exact ? i : i - i % kRunWidth];
      const int start = transpose_slot(point.coordinates[kAlong] - corner.coordinates[kAlong],
                                       point.coordinates[kAcross] - corner.coordinates[kAcross], shape.pitch);
      return start + (is_exact ? 0 : i % kRunWidth * (kRunAxis == kAlong ? 1 : shape.pitch));
    }
  };
  using Sources = TileRuns<kAcross, Config::kSourceWidth, Config::kSourceCrosses>;
  using Points = TileRuns<kAlong, kWidth, Config::kCrosses>;

  template <int kIndex>
  static constexpr bool kIsTransposed = kHasAccess<Body, kIndex, Access::kTransposed>;
  /// A Vec pads narrow elements to a bank each.
  template <int kIndex>
  using Tile = SharedArray<Vec<ElementAt<Body, kIndex>, 1>, kTransposeSlots>;

  template <int kIndex>
  static TREADLE_DEVICE Tile<kIndex> tile_of() {
    SharedAllocator shared;
    for_each_index<kIndex>([&](auto index) {
      if constexpr (kIsTransposed<decltype(index)::kValue>) shared.take<Tile<decltype(index)::kValue>>();
    });
    return shared.take<Tile<kIndex>>();
  }

  template <int kIndex>
  static TREADLE_DEVICE void stage(const OperandArgument<kRank>& operand, const Sources& sources) {
    using T = ElementAt<Body, kIndex>;
    Vec<T, Sources::kWidth> values[Sources::kRuns];
#pragma unroll
    for (int run = 0; run < Sources::kRuns; ++run) {
      const Offset offset = sources.first[run].offset_in(operand);
      if constexpr (Sources::kWidth == 1)
        values[run] = splat(load_element<T>(operand.pointer(), offset));
      else
        values[run] = load_vector<T, Sources::kWidth>(operand.pointer(), offset);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int run = i / Sources::kWidth;
      if (Sources::kWidth == 1 || sources.first[run].inside)
        tile_of<kIndex>().store(sources.slot(i), splat(values[run][i % Sources::kWidth]));
    }
  }

  struct Io : RunIo<Body, Points> {
    using RunIo<Body, Points>::RunIo;

    template <int kIndex>
    TREADLE_DEVICE auto read() const {
      if constexpr (kIsTransposed<kIndex>)
        return make_vec<kCount>([&](int i) { return tile_of<kIndex>().load(this->points.slot(i))[0]; });
      else
        return RunIo<Body, Points>::template read<kIndex>();
    }
  };

  /// A sector that two blocks write costs a read. So where the lead's lines start anywhere, tiles overlap by a sector,
  /// and each line is divided between them where one starts.
  static TREADLE_DEVICE void keep_whole_sectors(const Params& params, Points& points) {
    using Lead = ElementAt<Body, Config::kSectorLead>;
    constexpr uint32_t kSector = kSectorBits / kBits<Lead>;
    const auto& lead = params.body[Config::kSectorLead];
    const uint32_t in_line = Points::single_in_line();
    const bool is_first = points.corner.coordinates[kAlong] == 0;
    const bool is_last = points.corner.coordinates[kAlong] + Config::kFixedAlong >= params.box.extents[kAlong].value;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t in_sector =
          (uint32_t(lead.base / sizeof(Lead)) + uint32_t(points.first[run].offset_in(lead))) % kSector;
      const int sector_start = in_line - in_sector;
      points.first[run].inside &=
          (is_first || sector_start >= 0) && (is_last || sector_start < int{Config::kFixedAlong - kSector});
    }
  }

  /// A full tile has the fixed sides, and lies wholly inside the box.
  template <bool kIsFull>
  static TREADLE_DEVICE void move(const Params& params, const Place& corner) {
    const Sources sources(params, corner, kIsFull);
    ptx::wait_for_prior_grid();
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (kIsTransposed<kIndex>) stage<kIndex>(params.body[kIndex], sources);
    });
    ptx::sync_block();
    Io io(params.body, Points(params, corner, kIsFull));
    if constexpr (Config::kSectorLead >= 0) keep_whole_sectors(params, io.points);
    Body::run(io);
  }

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    Place corner{};
    Offset tile = ptx::block_index();
    corner.coordinates[kAlong] = peel(tile, params.shape.tiles_along) * params.shape.step_along;
    corner.coordinates[kAcross] = peel(tile, params.shape.tiles_across) * Offset(params.shape.across.value);
    params.box.template locate<0, kAcross>(corner, tile);
    if constexpr (kWidth == 1) {  // Testing each of so many points would take longer than moving it.
      const bool is_full = corner.coordinates[kAlong] + params.shape.along.value <= params.box.extents[kAlong].value &&
                           corner.coordinates[kAcross] + params.shape.across.value <= params.box.extents[kAcross].value;
      if (is_full) return move<true>(params, corner);
    }
    move<false>(params, corner);
  }
};

}  // namespace treadle::kernels::map
