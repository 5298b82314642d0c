// The Hopper matmul: a persistent block in which one thread keeps a ring of stages full, and two warpgroups multiply
// them and run the epilogue. Every kind of product uses this loop, with its own scheduler, summation and epilogue.
#pragma once

#include "matmul/epilogue.cuh"
#include "matmul/loader.cuh"
#include "matmul/split.cuh"
#include "matmul/summation.cuh"

namespace treadle::kernels::matmul {

/// src/engines/matmul/hopper_launch.cpp writes Config.
template <class Config, class Body>
struct HopperMatmul {
  using T = Tiling<Config>;
  using TileEpilogue = Epilogue<T, Body>;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;

  struct Params {
    HopperParams product;
    Operands<Body> operands;
  };

  static TREADLE_DEVICE int rank() { return T::kCluster > 1 ? ptx::cluster_rank() : 0; }
  static TREADLE_DEVICE int cluster_index() { return ptx::block_index() / T::kCluster; }
  static TREADLE_DEVICE int cluster_count() { return ptx::block_count() / T::kCluster; }

  static TREADLE_DEVICE void produce(const HopperParams& p, Ring<T>& ring, int warp) {
    const Loader<T> loader(p, rank());
    const typename T::Tiles tiles(p.schedule, rank());
    for (int index = cluster_index(); index < tiles.count(); index += cluster_count()) {
      loader.load(ring, tiles.at(index), warp);
    }
    if ((T::kCluster > 1 || T::kGathers) && ptx::elect_one()) ring.pipeline.drain();
    ptx::sync_warp();
  }

  static TREADLE_DEVICE void consume(const Params& params, Ring<T>& ring, typename TileEpilogue::Buffers buffers,
                                     int warp) {
    const HopperParams& p = params.product;
    const int consumer = warp / kWarpgroupWarps;
    const int first_row = T::kIsPingPong ? 0 : consumer * T::kConsumerRows;
    TileEpilogue epilogue(p, params.operands, buffers, first_row + warp % kWarpgroupWarps * kChunkRows);
    const typename T::Tiles tiles(p.schedule, rank());

    const int turns = T::kIsPingPong ? kConsumers : 1;
    for (int index = cluster_index() + consumer % turns * cluster_count(); index < tiles.count();
         index += turns * cluster_count()) {
      const Work work = tiles.at(index);
      const bool finishes = work.part == 0 && epilogue.has_points(work);
      if (finishes) epilogue.prepare(work);
      typename T::Sums sums = {};

      if (T::kIsPingPong && index >= cluster_count()) {
        ring.pipeline.skip(T::stages_of(tiles.at(index - cluster_count())));
        ptx::barrier_sync(kTurnBarrier + consumer, kConsumers * kWarpgroupThreads);
      }
      const auto pass_turn = [&] {
        if (T::kIsPingPong && index + cluster_count() < tiles.count()) {
          ptx::barrier_arrive(kTurnBarrier + 1 - consumer, kConsumers * kWarpgroupThreads);
        }
      };
      MainLoop<T> loop{ring, first_row};
      if (work.row + first_row >= work.row_end) {
        loop.pass_over(T::stages_of(work));
        pass_turn();
        continue;
      }
      T::Summation::run(loop, p, work, sums, pass_turn);

      if (T::kGrouping != Grouping::kRows && index >= p.schedule.whole_tiles && epilogue.has_points(work)) {
        const PartTree<T> tree(p, index - p.schedule.whole_tiles, work.part,
                               rank() * T::kTileWarps + warp % T::kTileWarps);
        tree.add_children(sums);
        if (work.part != 0) tree.publish(sums);
      }
      if (finishes) epilogue.run(sums);
    }
    epilogue.drain();
  }

  static TREADLE_DEVICE void run(const Params& params) {
    SharedAllocator shared;
    const auto a = shared.take<decltype(Ring<T>::a)>();
    const auto b = shared.take<decltype(Ring<T>::b)>();
    const auto buffers = shared.take<Staged<typename TileEpilogue::Buffers, kConsumerWarps>>();
    Ring<T> ring{a, b, shared.take<decltype(Ring<T>::pipeline)>()};

    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) Loader<T>(params.product, rank()).prefetch_maps();
    if (warp == 1 && ptx::elect_one()) ring.pipeline.initialize(Loader<T>::kArrivals);
    publish_barriers<T::kCluster>();
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();

    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<kProducerRegisters>();
      if (warp < Loader<T>::kWarps) produce(params.product, ring, warp);
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(params, ring, buffers[warp - kWarpgroupWarps], warp - kWarpgroupWarps);
    }
  }

 private:
  /// And the next one: a ping-pong consumer waits on its own until the other has issued a tile's products.
  static constexpr int kTurnBarrier = 1;
};

}  // namespace treadle::kernels::matmul
