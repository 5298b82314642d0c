// Attention on Hopper. Dense, packed, paged, windowed and sparse problems all run this kernel, unless decode.cuh
// serves.
//
// Config has the sizes of a tile (kRows, kKeys, kFeatures, kValueFeatures), the depths of the pipelines, the element
// types, the expressions of attention/functions.cuh, and these policies:
//   Schedule               WholeTiles or SplitTiles
//   Walk                   BandWalk, BlockMaskWalk or ListedKeyWalk
//   KeyLoader, ValueLoader ContiguousKeys or PagedKeys
//   OutputStore            VectorStore, PairStore or ElementStore
// Where StoredK or StoredV is not K or V, one more warpgroup widens its blocks, into kWideStages stages. With
// kHasStorer, a warp of the producer stores the results by TMA, and OutputStore only names their type.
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
      if constexpr (Config::kHasStorer) ptx::prefetch_tensor_map(p.o_map.map);
    }
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (kSharesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp == 0) load_keys(p, shared);
      if (warp == 1) {
        if constexpr (Config::kHasStorer)
          store_outputs(p, shared);
        else
          load_values(p, shared);
      }
      if (warp == 2) schedule_and_load_queries(p, shared);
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

  /// It runs ahead of the other warps. But a tile from the counter is claimed only just in time, or the blocks would
  /// not end together.
  static TREADLE_DEVICE void schedule_and_load_queries(const ForwardLaunch& p, Storage& shared) {
    Schedule schedule(p);
#pragma unroll 1
    while (true) {
      QueryTile tile = schedule.next(p);
      if (tile.blocks > 0) Walk::prepare(p, tile);
      shared.tiles.send(tile);
      if (tile.blocks == 0) return;
      RowRun(p.q_map, p.q, tile.batch, tile.visible.queries)
          .fill(shared.q_pipe, shared.q, tile.head, tile.first_query, ptx::CacheHint::kEvictFirst);
      if (p.order.counter) shared.claims.release(shared.claims.wait());
      schedule.claim(p);
    }
  }

  /// And V, if another warp is busy storing.
  static TREADLE_DEVICE void load_keys(const ForwardLaunch& p, Storage& shared) {
    constexpr int kBlocksAfterClaim = 3;
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      typename Config::KeyLoader loader(p.k_map, p.k, tile.batch, tile.head, tile.visible.keys);
      typename Config::ValueLoader values(p.v_map, p.v, tile.batch, tile.head, tile.visible.keys);
      Walk walk(tile);
#pragma unroll 1
      for (int left = tile.blocks; left > 0; --left) {
        if (p.order.counter && left == min(tile.blocks, kBlocksAfterClaim)) {
          const Stage stage = shared.claims.acquire();
          if (ptx::elect_one()) shared.claims.commit(stage);
        }
        const int key = walk.next(p, tile);
        if constexpr (Storage::kWidensKeys)
          loader.fill(shared.narrow_k_pipe, shared.narrow_k, key, kKeyHint);
        else
          loader.fill(shared.k_pipe, shared.k, key, kKeyHint);
        if constexpr (Config::kHasStorer) values.fill(shared.v_pipe, shared.v, key, kKeyHint);
      }
    }
  }

  static TREADLE_DEVICE void load_values(const ForwardLaunch& p, Storage& shared) {
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
      typename Config::ValueLoader loader(p.v_map, p.v, tile.batch, tile.head, tile.visible.keys);
      Walk walk(tile);
#pragma unroll 1
      for (int left = tile.blocks; left > 0; --left) {
        if constexpr (Storage::kWidensValues)
          loader.fill(shared.narrow_v_pipe, shared.narrow_v, walk.next(p, tile), kKeyHint);
        else
          loader.fill(shared.v_pipe, shared.v, walk.next(p, tile), kKeyHint);
      }
    }
  }

  /// Every instruction that this spares the consumers is one for which the tensor cores would have waited.
  static TREADLE_DEVICE void store_outputs(const ForwardLaunch& p, Storage& shared) {
    uint32_t stored = 0;
    for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive(), ++stored) {
      const RowRun run(p.o_map, p.o, tile.batch, tile.visible.queries);
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        auto pipe = shared.output_pipes[consumer];
        pipe.skip(stored);
        const Stage stage = pipe.wait();
        if (ptx::elect_one()) {
          run.store(shared.outputs[consumer], tile.head,
                    tile.first_query + p.packing.query_of(consumer * kFragmentRows));
          ptx::bulk_commit();
        }
        if (p.stats.data || p.has_row_maxima) {
#pragma unroll 1
          for (int first = 0; first < kFragmentRows; first += kWarpThreads) {
            const int own = first + ptx::lane_index();
            const Row row = tile.row(p.packing, consumer * kFragmentRows + own);
            if (row.query < tile.visible.queries) store_statistics(p, row, shared.totals[consumer].load(own));
          }
        }
        ptx::bulk_wait_read<0>();
        pipe.release(stage);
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

  /// While the lengths are on their way, which takes one trip to memory off the start of a decode step.
  static TREADLE_DEVICE void prefetch_table(const ForwardLaunch& p, const Tokens& table) {
    constexpr int kEntriesPerSector = 8;
    constexpr int kRounds = 4;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int sector = (round * ptx::block_count() + ptx::block_index()) * kWarpThreads + ptx::lane_index();
      const int entry = sector * kEntriesPerSector;
      if (entry < p.table_entries) ptx::prefetch_l2(static_cast<const int*>(table.data) + entry);
    }
  }
};

}  // namespace treadle::kernels::attention::hopper
