// Copies the live tokens of a tensor of any type and layout, ragged and paged ones too, into one that TMA can read.
#pragma once

#include "attention/problem.cuh"

namespace treadle::kernels::attention {

/// Config has From, To and kIsAligned, which promises that a thread's features are one aligned vector.
template <class Config>
struct Repack {
  static constexpr int kThreads = RepackProblem::kThreads;
  static constexpr int kBlocksPerSm = 1;
  static constexpr int kWidth = RepackProblem::kFeaturesPerThread;
  using Params = RepackProblem;
  using From = typename Config::From;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int sequence = ptx::block_index() / p.blocks_per_sequence;
    const int batch = sequence / p.heads;
    const int head = sequence % p.heads;
    const int length = length_of(p.lengths, batch);
    const int vectors = ceil_div(p.features, kWidth);
    const int stride = p.blocks_per_sequence * kThreads;
    const int first = ptx::block_index() % p.blocks_per_sequence * kThreads + ptx::thread_index();
    for (int vector = first; vector < length * vectors; vector += stride) {
      const int token = vector / vectors;
      const int feature = vector % vectors * kWidth;
      const Vec<float, kWidth> values = load(p, key_row_of(p.from, batch, head, token), feature);
      store_vector(p.to.data, row_of(p.to, batch, head, token) + feature, cast<typename Config::To>(values));
    }
  }

 private:
  static TREADLE_DEVICE Vec<float, kWidth> load(const Params& p, int64_t row, int first) {
    if constexpr (Config::kIsAligned) {
      return cast<float>(load_vector<From, kWidth>(p.from.data, row + first));
    } else {
      return make_vec<kWidth>(
          [&](int i) { return first + i < p.features ? load_feature<From>(p.from, row, first + i) : 0.0F; });
    }
  }
};

}  // namespace treadle::kernels::attention
