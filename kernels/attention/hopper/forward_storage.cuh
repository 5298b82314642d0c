// The forward kernel's shared memory. The host's Tiling counts the same.
#pragma once

#include "attention/hopper/bias.cuh"
#include "attention/hopper/listed_walks.cuh"
#include "attention/hopper/loader.cuh"
#include "attention/hopper/store.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
struct ForwardStorage {
  static constexpr int kConsumers = Config::kRows / kFragmentRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  using Queries = Staged<SharedTile<typename Config::Q, Config::kRows, Config::kFeatures>, Config::kQueryStages>;
  static constexpr bool kWidensKeys = !kIsSame<typename Config::StoredK, typename Config::K>;
  static constexpr bool kWidensValues = !kIsSame<typename Config::StoredV, typename Config::V>;
  static constexpr bool kWidens = kWidensKeys || kWidensValues;
  static constexpr int kKeyStages = kWidensKeys ? Config::kWideStages : Config::kStages;
  static constexpr int kValueStages = kWidensValues ? Config::kWideStages : Config::kStages;
  template <class T, int kFeatures, int kStages>
  using Blocks = Staged<SharedTile<T, Config::kKeys, kFeatures>, kStages>;
  using Keys = Blocks<typename Config::K, Config::kFeatures, kKeyStages>;
  using Values = Blocks<typename Config::V, Config::kValueFeatures, kValueStages>;
  using NarrowKeys = Blocks<typename Config::StoredK, Config::kFeatures, kWidensKeys ? Config::kStages : 0>;
  using NarrowValues = Blocks<typename Config::StoredV, Config::kValueFeatures, kWidensValues ? Config::kStages : 0>;
  using Staging = Staged<StagingTile, Config::kHasStorer ? 0 : kConsumers>;
  /// What the storing warp takes over from each consumer.
  static constexpr int kOutputs = Config::kHasStorer ? kConsumers : 0;
  using Output = SharedTile<Conditional<Config::kHasStorer, typename Config::OutputStore::Element, Float16>,
                            kFragmentRows, Config::kValueFeatures>;
  using Outputs = Staged<Output, kOutputs>;
  using Totals = Staged<SharedArray<RowSoftmax, kFragmentRows>, kOutputs>;
  using OutputPipe = Pipeline<1, 1>;
  using OutputPipes = Staged<OutputPipe, kOutputs>;
  using Bias = Staged<BiasBlock<Config::kKeys>, Config::kHasBias ? kConsumers : 0>;
  using QueryPipe = Pipeline<Config::kQueryStages, kConsumerWarps>;
  using KeyPipe = Pipeline<kKeyStages, kConsumerWarps>;
  using ValuePipe = Pipeline<kValueStages, kConsumerWarps>;
  using NarrowKeyPipe = Pipeline<kWidensKeys ? Config::kStages : 0, kWarpgroupWarps>;
  using NarrowValuePipe = Pipeline<kWidensValues ? Config::kStages : 0, kWarpgroupWarps>;
  /// The loader of K tells when the next tile is to be claimed.
  using ClaimPipe = Pipeline<1, 1>;
  /// Two other warps read it too.
  using Tiles = Mailbox<QueryTile, kConsumerWarps + 2 + (kWidens ? kWarpgroupWarps : 0)>;

  static_assert(Tiles::kBytes + QueryPipe::kBytes + KeyPipe::kBytes + ValuePipe::kBytes + NarrowKeyPipe::kBytes +
                    NarrowValuePipe::kBytes + ClaimPipe::kBytes + OutputPipes::kBytes <=
                kSmallSharedBytes);

  SharedAllocator allocator;
  Queries q = allocator.take<Queries>();
  Keys k = allocator.take<Keys>();
  Values v = allocator.take<Values>();
  Staging staging = allocator.take<Staging>();
  Outputs outputs = allocator.take<Outputs>();
  Bias bias = allocator.take<Bias>();
  NarrowKeys narrow_k = allocator.take<NarrowKeys>();
  NarrowValues narrow_v = allocator.take<NarrowValues>();
  Totals totals = allocator.take<Totals>();
  OutputPipes output_pipes = allocator.take<OutputPipes>();
  Tiles tiles = allocator.take<Tiles>();
  QueryPipe q_pipe = allocator.take<QueryPipe>();
  KeyPipe k_pipe = allocator.take<KeyPipe>();
  ValuePipe v_pipe = allocator.take<ValuePipe>();
  NarrowKeyPipe narrow_k_pipe = allocator.take<NarrowKeyPipe>();
  NarrowValuePipe narrow_v_pipe = allocator.take<NarrowValuePipe>();
  ClaimPipe claims = allocator.take<ClaimPipe>();

  TREADLE_DEVICE void initialize() const {
    tiles.initialize();
    q_pipe.initialize();
    k_pipe.initialize(kWidensKeys ? kWarpgroupWarps : 1);
    v_pipe.initialize(kWidensValues ? kWarpgroupWarps : 1);
    narrow_k_pipe.initialize();
    narrow_v_pipe.initialize();
    claims.initialize();
    for (int consumer = 0; consumer < kOutputs; ++consumer) output_pipes[consumer].initialize(kWarpgroupWarps);
  }
};

}  // namespace treadle::kernels::attention::hopper
