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
      if constexpr (kHasDealer) {
        if (warp == Loader::kWarps) deal(params.product, own, tickets);
      }
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(params, ring, tickets, buffers[warp - kWarpgroupWarps], warp - kWarpgroupWarps);
    }
  }

 private:
  using TileEpilogue = Epilogue<T, Body>;
  static constexpr bool kHasDealer = T::kGrouping != Grouping::kNone;
  using Tickets = Conditional<!kHasDealer, FixedTickets<typename T::Tiles, T::kCluster>,
                              DrawnTickets<typename T::Tiles, T::kCluster, Loader::kWarps + 1 + kConsumerWarps>>;

  static constexpr int kConsumerRegisters = (504 - Loader::kRegisters) / kConsumers;
  /// And the next one: a ping-pong consumer waits on its own until the other has issued a tile's products.
  static constexpr int kTurnBarrier = 1;
  static constexpr int kDealBarrier = kTurnBarrier + kConsumers;

  static TREADLE_DEVICE int rank() { return T::kCluster > 1 ? ptx::cluster_rank() : 0; }

  static TREADLE_DEVICE Work work_of(const FormParams& p, const Item& item) {
    return T::Tiles::work_of(p.schedule, rank(), item, [&](const Work& work) { return Form::depth_of(p, work); });
  }

  static TREADLE_DEVICE void produce(const FormParams& p, Ring<T>& ring, typename Loader::Storage own, Tickets& tickets,
                                     int warp) {
    Loader loader(p, rank(), own);
    for (Item item = tickets.next(p.schedule); item.exists(); item = tickets.next(p.schedule)) {
      if (kHasDealer && warp == 0) ptx::barrier_arrive(kDealBarrier, 2 * kWarpThreads);
      loader.load(ring, work_of(p, item), warp);
    }
    // It matters to a block with one tile. Any sooner, it would delay the factors' maps.
    if (warp == 0 && ptx::elect_one()) TileEpilogue::prefetch_maps(p);
    // The other block's consumers still arrive on this one's barriers, and copies may be on their way.
    if (T::kCluster > 1 || Loader::kCopiers > 0) ring.pipeline.drain();
  }

  /// It stays one item ahead of the loader. Items that are drawn any earlier start further out of order.
  static TREADLE_DEVICE void deal(const FormParams& p, typename Loader::Storage own, Tickets& tickets) {
    Loader loader(p, rank(), own);
    typename Tickets::Dealer dealer(p, tickets);
    while (true) {
      dealer.deal();
      const Item item = tickets.next(p.schedule);
      if (!item.exists()) break;
      loader.look_ahead(work_of(p, item));
      ptx::barrier_sync(kDealBarrier, 2 * kWarpThreads);
    }
    loader.drain();
    dealer.drain();
  }

  static TREADLE_DEVICE void consume(const Params& params, Ring<T>& ring, Tickets& tickets,
                                     typename TileEpilogue::Buffers buffers, int warp) {
    const FormParams& p = params.product;
    const int consumer = warp / kWarpgroupWarps;
    const int first_row = T::kIsPingPong ? 0 : consumer * T::kConsumerRows;
    TileEpilogue epilogue(p, params.operands, buffers, first_row + warp % kWarpgroupWarps * kChunkRows);
    TileEpilogue earlier = epilogue;
    const auto store_earlier = [&] {
      if constexpr (T::kDefersStores) {
        if (earlier.owes_stores()) earlier.store_next();
      }
    };
    const auto pass_turn = [&] {
      if (T::kIsPingPong) ptx::barrier_arrive(kTurnBarrier + 1 - consumer, kConsumers * kWarpgroupThreads);
    };

    for (bool follows = T::kIsPingPong && consumer > 0;; follows = T::kIsPingPong) {
      const auto take_turn = [&] {
        if (follows) ptx::barrier_sync(kTurnBarrier + consumer, kConsumers * kWarpgroupThreads);
      };
      if (follows) {
        const Item others = tickets.next(p.schedule);
        if (!others.exists()) break;
        ring.pipeline.skip(T::stages_of(work_of(p, others)));
      }
      const Item item = tickets.next(p.schedule);
      const Work work = item.exists() ? work_of(p, item) : Work{};
      const bool has_rows = work.row + first_row < work.row_end;
      if constexpr (T::kDefersStores) {
        const bool has_time = has_rows && work.blocks >= kMaxChunks && p.schedule.tile_columns == T::kTileColumns;
        while (!has_time && earlier.owes_stores()) earlier.store_next();
      }
      if (!item.exists()) {
        take_turn();
        break;
      }

      const PartTree<T> parts(p, item.number, work, rank(), warp % T::kTileWarps);
      const bool finishes = parts.is_root() && epilogue.has_points(work);
      if (finishes) epilogue.prepare(work, [&](int row, bool inside) { return Form::result_row(p, row, inside); });
      typename T::Sums sums = {};
      take_turn();
      if (!has_rows) {
        pass_over(ring, T::stages_of(work));
        pass_turn();
        continue;
      }
      if constexpr (Form::kSumsItself)
        Loader::sum(ring, p, work, sums, pass_turn);
      else
        sum_tile(ring, first_row, p, work, sums, pass_turn, store_earlier);
      if (parts.is_split() && epilogue.has_points(work)) parts.exchange(sums);
      if (!finishes) continue;
      epilogue.run(sums);
      if constexpr (T::kDefersStores) earlier.take_stores(epilogue);
      // Otherwise ptxas may take the whole loop for divergent, and keep nothing in uniform registers.
      ptx::sync_warp();
    }
    epilogue.drain();
  }
};

}  // namespace treadle::kernels::matmul
