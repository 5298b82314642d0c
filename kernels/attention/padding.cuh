// Fills the gaps between the sequences of a ragged tensor. Most have none, and then it only reads the offsets.
#pragma once

#include "attention/padding.h"
#include "attention/problem.cuh"

namespace treadle::kernels::attention {

/// Config has Bits, an unsigned type as wide as an element, and kWidth: so many features are an aligned vector.
template <class Config>
struct FillPadding {
  static constexpr int kThreads = PaddingProblem::kThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = PaddingProblem;

  static TREADLE_DEVICE void run(const Params& p) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int warp = ptx::block_index() * (kThreads / kWarpThreads) + warp_index();
    const int first_gap = warp / p.team_warps * kWarpThreads;
    const int own_gap = first_gap + ptx::lane_index();
    uint32_t pending = ptx::ballot(own_gap <= p.batches && begin_of(p, own_gap) < end_of(p, own_gap));
    for (; pending != 0; pending &= pending - 1) {
      const int gap = first_gap + ptx::popc(~pending & (pending - 1));
      const int64_t end = end_of(p, gap);
      for (int64_t token = begin_of(p, gap) + warp % p.team_warps; token < end; token += p.team_warps) fill(p, token);
    }
  }

 private:
  static TREADLE_DEVICE int64_t end_of(const Params& p, int gap) {
    return gap == p.batches ? p.tokens
                            : min(max(start_of(p.tensor, gap) / p.tensor.token_stride, int64_t{0}), p.tokens);
  }

  static TREADLE_DEVICE int64_t begin_of(const Params& p, int gap) {
    return gap == 0 ? 0 : end_of(p, gap - 1) + length_of(p.lengths, gap - 1);
  }

  static TREADLE_DEVICE void fill(const Params& p, int64_t token) {
    const Tokens& tensor = p.tensor;
    const auto values = make_vec<Config::kWidth>([&](int) { return typename Config::Bits(p.bits); });
    const int vectors = p.features / Config::kWidth;
    for (int i = ptx::lane_index(); i < p.heads * vectors; i += kWarpThreads) {
      const int64_t row = token * tensor.token_stride + i / vectors * tensor.head_stride;
      store_vector(tensor.data, row + i % vectors * Config::kWidth * tensor.feature_stride, values);
    }
  }
};

}  // namespace treadle::kernels::attention
