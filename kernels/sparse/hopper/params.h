// What the Hopper kernels over gathered keys are told beyond their problem.
#pragma once

#include "attention/hopper/params.h"
#include "sparse/params.h"

namespace treadle::kernels::attention::listed {

inline constexpr int kPanelColumns = 64;  ///< Tiles are made of panels of 128 bytes a row.

/// With lists, `keys` and `band` describe the slots, which is what the schedules then deal out.
struct GatherLaunch : hopper::ForwardLaunch {
  Lists key_lists;
};

/// A thread of the first consumer hands the second its probabilities and a factor for each of its rows.
TREADLE_HOST_DEVICE constexpr int hand_over_bytes(int keys) { return 128 * (keys + 8); }

/// The longest list, in tiles of 64 keys, that tile_union.cuh takes: one for each lane.
inline constexpr int kMostUnitedTiles = 32;

template <class Problem>
struct UnionLaunch : Problem {
  hopper::ClippedMap key_map, value_map;
  int runs, run_queries;
};

struct ScoresLaunch : ListScores {
  int run_slots;  ///< Of one block.
  bool fills_rows;
};

/// The gradients of the keys are added up in fp32, with rows of whole panels. Among each 16 features, the order is
/// 0 1 8 9 2 3 10 11 and so on, so that a thread's part of them is one vector.
struct BackwardLaunch : ListBackward {
  KeyTokens key_sums, value_sums;
};

/// For each tile of 64 keys, a row of words: whether any query lists it twice, and then a bit for each query.
struct Listings {
  uint32_t* words;
  int tiles, pitch;

  TREADLE_HOST_DEVICE uint32_t* row(const Problem& p, int batch, int head, int tile) const {
    return words + ((int64_t{batch} * p.heads + head) / p.k.group * tiles + tile) * pitch;
  }
};

struct KeyMajorLaunch : BackwardLaunch {
  static constexpr int kMarkingThreads = 256;

  Listings listings;
  hopper::Packing packing;
  int run_queries;  ///< Of one block: a multiple of 32.
};

struct KeySumProblem {
  static constexpr int kThreads = 256;

  Tokens sums, result;
  int heads, keys, features;
  int blocks_per_sequence;
};

}  // namespace treadle::kernels::attention::listed
