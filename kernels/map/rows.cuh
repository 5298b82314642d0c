// Evaluates an expression that reduces its rows and goes on to use the results: norms, softmax, quantisation. A team of
// threads holds a row in registers, so memory is read once however many reductions follow one another.
#pragma once

#include "map/row_stage.cuh"

namespace treadle::kernels::map {

template <class Config, class Body, class Tail>
struct RowParams {
  TeamShape shape;
  StackShape stack;
  Box<Body::kRank> box;
  Operands<Body> body;
  Operands<Tail> tail;
};

template <class Config, class Body>
struct RowIo : RunIo<Body, typename RowSeat<Config, Body>::Points, Config::kBlockSize> {
  using OwnSeat = RowSeat<Config, Body>;
  using Points = typename OwnSeat::Points;
  using Base = RunIo<Body, Points, Config::kBlockSize>;

  const OwnSeat& seat;
  Exchange& exchange;

  TREADLE_DEVICE RowIo(const Operands<Body>& operands, const OwnSeat& seat, const typename Points::Place& row,
                       Exchange& exchange)
      : Base(operands, seat.points(row)), seat(seat), exchange(exchange) {}

  template <class Reducer, class Values>
  TREADLE_DEVICE auto row_reduce(const Values& values) {
    auto totals = Accumulator<Reducer, OwnSeat::kResults>::empty();
    totals.add(this->points, values);
    if constexpr (OwnSeat::kRunsAreReduced) {
      combine(seat.team, totals);
    } else if (seat.team.threads() < kWarpThreads) {
      combine_lanes(seat.team.columns, seat.team.threads(), totals);
    } else {  // A warp has at most 32 results, so between warps each lane can look after one.
      constexpr int kGroup = kWarpThreads / OwnSeat::kResults;
      const uint32_t lane = ptx::lane_index(), warp = seat.team.member * seat.team.columns / kWarpThreads;
      auto own = combine_and_deal(totals);
      combine_lanes(seat.team.columns, kGroup, own);
      combine({seat.team.threads() / kWarpThreads, kWarpThreads, warp, lane}, own);
#pragma unroll
      for (int i = 0; i < OwnSeat::kResults; ++i)
        totals.states[i] = shuffle_words(own.states[0], i * kGroup + lane % kGroup);
    }
    return repeat<Points::kCount, 1>(totals.part());
  }

  /// Where the step has no blocks within its rows, its blocks are the rows.
  template <int kIndex, class Values, class Offsets, class Mask>
  TREADLE_DEVICE void block_scatter(const Values& values, const Offsets& offsets, const Mask& mask) const {
    if constexpr (Config::kBlockSize != 0) {
      Base::template block_scatter<kIndex>(values, offsets, mask);
    } else if (seat.team.member == 0 && seat.split == 0) {
      const auto starts_row = make_vec<Points::kCount>([&](int i) { return i < OwnSeat::kResults && mask[i]; });
      this->template scatter<kIndex>(values, offsets, starts_row);
    }
  }

  template <class Totals>
  TREADLE_DEVICE void combine(const Team& team, Totals& totals) {
    exchange.combine_in_block(team, totals);
    if constexpr (Config::kMaySplit) {
      if (seat.shape.splits.value > 1) exchange.combine_in_cluster(team, seat.shape.splits.value, totals);
    }
  }
};

/// Each team takes one row. The many blocks on an SM hide one another's waits.
template <class Config, class Body, class Tail>
struct Rows {
  static constexpr int kThreads = Config::kThreads, kBlocksPerSm = Config::kBlocksPerSm;
  using Params = RowParams<Config, Body, Tail>;

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    const RowSeat<Config, Body> seat(params);
    Exchange exchange(params.shape.buffer_bytes);
    RowIo<Config, Body> io(params.body, seat, seat.kept_place(), exchange);
    ptx::wait_for_prior_grid();
    Body::run(io);
  }
};

