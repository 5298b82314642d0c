// Writes rng_dump: 1 for each score that dropout keeps, 0 for the others.
#pragma once

#include "attention/functions.cuh"

namespace treadle::kernels::attention {

template <class Config>
struct DropoutDump {
  static constexpr int kThreads = DropoutDumpProblem::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<DropoutDumpProblem, Config>;

  /// One block for each query.
  static TREADLE_DEVICE void run(const Params& params) {
    const DropoutDumpProblem& p = params.fixed;
    const Scalars scalars = evaluate_scalars(params.scalars);
    const int query = ptx::block_index() % p.queries.capacity;
    const int head = ptx::block_index() / p.queries.capacity % p.heads;
    const int batch = ptx::block_index() / p.queries.capacity / p.heads;
    const int64_t row = row_of(p.dump, batch, head, query);
    for (int key = ptx::thread_index(); key < p.keys.capacity; key += kThreads)
      store_feature<float>(p.dump, row, key, p.dropout.keeps(scalars, batch, head, query, key));
  }
};

}  // namespace treadle::kernels::attention
