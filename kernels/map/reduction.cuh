// Reduces what a body yields, and gives the results to a tail. Where several blocks split a reduction, the tail stores
// their states, and a second launch reduces those.
#pragma once

#include "map/team.cuh"

namespace treadle::kernels::map {

template <class Config, class Body, class Tail>
struct Reduction {
  static constexpr int kThreads = kBlockThreads, kBlocksPerSm = Config::kBlocksPerSm;
  using Offset = typename Config::Offset;
  using Reducers = typename Config::Reducers;
  using OwnSeat = Seat<Config, Body::kRank>;
  using Points = typename OwnSeat::Points;
  using Totals = Accumulators<Reducers, OwnSeat::kResults>;

  struct Params {
    TeamShape shape;
    Box<Body::kRank> box;
    Operands<Body> body;
    Operands<Tail> tail;
  };

  struct Io : RunIo<Body, Points> {
    Totals& totals;

    template <int kIndex, class... Values>
    TREADLE_DEVICE void yield(const Values&... values) {
      totals.template at<kIndex>().add(this->points, values...);
    }
  };

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    const OwnSeat seat(params.shape, params.box);
    auto kept = seat.kept_place();
    ptx::wait_for_prior_grid();

    Totals totals;
    const Offset stride = seat.batch() * Offset(params.shape.splits.value);
#pragma unroll 1
    for (Offset start = seat.split * seat.batch(); start < Offset(params.shape.reduced); start += stride) {
      Io io{{params.body, seat.points(kept, start)}, totals};
      Body::run(io);
    }

    Exchange exchange(params.shape.buffer_bytes);
    for_each_index<Reducers::kSize>(
        [&](auto index) { exchange.combine_in_block(seat.team, totals.template at<decltype(index)::kValue>()); });

    if (seat.team.member != 0) return;
    kept.coordinates[OwnSeat::kFirstReduced] = seat.split;
    TailIo<Tail, Runs<Body::kRank, Offset, OwnSeat::kResults, 1>, Reducers> io{{params.tail, {{kept}}}, totals};
    Tail::run(io);
  }
};

}  // namespace treadle::kernels::map
