// The backward kernel's shared memory. The host's Tiling counts the same.
#pragma once

#include "attention/hopper/listed_walks.cuh"
#include "attention/hopper/loader.cuh"
#include "attention/hopper/query_sums.cuh"
#include "attention/hopper/store.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

/// A barrier of whole warps, each of which can do other work between arriving and waiting.
class Rendezvous {
 public:
  static constexpr int kBytes = sizeof(uint64_t);
  static constexpr int kAlignment = kBytes;

  TREADLE_DEVICE explicit Rendezvous(uint32_t address) : barrier_(address) {}

  TREADLE_DEVICE void initialize(int warps) const { ptx::mbarrier_init(barrier_, warps); }

  TREADLE_DEVICE void arrive() const {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(barrier_);
    ptx::sync_warp();
  }

  TREADLE_DEVICE void wait(int parity) const { ptx::mbarrier_wait(barrier_, parity); }

 private:
  uint32_t barrier_;
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Q;
  using QuerySums = typename Config::QuerySums;
  static constexpr int kConsumerWarps = kBackwardConsumers * kWarpgroupWarps;
  static constexpr bool kHasSenders = Config::kForKeys && QuerySums::kHasSender;
  template <int kStages>
  using Pipe = Pipeline<kStages, kConsumerWarps, 1, Config::kIsLean>;
  /// Each consumer's columns of K, for dQ, are whole panels.
  using KeyBlock =
      SharedTile<T, kBackwardKeys, Config::kFeatures, widest_swizzle(QueryPart<Config>::kColumns * sizeof(T))>;
  using Keys = Staged<KeyBlock, Config::kKeyStages>;
  using Values =
      Staged<SharedTile<T, kBackwardKeys, Config::kValueFeatures>, Config::kForKeys ? Config::kValueStages : 0>;
  using Queries = Staged<SharedTile<T, Config::kQueries, Config::kFeatures>, Config::kQueryStages>;
  using Gradients = Staged<SharedTile<T, Config::kQueries, Config::kValueFeatures>, Config::kGradientStages>;
  using ScoreGradients = Staged<SharedTile<T, kBackwardKeys, Config::kQueries>, 2>;
  using RowTerms = Staged<SharedArray<float, 2 * Config::kQueries>, Config::kQueryStages>;
  using AllQuerySums = Staged<QuerySums, kBackwardConsumers>;
  using Tiles =
      Mailbox<typename Config::Walk::Tile, kConsumerWarps + (kHasSenders ? kBackwardConsumers : 0), Config::kIsLean>;

  static_assert(kBackwardConsumers * QuerySums::kBarrierBytes + Tiles::kBytes + Rendezvous::kBytes +
                    Pipe<Config::kKeyStages>::kBytes + Pipe<Config::kValueStages>::kBytes +
                    Pipe<Config::kQueryStages>::kBytes + Pipe<Config::kGradientStages>::kBytes <=
                kSmallSharedBytes);

  SharedAllocator allocator;
  Keys k = allocator.take<Keys>();
  Values v = allocator.take<Values>();
  Queries q = allocator.take<Queries>();
  Gradients d_o = allocator.take<Gradients>();
  ScoreGradients d_s = allocator.take<ScoreGradients>();
  RowTerms row_terms = allocator.take<RowTerms>();  // They arrive with Q.
  AllQuerySums query_sums = allocator.take<AllQuerySums>();
  Tiles tiles = allocator.take<Tiles>();
  Rendezvous d_s_written = allocator.take<Rendezvous>();
  Pipe<Config::kKeyStages> k_pipe = allocator.take<Pipe<Config::kKeyStages>>();
  Pipe<Config::kValueStages> v_pipe = allocator.take<Pipe<Config::kValueStages>>();
  Pipe<Config::kQueryStages> q_pipe = allocator.take<Pipe<Config::kQueryStages>>();
  Pipe<Config::kGradientStages> d_o_pipe = allocator.take<Pipe<Config::kGradientStages>>();

  TREADLE_DEVICE void initialize() const {
    for (int consumer = 0; consumer < kBackwardConsumers; ++consumer) query_sums[consumer].initialize();
    tiles.initialize();
    d_s_written.initialize(kConsumerWarps);
    k_pipe.initialize();
    v_pipe.initialize();
    q_pipe.initialize();
    d_o_pipe.initialize();
  }
};

}  // namespace treadle::kernels::attention::hopper
