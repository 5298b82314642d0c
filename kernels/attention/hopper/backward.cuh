// The gradients of attention on Hopper. It runs between PrepareBackward and FinishQueries, of backward_passes.cuh.
//
// Config has the sizes of a step (kQueries, kFeatures, kValueFeatures), the depths of the pipelines, the element types,
// the expressions of attention/functions.cuh, and:
//   kForKeys, kForValues  whether this launch computes dK with dQ, and dV; the largest heads take a launch for each
//   kIsOrdered            how dQ is added up: see query_sums.cuh
//   kChoosesOrder         whether that order is the ListedOrder, which may be that of turn_tickets.cuh
//   kHasSenders           whether it leaves by way of query_senders.cuh
//   kFinishesQueries      whether they store dQ itself, in place of FinishQueries
//   kCopiesKeys           whether dK and dV leave by TMA
//   kHasIdleSteps         whether a listed step may keep the keys of one warpgroup only
//   Walk                  QueryWalk, SweepingQueryWalk or ListedQueryWalk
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
    if (warp == 1 && ptx::elect_one()) prefetch_maps(p);
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::shrink_registers<kProducerRegisters>();
      if (warp == 0) {
        schedule_and_load(p, shared);
      } else if (warp == 3) {
        if constexpr (Storage::kPassesTurns) {
          for_each_step(p, shared, [&](const auto&... step) { pass_turn<Config>(p, shared.sent, step...); });
        }
        write_padding(p);
      } else if constexpr (Config::kHasSenders) {
        QuerySender<Config> sender(p, shared.query_buffer(warp - 1), shared.sent, warp - 1);
        for_each_step(p, shared, [&](const auto&... step) { sender.send(step...); });
      }
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      BackwardConsumer<Config>(params, shared, warpgroup - 1).run();
    }
  }

 private:
  using Walk = typename Config::Walk;
  using Tile = typename Walk::Tile;
  static constexpr int kQueries = Config::kQueries;
  /// Short steps of small heads leave the consumers registers to spare.
  static constexpr int kProducerRegisters = kQueries == 64 && Config::kFeatures == 64 ? 40 : 24;
  static constexpr int kRegistersAtLaunch = 168;
  static constexpr int kConsumerRegisters =
      kRegistersAtLaunch + (kRegistersAtLaunch - kProducerRegisters) / kBackwardConsumers;
  static constexpr auto kReadOnce = ptx::CacheHint::kEvictFirst;

  static TREADLE_DEVICE void prefetch_maps(const BackwardLaunch& p) {
    ptx::prefetch_tensor_map(p.k_map.map);
    ptx::prefetch_tensor_map(p.q_map.map);
    ptx::prefetch_tensor_map(p.d_o_map.map);
    ptx::prefetch_tensor_map(p.v_map.map);
  }

  static TREADLE_DEVICE void schedule_and_load(const BackwardLaunch& p, Storage& shared) {
    ItemQueue queue;
    while (true) {
      queue.claim(p.order);
      const Tile tile = next_tile(p, queue);
      shared.tiles.send(tile);
      if (tile.batch < 0) return;
      if (tile.steps > 0) load_tile(p, shared, tile);
    }
  }

  static TREADLE_DEVICE Tile next_tile(const BackwardLaunch& p, ItemQueue& queue) {
    if constexpr (Config::kChoosesOrder) {
      const ListedOrder chosen = ptx::load_global(p.listed_order);
      const ItemOrder order{nullptr, p.order.heads, chosen.section, chosen.tail, chosen.train};
      Tile tile = Walk::prepare(p, next_key_tile<kQueries>(p, queue, order));
      tile.draws_tickets = uniform(chosen.draws_tickets);
      return tile;
    } else {
      return Walk::prepare(p, next_key_tile<kQueries>(p, queue, p.order));
    }
  }

  static TREADLE_DEVICE bool draws_tickets(const Tile& tile) {
    if constexpr (Config::kChoosesOrder) return tile.draws_tickets != 0;
    return false;
  }

  /// In the order in which the consumers free the stages.
  static TREADLE_DEVICE void load_tile(const BackwardLaunch& p, Storage& shared, const Tile& tile) {
    ContiguousKeys k(p.k_map, p.k, tile.batch, tile.head, tile.keys);
    ContiguousKeys v(p.v_map, p.v, tile.batch, tile.head, tile.keys);
    if constexpr (Config::kKeyStages > 1) k.fill(shared.k_pipe, shared.k, tile.first_key, kReadOnce);
    const RowRun q(p.q_map, p.q, tile.batch, tile.queries);
    const RowRun d_o(p.d_o_map, p.d_o, tile.batch, tile.queries);
    bool is_first = true;
    int ticket = 0;
    for (Walk walk(tile); !walk.is_done(); walk.advance(p, tile), is_first = false) {
      if constexpr (!Config::kForValues) d_o.fill(shared.d_o_pipe, shared.d_o, walk.head, walk.block * kQueries);
      load_queries(p, shared, q, tile, walk);
      if constexpr (Config::kForValues) d_o.fill(shared.d_o_pipe, shared.d_o, walk.head, walk.block * kQueries);
      if (is_first && Config::kForKeys) v.fill(shared.v_pipe, shared.v, tile.first_key, kReadOnce);
      if (is_first && Config::kKeyStages == 1) k.fill(shared.k_pipe, shared.k, tile.first_key, kReadOnce);
      if (!draws_tickets(tile)) continue;
      if (!is_first) shared.tickets.send(ticket);
      ticket = shared.tickets.draw(p.turns + walk.entry(p, tile) * kTurnsPerEntry);
    }
    if (draws_tickets(tile)) shared.tickets.send(ticket);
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

  template <class Visit>
  static TREADLE_DEVICE void for_each_step(const BackwardLaunch& p, Storage& shared, Visit visit) {
    for (Tile tile = shared.tiles.receive(); tile.batch >= 0; tile = shared.tiles.receive()) {
      for (Walk walk(tile); !walk.is_done(); walk.advance(p, tile)) visit(tile, walk, turn_of(p, shared, tile, walk));
    }
  }

  static TREADLE_DEVICE Turn turn_of(const BackwardLaunch& p, Storage& shared, const Tile& tile, const Walk& walk) {
    if (draws_tickets(tile)) return shared.tickets.receive();
    return Config::kIsOrdered ? walk.template turn<kQueries>(p, tile) : Turn{};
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
