// The forward kernel's shared memory. The host's Tiling counts the same.
#pragma once

#include "attention/hopper/bias.cuh"
#include "attention/hopper/block_lists.cuh"
#include "attention/hopper/loader.cuh"
#include "attention/hopper/store.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
struct ForwardStorage {
  static constexpr int kConsumers = Config::kRows / kFragmentRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  using Queries = Staged<SharedTile<typename Config::Q, Config::kRows, Config::kFeatures>, Config::kQueryStages>;
  using Keys = Staged<SharedTile<typename Config::K, Config::kKeys, Config::kFeatures>, Config::kStages>;
  using Values = Staged<SharedTile<typename Config::V, Config::kKeys, Config::kValueFeatures>, Config::kStages>;
  using Staging = Staged<StagingTile, kConsumers>;
  using Bias = Staged<BiasBlock<Config::kKeys>, Config::kHasBias ? kConsumers : 0>;
  using QueryPipe = Pipeline<Config::kQueryStages, kConsumerWarps>;
  using KeyPipe = Pipeline<Config::kStages, kConsumerWarps>;
  using Tiles = Mailbox<QueryTile, kConsumerWarps + 2>;  // The loaders of Q and V read it too.

  static_assert(Tiles::kBytes + QueryPipe::kBytes + 2 * KeyPipe::kBytes <= kSmallSharedBytes);

  SharedAllocator allocator;
  Queries q = allocator.take<Queries>();
  Keys k = allocator.take<Keys>();
  Values v = allocator.take<Values>();
  Staging staging = allocator.take<Staging>();
  Bias bias = allocator.take<Bias>();
  Tiles tiles = allocator.take<Tiles>();
  QueryPipe q_pipe = allocator.take<QueryPipe>();
  KeyPipe k_pipe = allocator.take<KeyPipe>();
  KeyPipe v_pipe = allocator.take<KeyPipe>();

  TREADLE_DEVICE void initialize() const {
    tiles.initialize();
    q_pipe.initialize();
    k_pipe.initialize();
    v_pipe.initialize();
  }
};

}  // namespace treadle::kernels::attention::hopper
