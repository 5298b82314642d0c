// Evaluates an expression that reduces its rows and goes on to use the results: norms, softmax, quantisation. A team of
// threads holds a row in registers, so memory is read once however many reductions follow one another.
//
// If the body also yields values to be summed across rows (the gradient of a scale), a team walks down a stack of rows
// and keeps those sums in registers too. The tail stores them, for another launch to finish.
#pragma once

#include "map/team.cuh"

namespace treadle::kernels::map {

template <class Config, class Body, class Tail>
struct Rows {
  static constexpr int kThreads = Config::kThreads, kBlocksPerSm = Config::kBlocksPerSm;
  using Offset = typename Config::Offset;
  using Reducers = typename Config::Reducers;
  using OwnSeat = Seat<Config, Body::kRank>;
  using Points = typename OwnSeat::Points;
  using Place = typename Points::Place;
  using Sums = Accumulators<Reducers, Points::kCount>;

  struct Params {
    TeamShape shape;
    StackShape stack;
    Box<Body::kRank> box;
    Operands<Body> body;
    Operands<Tail> tail;
  };

  struct Io : RunIo<Body, Points, Config::kBlockSize> {
    const OwnSeat& seat;
    Exchange& exchange;
    Sums& sums;

    template <class Reducer, class Values>
    TREADLE_DEVICE auto row_reduce(const Values& values) {
      auto totals = Accumulator<Reducer, OwnSeat::kResults>::empty();
      totals.add(this->points, values);
      exchange.combine_in_block(seat.team, totals);
      if constexpr (Config::kClustered) exchange.combine_in_cluster(seat.team, seat.shape.splits.value, totals);
      const auto results = totals.part();
      return make_vec<OwnSeat::kResults == 1 ? 1 : Points::kCount>([&](int i) { return results[i % results.kCount]; });
    }

    /// Where the step has no blocks within its rows, its blocks are the rows.
    template <int kIndex, class Values, class Offsets, class Mask>
    TREADLE_DEVICE void block_scatter(const Values& values, const Offsets& offsets, const Mask& mask) const {
      if constexpr (Config::kBlockSize != 0) {
        RunIo<Body, Points, Config::kBlockSize>::template block_scatter<kIndex>(values, offsets, mask);
      } else if (seat.team.member == 0 && seat.split == 0) {
        const auto starts_row = make_vec<Points::kCount>([&](int i) { return i < OwnSeat::kResults && mask[i]; });
        this->template scatter<kIndex>(values, offsets, starts_row);
      }
    }

    template <int kIndex, class Values>
    TREADLE_DEVICE void yield(const Values& values) {
      sums.template at<kIndex>().add(this->points, values);
    }
  };

  static TREADLE_DEVICE void evaluate(const Params& params, const OwnSeat& seat, const Place& row, Exchange& exchange,
                                      Sums& sums) {
    Io io{{params.body, seat.points(row, seat.split * seat.batch())}, seat, exchange, sums};
    Body::run(io);
  }

  /// Brings the team's part of a later row into L2, which unlike a second set of loads takes no registers.
  static TREADLE_DEVICE void prefetch(const Params& params, const OwnSeat& seat, const Place& row) {
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      using T = ElementAt<Body, kIndex>;
      if constexpr (OperandAt<Body, kIndex>::kRole == Role::kLoad) {
        constexpr int kSectorBits = 256;
        constexpr int kRunsInSector = max(kSectorBits / (Config::kWidth * kBits<T>), 1);
        constexpr int kRuns = kHasAccess<Body, kIndex, Access::kScalar> ? 1 : Config::kRuns;
        const auto& operand = params.body[kIndex];
        if (operand.strides[Config::kKeptRank - 1] == 0) return;
#pragma unroll
        for (int run = 0; run < kRuns; run += kRunsInSector) {
          const int in_batch = run * seat.team.members + seat.team.member * min(kRunsInSector, kRuns - run);
          const Place place = seat.advanced(row, seat.split * seat.batch() + in_batch);
          if (place.inside) ptx::prefetch_l2(byte_of<T>(operand.pointer(), place.offset_in(operand)));
        }
      }
    });
  }

  static TREADLE_DEVICE void walk_stack(const Params& params, const OwnSeat& seat, Exchange& exchange, Sums& sums) {
    const Offset height = params.stack.height;
    const Offset stride = Offset(params.stack.slices.value) * params.shape.teams;
    Offset stack = seat.tile;
    const Offset slice = peel(stack, params.stack.slices);
    const auto row_at = [&](Offset level) { return seat.kept_place(stack * height + level, level < height); };
#pragma unroll 1
    for (Offset first = slice * params.shape.teams; first < height; first += stride) {
      prefetch(params, seat, row_at(first + seat.team_index + stride));
      evaluate(params, seat, row_at(first + seat.team_index), exchange, sums);
    }

    const Team across_teams{params.shape.teams, seat.team.members, seat.team_index, seat.team.member};
    for_each_index<Reducers::kSize>(
        [&](auto index) { exchange.combine_in_block(across_teams, sums.template at<decltype(index)::kValue>()); });
    if (seat.team_index != 0) return;
    Place top = row_at(0);
    top.coordinates[Config::kKeptRank - 1] = slice;
    TailIo<Tail, Points, Reducers> io{{params.tail, seat.points(top, seat.split * seat.batch())}, sums};
    Tail::run(io);
  }

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    const OwnSeat seat(params.shape, params.box);
    Exchange exchange(params.shape.buffer_bytes);
    if constexpr (Config::kClustered) exchange.join_cluster();
    ptx::wait_for_prior_grid();
    Sums sums;
    if constexpr (Reducers::kSize == 0)
      evaluate(params, seat, seat.kept_place(), exchange, sums);
    else
      walk_stack(params, seat, exchange, sums);
  }
};

}  // namespace treadle::kernels::map
