// Attention on tensor cores. Hopper's kernels and the mma.sync ones have the same schedules, workspace and passes,
// which forward_plan.cpp and backward_plan.cpp choose. A Family holds what sets the two apart.
#pragma once

#include "engines/attention/forward_tiling.h"

namespace treadle::attention {

struct BlockSize {
  int threads, shared_bytes;
};

struct ForwardFamily {
  std::string_view name;  ///< Of its directory in kernels/attention.
  bool multiplies_fp8;
  bool is_persistent;  ///< Otherwise there is a block for each tile, which the hardware hands out.
  /// The likeliest first.
  std::vector<ForwardVariant> (*variants)(const AttentionForward& anchor, const Target& target);
  /// The anchor's tensors have passed through Scratch::make_readable.
  ForwardTiling (*choose_tiling)(const AttentionForward& anchor, const ForwardVariant& variant, const Target& target);
  /// What becomes of a tiling once its keys are to be split among blocks.
  ForwardTiling (*for_splitting)(ForwardTiling tiling);
  BlockSize (*block_size)(const ForwardTiling& tiling);
  /// Adds what the kernel's loads need to `params`, which is otherwise filled.
  void (*bind_loads)(Binder& binder, hopper::ForwardLaunch& params, const AttentionForward& anchor,
                     const ForwardTiling& tiling);
};

Offer offer_forward(const ForwardFamily& family, const Step& step, const Target& target);

/// In which order the blocks of keys add to a block of dQ.
enum class SumOrder {
  kAny,      ///< Into sums that a pass has cleared.
  kChained,  ///< The first stores the sums and the last takes them, and those between add in any order.
  kKeys,     ///< That of the keys, which makes the result repeatable.
};

/// What tells the candidates apart.
struct BackwardVariant {
  SumOrder order = SumOrder::kAny;
  bool has_short_steps = false;  ///< Of 64 queries, where small heads otherwise take 128.
};

/// One launch of the backward kernel.
struct BackwardPass {
  bool for_keys = true, for_values = true;
  int key_stages = 1, value_stages = 1, query_stages = 2, gradient_stages = 2;
  bool has_senders = false;  ///< See query_senders.cuh.
};

struct BackwardTiling {
  int queries, features, value_features;
  std::vector<BackwardPass> passes;
  int keys = hopper::kBackwardKeys;
  bool fetches_bias = false;      ///< As in Functions.
  bool copies_keys = false;       ///< dK and dV leave by TMA, where a stage of dS has room for both.
  bool finishes_queries = false;  ///< The last block of keys in the order stores dQ, which saves a pass over it.
};

/// Members that ForwardFamily has too mean the same.
struct BackwardFamily {
  std::string_view name;
  bool is_persistent;
  /// The plan offers each of them in every order.
  std::vector<BackwardVariant> (*variants)(const AttentionBackward& anchor);
  /// Nothing if shared memory holds none.
  std::optional<BackwardTiling> (*choose_tiling)(const AttentionBackward& anchor, const BackwardVariant& variant,
                                                 const Target& target);
  BlockSize (*block_size)(const BackwardTiling& tiling, const BackwardPass& pass);
  void (*bind_loads)(Binder& binder, hopper::BackwardLaunch& params, const AttentionBackward& anchor,
                     const BackwardTiling& tiling);
  std::string_view finish_header;  ///< Where its FinishQueries is.
  BlockSize (*finish_block_size)(const BackwardTiling& tiling);
};

Offer offer_backward(const BackwardFamily& family, const Step& step, const Target& target);

}  // namespace treadle::attention
