// Attention on Hopper over keys that are gathered row by row: listed tokens and blocks, and the dense or paged keys of
// heads that are too large for attention/hopper/forward.cuh, as MLA's are. A tile is 64 rows of heads that share keys.
//
// Config has the sizes of a tile (kKeys, kFeatures, kValueFeatures), kStages, kConsumers, kBlocksPerSm, kSharesValues,
// kFillsTiles, the Element type, and these policies:
//   Keys         ListedKeys or BandKeys
//   Schedule     hopper::WholeTiles or hopper::SplitTiles
//   OutputStore  as in attention/hopper/store.cuh
#pragma once

#include "sparse/hopper/forward_consumers.cuh"

namespace treadle::kernels::attention::listed {

template <class Config>
struct HopperForward {
  using Params = WithFunctions<GatherLaunch, Config>;
  static constexpr int kThreads = (1 + Config::kConsumers) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  static TREADLE_DEVICE void run(const Params& params) {
    const GatherLaunch& p = params.fixed;
    Storage shared;
    if (ptx::thread_index() == 0) shared.initialize();
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (kIsShortOfRegisters) ptx::shrink_registers<kProducerRegisters>();
      produce(p, shared);
    } else if (warpgroup == 1) {
      if constexpr (kIsShortOfRegisters) ptx::grow_registers<kConsumerRegisters>();
      Leader<Config>(p, shared, evaluate_scalars(params.scalars)).run();
    } else if constexpr (Config::kConsumers == 2) {
      ptx::grow_registers<kConsumerRegisters>();
      follow(p, shared);
    }
  }

 private:
  using Storage = ForwardStorage<Config>;
  using Schedule = typename Config::Schedule;
  using Keys = typename Config::Keys;
  static constexpr bool kIsShortOfRegisters = Config::kConsumers == 2 || kBlocksPerSm == 2;
  static constexpr int kProducerRegisters = Config::kConsumers == 2 ? 56 : 80;
  static constexpr int kConsumerRegisters = Config::kConsumers == 2 ? 224 : 176;

  /// The first warp also schedules.
  static TREADLE_DEVICE void produce(const GatherLaunch& p, Storage& shared) {
    if (warp_index() == 0) {
      Schedule schedule(p);
      auto outbox = shared.tiles;  // A sender has its own place in the ring.
      const auto announce = [&] {
        QueryTile tile = schedule.next(p);
        if (!Schedule::kSplits && tile.blocks > 0) Keys::shorten(p, tile);
        outbox.send(tile);
        schedule.claim(p);
      };
      announce();
      load_tiles(p, shared, announce);
    } else {
      load_tiles(p, shared, [] {});
    }
    if (warp_index() == 1) hopper::write_padding<typename Config::OutputStore>(p);
    shared.ring.drain();
  }

  /// A stage of the ring comes free before Q does, so the first keys go first.
  template <class Announce>
  static TREADLE_DEVICE void load_tiles(const GatherLaunch& p, Storage& shared, Announce announce_next) {
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      const Keys keys(p, tile);
      const KeyAndValueRows rows(p, tile.batch, tile.head);
      const int64_t query_row = offset_in(p.q, p, tile, looked_up_row<kFragmentRows>());
      for (int block = 0; block < tile.blocks; ++block) {
        const int slot = tile.top_key - block * Config::kKeys + looked_up_row<Config::kKeys>();
        shared.ring.fill(p, rows, keys.key_at(slot));
        if (block > 0) continue;
        const Stage stage = shared.q_pipe.acquire();
        gather<Config>(shared.q, p.q, p.features, query_row);
        ptx::copy_async_arrive(stage.full);
      }
      announce_next();
    }
  }
};

}  // namespace treadle::kernels::attention::listed
