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
    int64_t last_round;  ///< The reduced index at which the last batch of split 0 starts; negative if there is none.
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

  /// Keeps memory busy while the thread works on its present batch.
  static TREADLE_DEVICE void prefetch(const RunIo<Body, Points>& next) {
    for_each_index<Body::OperandSpecs::kSize>([&](auto index) {
      constexpr int kIndex = decltype(index)::kValue;
      if constexpr (OperandAt<Body, kIndex>::kRole == Role::kLoad && kHasAccess<Body, kIndex, Access::kVector>) {
#pragma unroll
        for (int run = 0; run < Points::kRuns; ++run) ptx::prefetch_l2(next.template vector_address<kIndex>(run));
      }
    });
  }

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    // From the end to the start: the kernel before has left the end in L2, and the one after will want the start.
    const OwnSeat seat(params.shape, params.box, ptx::block_count() - 1 - ptx::block_index());
    auto kept = seat.kept_place();
    ptx::wait_for_prior_grid();

    Totals totals;
    const Offset stride = seat.batch() * Offset(params.shape.splits.value);
#pragma unroll 1
    for (Offset start = Offset(params.last_round) + seat.split * seat.batch(); start >= 0; start -= stride) {
      Io io{{params.body, seat.points(kept, start)}, totals};
      if constexpr (Config::kPrefetches) {
        if (start >= stride) prefetch({params.body, seat.points(kept, start - stride)});
      }
      Body::run(io);
    }

    Exchange exchange(params.shape.buffer_bytes);
    for_each_index<Reducers::kSize>([&](auto index) {
      exchange.combine_in_block<false>(seat.team, totals.template at<decltype(index)::kValue>());
    });

    if (seat.team.member != 0) return;
    kept.coordinates[OwnSeat::kFirstReduced] = seat.split;
    TailIo<Tail, Runs<Body::kRank, Offset, OwnSeat::kResults, 1>, Reducers> io{{params.tail, {{kept}}}, totals};
    Tail::run(io);
  }
};

}  // namespace treadle::kernels::map
