// Rounds the sums that HopperBackward has left, and puts their features back in order.
#pragma once

#include "sparse/hopper/params.h"
#include "sparse/lists.cuh"

namespace treadle::kernels::attention::listed {

/// Config: Result. A thread takes one vector of four sums.
template <class Config>
struct KeySums {
  using Params = KeySumProblem;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    BlockDigits digits;
    const int64_t index = int64_t{digits.take(p.blocks_per_sequence)} * kThreads + ptx::thread_index();
    const int head = digits.take(p.heads);
    const int batch = digits.rest();
    const int vectors = round_up(p.features, kPanelColumns) / 4;
    const int key = int(index / vectors);
    const int vector = int(index % vectors);
    if (key >= p.keys) return;
    const auto sums = load_vector<float, 4>(p.sums.data, row_of(p.sums, batch, head, key) + 4 * vector);
    const int64_t start = row_of(p.result, batch, head, key);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int feature = vector / 4 * 16 + vector % 4 * 2 + i / 2 * 8 + i % 2;
      if (feature < p.features) store_feature<typename Config::Result>(p.result, start, feature, sums[i]);
    }
  }
};

}  // namespace treadle::kernels::attention::listed
