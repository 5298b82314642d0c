// Attention on Hopper. Dense, packed, paged, windowed and sparse problems, prefill and decode, all run this kernel.
//
// Config has the sizes of a tile (kRows, kKeys, kFeatures, kValueFeatures), the depths of the pipelines, the element
// types, the expressions of attention/functions.cuh, and these policies:
//   Schedule               WholeTiles or SplitTiles
//   Walk                   BandWalk, BlockMaskWalk or ListedKeyWalk
//   KeyLoader, ValueLoader ContiguousKeys or PagedKeys
//   OutputStore            VectorStore, PairStore or ElementStore
// Where StoredK or StoredV is not K or V, one more warpgroup widens its blocks, into kWideStages stages.
#pragma once

#include "attention/hopper/forward_consumer.cuh"
#include "attention/hopper/widen.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
struct Forward {
  using Storage = ForwardStorage<Config>;
  using Params = WithFunctions<ForwardLaunch, Config>;
  static constexpr int kConsumers = Storage::kConsumers;
  static constexpr int kThreads = (1 + kConsumers + Storage::kWidens) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardLaunch& p = params.fixed;
    Storage shared;
    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) shared.initialize();
    if (warp == 1 && ptx::elect_one()) {
      ptx::prefetch_tensor_map(p.q_map.map);
      ptx::prefetch_tensor_map(p.k_map.map);
      ptx::prefetch_tensor_map(p.v_map.map);
    }
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (kSharesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp == 0) schedule_and_load_keys(p, shared);
      if (warp == 1) load_values(p, shared);
      if (warp == 2) load_queries(p, shared);
      if (warp == 3) {
        if constexpr (kIsSame<typename Config::KeyLoader, PagedKeys>) prefetch_table(p, p.k.table);
        if constexpr (kIsSame<typename Config::ValueLoader, PagedKeys>) prefetch_table(p, p.v.table);
        write_padding<typename Config::OutputStore>(p);
      }
    } else if (Storage::kWidens && warpgroup == 1 + kConsumers) {
      if constexpr (Storage::kWidens) widen(shared);
    } else {
      if constexpr (kSharesRegisters) ptx::grow_registers<kConsumerRegisters>();
      ForwardConsumer<Config, Schedule::kSplits>(params, shared, warpgroup - 1).run();
    }
  }

 private:
  using Schedule = typename Config::Schedule;
  using Walk = typename Config::Walk;
  static constexpr bool kSharesRegisters = kConsumers * kBlocksPerSm > 1 || Storage::kWidens;
  static constexpr int kFirstRegisters = 512 / (kThreads / kWarpgroupThreads * kBlocksPerSm) / 8 * 8;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kWideningRegisters = !Storage::kWidens ? 0 : kConsumers > 1 ? 40 : kFirstRegisters;
  /// What the block's other warpgroups leave. To ask for more would wait for ever.
  static constexpr int kConsumerRegisters = min(
      (kThreads / kWarpgroupThreads * kFirstRegisters - kProducerRegisters - kWideningRegisters) / kConsumers / 8 * 8,
      232);
  /// Split tiles read each key once.
  static constexpr auto kKeyHint = Schedule::kSplits ? ptx::CacheHint::kEvictFirst : ptx::CacheHint::kNormal;

  static TREADLE_DEVICE void schedule_and_load_keys(const ForwardLaunch& p, Storage& shared) {
    Schedule schedule(p);
    for (QueryTile tile = schedule.next(p); tile.blocks > 0; tile = schedule.next(p)) {
      Walk::prepare(p, tile);
      shared.tiles.send(tile);
      typename Config::KeyLoader loader(p.k_map, p.k, tile.batch, tile.head, tile.visible.keys);
      Walk walk(tile);
      for (int left = tile.blocks; left > 0; --left) {
        if (left == 1) schedule.claim(p);
        if constexpr (Storage::kWidensKeys)
          loader.fill(shared.narrow_k_pipe, shared.narrow_k, walk.next(p, tile), kKeyHint);
        else
          loader.fill(shared.k_pipe, shared.k, walk.next(p, tile), kKeyHint);
      }
    }
    shared.tiles.send({});
  }

  static TREADLE_DEVICE void load_values(const ForwardLaunch& p, Storage& shared) {
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      typename Config::ValueLoader loader(p.v_map, p.v, tile.batch, tile.head, tile.visible.keys);
      Walk walk(tile);
      for (int left = tile.blocks; left > 0; --left) {
        if constexpr (Storage::kWidensValues)
          loader.fill(shared.narrow_v_pipe, shared.narrow_v, walk.next(p, tile), kKeyHint);
        else
          loader.fill(shared.v_pipe, shared.v, walk.next(p, tile), kKeyHint);
      }
    }
  }

  /// In the order in which the consumers wait for the blocks.
  static TREADLE_DEVICE void widen(Storage& shared) {
    constexpr int kInFlight = kConsumers == 1 ? 8 : 2;
    if constexpr (kConsumers > 1) ptx::shrink_registers<kWideningRegisters>();
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      for (int left = tile.blocks; left > 0; --left) {
        if constexpr (Storage::kWidensKeys)
          widen_block<kInFlight>(shared.narrow_k_pipe, shared.narrow_k, shared.k_pipe, shared.k);
        if constexpr (Storage::kWidensValues)
          widen_block<kInFlight>(shared.narrow_v_pipe, shared.narrow_v, shared.v_pipe, shared.v);
      }
    }
  }

  static TREADLE_DEVICE void load_queries(const ForwardLaunch& p, Storage& shared) {
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      RowRun(p.q_map, p.q, tile.batch, tile.visible.queries)
          .fill(shared.q_pipe, shared.q, tile.head, tile.first_query, ptx::CacheHint::kEvictFirst);
    }
  }

  /// While the lengths are on their way, which takes one trip to memory off the start of a decode step.
  static TREADLE_DEVICE void prefetch_table(const ForwardLaunch& p, const Tokens& table) {
    constexpr int kEntriesPerSector = 8;
    const int entry = (ptx::block_index() * kWarpThreads + ptx::lane_index()) * kEntriesPerSector;
    if (entry < p.table_entries) ptx::prefetch_l2(static_cast<const int*>(table.data) + entry);
  }
};

}  // namespace treadle::kernels::attention::hopper
