// The Hopper matmul: a persistent block in which a loader keeps a ring of stages full, and two warpgroups multiply
// them and run the epilogue. Every kind of product uses this loop, with its own form, summation and epilogue.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/loader.cuh"
#include "matmul/split.cuh"
#include "matmul/summation.cuh"
#include "matmul/tickets.cuh"

namespace treadle::kernels::matmul {

/// src/engines/matmul/hopper_launch.cpp writes Config.
template <class Config, class Body>
class HopperMatmul {
  using T = Tiling<Config, Config::Form::kPanelRowsOfB>;
  using Form = typename Config::Form;
  using FormParams = typename Form::Params;
  using Loader = typename Form::template Loader<T>;

 public:
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  struct Params {
    FormParams product;
    Operands<Body> operands;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    SharedAllocator shared;
    const auto a = shared.take<decltype(Ring<T>::a)>();
    const auto b = shared.take<decltype(Ring<T>::b)>();
    const auto buffers = shared.take<Staged<typename TileEpilogue::Buffers, kConsumerWarps>>();
    const auto own = shared.take<typename Loader::Storage>();
    const auto scales = shared.take<decltype(Ring<T>::scales)>();
    Ring<T> ring{a, b, scales, shared.take<decltype(Ring<T>::pipeline)>(), own.address};
    Tickets tickets = shared.take<Tickets>();

    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) Loader::prefetch_maps(params.product);
    if (warp == 1 && ptx::elect_one()) ring.pipeline.initialize(1 + Loader::kCopiers);
    if (warp == 2 && ptx::elect_one()) tickets.initialize();
    if constexpr (Loader::Storage::kBytes > 0) {
      if (warp == 3 && ptx::elect_one()) own.initialize();
    }
    publish_barriers<T::kCluster>();
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();

    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<Loader::kRegisters>();
      if (warp < Loader::kWarps) produce(params.product, ring, own, tickets, warp);
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(params, ring, tickets, buffers[warp - kWarpgroupWarps], warp - kWarpgroupWarps);
    }
  }

 private:
  using TileEpilogue = Epilogue<T, Body>;
  using Tickets = Conditional<T::kGrouping == Grouping::kNone, FixedTickets<T::kCluster>,
                              DrawnTickets<T::kCluster, Loader::kWarps + kConsumerWarps>>;

  static constexpr int kConsumerRegisters = (504 - Loader::kRegisters) / kConsumers;
  /// And the next one: a ping-pong consumer waits on its own until the other has issued a tile's products.
  static constexpr int kTurnBarrier = 1;

  static TREADLE_DEVICE int rank() { return T::kCluster > 1 ? ptx::cluster_rank() : 0; }

  static TREADLE_DEVICE Work work_at(const FormParams& p, const typename T::Tiles& tiles, int index) {
    return tiles.at(index, [&](const Work& work) { return Form::depth_of(p, work); });
  }

  static TREADLE_DEVICE void produce(const FormParams& p, Ring<T>& ring, typename Loader::Storage own, Tickets& tickets,
                                     int warp) {
    Loader loader(p, rank(), own);
    const typename T::Tiles tiles(p.schedule, rank());
    for (int index = tickets.next(); index < tiles.count(); index = tickets.next()) {
      tickets.draw(warp == 0, p.ticket_counter, [&] { loader.load(ring, work_at(p, tiles, index), warp); });
    }
    // The other block's consumers still arrive on this one's barriers, and copies may be on their way.
    if (T::kCluster > 1 || Loader::kCopiers > 0) ring.pipeline.drain();
    if (warp == 0) tickets.drain();
  }

  static TREADLE_DEVICE void consume(const Params& params, Ring<T>& ring, Tickets& tickets,
                                     typename TileEpilogue::Buffers buffers, int warp) {
    const FormParams& p = params.product;
    const int consumer = warp / kWarpgroupWarps;
    const int first_row = T::kIsPingPong ? 0 : consumer * T::kConsumerRows;
    TileEpilogue epilogue(p, params.operands, buffers, first_row + warp % kWarpgroupWarps * kChunkRows);
    const typename T::Tiles tiles(p.schedule, rank());
    const auto pass_turn = [&] {
      if (T::kIsPingPong) ptx::barrier_arrive(kTurnBarrier + 1 - consumer, kConsumers * kWarpgroupThreads);
    };

    for (bool follows = T::kIsPingPong && consumer > 0;; follows = T::kIsPingPong) {
      const auto take_turn = [&] {
        if (follows) ptx::barrier_sync(kTurnBarrier + consumer, kConsumers * kWarpgroupThreads);
      };
      if (follows) {
        const int others = tickets.next();
        if (others >= tiles.count()) break;
        ring.pipeline.skip(T::stages_of(work_at(p, tiles, others)));
      }
      const int index = tickets.next();
      if (index >= tiles.count()) {
        take_turn();
        break;
      }

      const Work work = work_at(p, tiles, index);
      const PartTree<T> parts(p, index, work, rank(), warp % T::kTileWarps);
      const bool finishes = parts.is_root() && epilogue.has_points(work);
      if (finishes) epilogue.prepare(work, [&](int row, bool inside) { return Form::result_row(p, row, inside); });
      typename T::Sums sums = {};
      take_turn();
      if (work.row + first_row >= work.row_end) {
        pass_over(ring, T::stages_of(work));
        pass_turn();
        continue;
      }
      if constexpr (Form::kSumsItself)
        Loader::sum(ring, p, work, sums, pass_turn);
      else
        sum_tile(ring, first_row, p, work, sums, pass_turn);
      if (parts.is_split() && epilogue.has_points(work)) parts.exchange(sums);
      if (finishes) epilogue.run(sums);
    }
    epilogue.drain();
  }
};

}  // namespace treadle::kernels::matmul