/// Each team walks down a stack of rows, and fetches ahead. This suits rows that fill an SM or a cluster, and bodies
/// that yield values to be summed across rows (the gradient of a scale): those sums stay in registers too, until the
/// tail stores them for another launch to finish.
template <class Config, class Body, class Tail>
struct WalkingRows {
  static constexpr int kThreads = Config::kThreads, kBlocksPerSm = Config::kBlocksPerSm;
  using Params = RowParams<Config, Body, Tail>;
  using Offset = typename Config::Offset;
  using Reducers = typename Config::Reducers;
  using OwnSeat = RowSeat<Config, Body>;
  using Points = typename OwnSeat::Points;
  using Place = typename Points::Place;
  using Stage = RowStage<Config, Body>;
  using Sums = Accumulators<Reducers, Points::kCount>;

  struct Io : RowIo<Config, Body> {
    Stage& stage;
    Sums& sums;
    Place next_row;
    bool has_fetched = false;

    template <int kIndex>
    TREADLE_DEVICE auto read() const {
      if constexpr (Stage::template kIsStaged<kIndex>)
        return stage.template read<kIndex>(*this);
      else
        return RowIo<Config, Body>::template read<kIndex>();
    }

    /// The engine puts the staged reads before every reduction, so at the first one the stage is free.
    template <class Reducer, class Values>
    TREADLE_DEVICE auto row_reduce(const Values& values) {
      fetch_next_row();
      return RowIo<Config, Body>::template row_reduce<Reducer>(values);
    }

    template <int kIndex, class Values>
    TREADLE_DEVICE void yield(const Values& values) {
      sums.template at<kIndex>().add(this->points, values);
    }

    TREADLE_DEVICE void fetch_next_row() {
      if (!has_fetched) stage.fetch(next_row);
      has_fetched = true;
    }
  };

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    const OwnSeat seat(params);
    Exchange exchange(params.shape.buffer_bytes);
    if constexpr (Config::kMaySplit) {
      if (params.shape.splits.value > 1) exchange.join_cluster();
    }
    const Offset height = params.stack.height, stride = Offset(params.stack.slices.value) * seat.tile_size();
    Offset stack = seat.tile;
    // Rows that are a multiple of `slices` apart have the same skew, so all of a block's sums line up.
    constexpr bool kInterleaves = Config::kLead >= 0 && Reducers::kSize > 0;
    const Offset slice = peel(stack, params.stack.slices), top = kInterleaves ? slice : slice * seat.tile_size();
    const auto row_at = [&](Offset level) {
      level += seat.index_in_tile() * (kInterleaves ? Offset(params.stack.slices.value) : 1);
      return seat.kept_place(stack * height + level, level < height);
    };

    ptx::wait_for_prior_grid();
    Stage stage(params.body, seat, params.stack);
#pragma unroll 1
    for (int ahead = 0; ahead < params.stack.depth; ++ahead) stage.fetch(row_at(top + ahead * stride));
    Sums sums;
#pragma unroll 1
    for (Offset level = top; level < height; level += stride) {
      stage.wait();
      Io io{{params.body, seat, row_at(level), exchange}, stage, sums, row_at(level + params.stack.depth * stride)};
      Body::run(io);
      io.fetch_next_row();
    }
    ptx::copy_async_wait<0>();

    if constexpr (Reducers::kSize > 0) {
      const Team all_teams{uint32_t(params.shape.teams), seat.team.members, uint32_t(seat.team_index),
                           seat.team.member};
      if (params.shape.teams > 1) ptx::sync_block();  // These buffers are large, and overlap everything else.
      Exchange last_exchange(params.stack.sums_bytes);
      for_each_index<Reducers::kSize>([&](auto index) {
        last_exchange.combine_in_block<false>(all_teams, sums.template at<decltype(index)::kValue>());
      });
      if (seat.team_index != 0) return;
      Place place = row_at(0);
      place.coordinates[Config::kKeptRank - 1] = slice;
      TailIo<Tail, Points, Reducers> io{{params.tail, seat.points(place)}, sums};
      Tail::run(io);
    }
  }
};

}  // namespace treadle::kernels::map
