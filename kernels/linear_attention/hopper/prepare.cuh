// Writes the records of all chunks, which do not depend on each other, to global memory.
#pragma once

#include "linear_attention/hopper/solver.cuh"

namespace treadle::kernels::linear::hopper {

template <class Config>
struct Prepare {
  using Params = ChunkedProblem;
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kDecaysColumns ? 2 : 3;

  static TREADLE_DEVICE void run(const Params& p) {
    using Tile = typename Solver<Config>::Tile;
    SharedAllocator shared;
    const auto tiles = shared.take<Staged<Tile, 2 + Config::kDecaysColumns>>();
    const auto logs = shared.take<ColumnLogs<Config::kDecaysColumns ? Config::kColumns : 0>>();
    Solver<Config> solver(shared, float(p.scale));
    const auto loads = shared.take<Pipeline<1, 1>>();
    if (is_warpgroup_leader()) loads.initialize();
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int groups = p.heads / p.heads_per_block;
    const Chunk chunk = chunk_in_slot(p.sequences, ptx::block_index() / groups);
    if (!chunk.exists()) return;
    const int first_head = ptx::block_index() % groups * p.heads_per_block;
    const Tile q = tiles[0], k = tiles[1];
    if (is_warpgroup_leader()) {
      const Stage stage = Pipeline<1, 1>(loads).acquire(2 * Tile::kBytes);
      load_chunk(q, p.queries, chunk, first_head, stage.full);
      load_chunk(k, p.keys, chunk, first_head, stage.full);
    }
    const auto record_of = [&](int head) {
      return ToGlobal{p.records + chunk.entry(p, head) * Record<Config>::kBytes};
    };
    Gates gates = Gates::fetch<Config>(p, chunk, first_head);

    if constexpr (Config::kDecaysColumns) {
      if (ptx::thread_index() < Config::kColumns)
        logs.template sum_column<typename Config::T>(p.log_decay, chunk, first_head, ptx::thread_index());
      ptx::sync_block();
      Pipeline<1, 1>(loads).wait();
      solver.solve(q, k, tiles[2], logs, gates, {0}, record_of(first_head));
    } else {
      Pipeline<1, 1>(loads).wait();
      solver.multiply(q, k);
      const int last_head = first_head + p.heads_per_block - 1;
      for (int head = first_head; head <= last_head; ++head) {
        const Gates next = Gates::fetch<Config>(p, chunk, min(head + 1, last_head));
        solver.solve(gates, {0}, record_of(head));
        gates = next;
      }
    }
  }
};

}  // namespace treadle::kernels::linear::hopper
