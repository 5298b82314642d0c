// The gradients of attention on Hopper. It runs between PrepareBackward and FinishQueries, of backward_passes.cuh.
//
// Config has the sizes of a step (kQueries, kFeatures, kValueFeatures), the depths of the pipelines, the element types,
// the expressions of attention/functions.cuh, and:
//   kForKeys, kForValues  whether this launch computes dK with dQ, and dV; the largest heads take a launch for each
//   QuerySums, kIsOrdered how dQ is added up: see query_sums.cuh
//   kFinishesQueries      whether it stores dQ itself, through QueryStore, in place of FinishQueries
//   kHasIdleSteps         whether a listed step may keep the keys of one warpgroup only
//   kIsLean               whether to spend a few instructions on keeping fewer values in registers
//   Walk                  QueryWalk or ListedQueryWalk
//   KeyStore, ValueStore  VectorStore, PairStore or ElementStore
// d_k and d_v have one head for each item's heads.
#pragma once

#include "attention/hopper/backward_consumer.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
struct Backward {
  using Storage = BackwardStorage<Config>;
  using Params = WithFunctions<BackwardLaunch, Config>;
  static constexpr int kThreads = (1 + kBackwardConsumers) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    const BackwardLaunch& p = params.fixed;
    Storage shared;
    const int warp = warp_index();
    if (warp == 0 && ptx::elect_one()) shared.initialize();
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::shrink_registers<24>();
      if (warp == 0) schedule_and_load(p, shared);
      if constexpr (Storage::kHasSenders) {
        if (warp == 1 || warp == 2) send_query_sums(p, shared, warp - 1);
      }
      if (warp == 3) write_padding(p);
    } else {
      ptx::grow_registers<240>();
      BackwardConsumer<Config>(params, shared, warpgroup - 1).run();
    }
  }

 private:
  using Walk = typename Config::Walk;
  using Tile = typename Walk::Tile;
  static constexpr int kQueries = Config::kQueries;

  static TREADLE_DEVICE void schedule_and_load(const BackwardLaunch& p, Storage& shared) {
    ItemQueue queue;
    queue.claim(p.order);
    while (true) {
      const Tile tile = Walk::prepare(p, next_key_tile<kQueries>(p, queue));
      shared.tiles.send(tile);
      if (tile.batch < 0) return;
      const RowRun q(p.q_map, p.q, tile.batch, tile.queries);
      const RowRun d_o(p.d_o_map, p.d_o, tile.batch, tile.queries);
      if (tile.steps == 0) queue.claim(p.order);
      for (Walk walk(tile); !walk.is_done(); walk.advance(p, tile)) {
        // In the order in which the consumers free the stages.
        const bool is_first = walk.block == tile.top_block && walk.head == tile.head;
        if (walk.is_last()) queue.claim(p.order);
        if (is_first && Config::kKeyStages > 1) load_keys(p, shared, tile);
        if constexpr (!Config::kForValues) d_o.fill(shared.d_o_pipe, shared.d_o, walk.head, walk.block * kQueries);
        load_queries(p, shared, q, tile, walk);
        if constexpr (Config::kForValues) d_o.fill(shared.d_o_pipe, shared.d_o, walk.head, walk.block * kQueries);
        if (is_first && Config::kForKeys) {
          ContiguousKeys(p.v_map, p.v, tile.batch, tile.head, tile.keys)
              .fill(shared.v_pipe, shared.v, tile.first_key, ptx::CacheHint::kEvictFirst);
        }
        if (is_first && Config::kKeyStages == 1) load_keys(p, shared, tile);
      }
    }
  }

  static TREADLE_DEVICE void load_keys(const BackwardLaunch& p, Storage& shared, const Tile& tile) {
    ContiguousKeys(p.k_map, p.k, tile.batch, tile.head, tile.keys)
        .fill(shared.k_pipe, shared.k, tile.first_key, ptx::CacheHint::kEvictFirst);
  }

  static TREADLE_DEVICE void load_queries(const BackwardLaunch& p, Storage& shared, const RowRun& q, const Tile& tile,
                                          const Walk& walk) {
    const Stage stage = shared.q_pipe.acquire();
    if (!ptx::elect_one()) return;
    const auto terms = shared.row_terms[stage];
    ptx::mbarrier_arrive_expect_bytes(stage.full, shared.q[stage].kBytes + terms.kBytes);
    q.load(shared.q[stage], walk.head, walk.block * kQueries, stage.full);
    ptx::bulk_load(terms.address, p.row_terms + walk.entry(p, tile) * (2 * kQueries), terms.kBytes, stage.full);
  }

  static TREADLE_DEVICE void send_query_sums(const BackwardLaunch& p, Storage& shared, int consumer) {
    auto sums = shared.query_sums[consumer];
    for (Tile tile = shared.tiles.receive(); tile.batch >= 0; tile = shared.tiles.receive()) {
      for (Walk walk(tile); !walk.is_done(); walk.advance(p, tile)) sums.send(p, tile, walk, consumer);
    }
  }

 public:
  static TREADLE_DEVICE void write_padding(const BackwardLaunch& p) {
    if constexpr (Config::kForKeys)
      zero_padding<typename Config::KeyStore>(p.d_k, p.keys, p.batches, p.order.heads, p.features);
    if constexpr (Config::kForValues)
      zero_padding<typename Config::ValueStore>(p.d_v, p.keys, p.batches, p.order.heads, p.value_features);
  }
};

}  // namespace treadle::kernels::attention::hopper
