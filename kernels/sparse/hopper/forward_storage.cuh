// The forward kernel's shared memory. The host's Tiling counts the same.
#pragma once

#include "attention/hopper/loader.cuh"
#include "sparse/hopper/hand_over.cuh"
#include "sparse/hopper/sources.cuh"

namespace treadle::kernels::attention::listed {

template <class Config>
struct ForwardStorage {
  static constexpr int kConsumers = Config::kConsumers;
  using Queries = SharedTile<typename Config::Element, kFragmentRows, Config::kFeatures>;
  using QueryPipe = Pipeline<1, kWarpgroupWarps>;
  using Tiles = hopper::Mailbox<QueryTile, (1 + kConsumers) * kWarpgroupWarps>;
  using Partner = HandOver<typename Config::Element, Config::kKeys>;

  SharedAllocator allocator;
  Queries q = allocator.take<Queries>();
  KeyRing<Config, kConsumers> ring{allocator};
  Tiles tiles = allocator.take<Tiles>();
  QueryPipe q_pipe = allocator.take<QueryPipe>();
  Partner partner = allocator.take<Partner>();  // It has memory only if there are two consumers.

  TREADLE_DEVICE void initialize() const {
    ring.initialize();
    tiles.initialize();
    q_pipe.initialize(kWarpgroupThreads);
    if constexpr (kConsumers == 2) partner.initialize();
  }
};

}  // namespace treadle::kernels::attention::listed
