// The backward kernel's shared memory. The host's Tiling counts the same.
#pragma once

#include "attention/hopper/listed_walks.cuh"
#include "attention/hopper/query_senders.cuh"
#include "attention/hopper/turn_tickets.cuh"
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
  static constexpr int kConsumerWarps = kBackwardConsumers * kWarpgroupWarps;
  static constexpr int kSenders = Config::kHasSenders ? kBackwardConsumers : 0;
  static constexpr bool kPassesTurns = Config::kHasSenders && Config::kIsOrdered;
  /// The consumers run half a step apart, which needs a second stage of what they share.
  static constexpr bool kIsStaggered =
      Config::kHasSenders && Config::kKeyStages > 1 && Config::kQueryStages > 1 && Config::kGradientStages > 1;
  template <int kStages>
  using Pipe = Pipeline<kStages, kConsumerWarps, 1, true>;
  /// Each consumer's columns of K, for dQ, are whole panels.
  using KeyBlock =
      SharedTile<T, kBackwardKeys, Config::kFeatures, widest_swizzle(QueryPart<Config>::kColumns * sizeof(T))>;
  using Keys = Staged<KeyBlock, Config::kKeyStages>;
  using Values =
      Staged<SharedTile<T, kBackwardKeys, Config::kValueFeatures>, Config::kForKeys ? Config::kValueStages : 0>;
  using Queries = Staged<SharedTile<T, Config::kQueries, Config::kFeatures>, Config::kQueryStages>;
  using Gradients = Staged<SharedTile<T, Config::kQueries, Config::kValueFeatures>, Config::kGradientStages>;
  using ScoreGradients = Staged<SharedTile<T, kBackwardKeys, Config::kQueries>, 2>;
  using QueryQuads = Staged<typename QueryBuffer<Config>::Quads, kSenders>;
  using RowTerms = Staged<SharedArray<float, 2 * Config::kQueries>, Config::kQueryStages>;
  using Tiles = Mailbox<typename Config::Walk::Tile, kConsumerWarps + kSenders + kPassesTurns, true>;
  using Deliveries = Staged<SharedArray<Delivery, 1>, kSenders>;
  using QueryPipes = Staged<typename QueryBuffer<Config>::Pipe, kSenders>;
  using Tickets = TurnTickets<kBackwardConsumers + 1>;
  using Written = Staged<Rendezvous, kBackwardConsumers>;

  static_assert(Tiles::kBytes + Deliveries::kBytes + QueryPipes::kBytes + SentPipe::kBytes + Written::kBytes +
                    Tickets::kBytes + Pipe<Config::kKeyStages>::kBytes + Pipe<Config::kValueStages>::kBytes +
                    Pipe<Config::kQueryStages>::kBytes + Pipe<Config::kGradientStages>::kBytes <=
                kBackwardSmallBytes);

  SharedAllocator allocator;
  Keys k = allocator.take<Keys>();
  Values v = allocator.take<Values>();
  Queries q = allocator.take<Queries>();
  Gradients d_o = allocator.take<Gradients>();
  ScoreGradients d_s = allocator.take<ScoreGradients>();
  QueryQuads query_quads = allocator.take<QueryQuads>();  // As aligned as the tiles, since it holds tiles too.
  RowTerms row_terms = allocator.take<RowTerms>();        // They arrive with Q.
  Tiles tiles = allocator.take<Tiles>();
  Deliveries deliveries = allocator.take<Deliveries>();
  QueryPipes query_pipes = allocator.take<QueryPipes>();
  SentPipe sent = allocator.take<SentPipe>();
  Tickets tickets = allocator.take<Tickets>();
  /// For dS. Staggered consumers arrive at one each, and others both at the first.
  Written written = allocator.take<Written>();
  Pipe<Config::kKeyStages> k_pipe = allocator.take<Pipe<Config::kKeyStages>>();
  Pipe<Config::kValueStages> v_pipe = allocator.take<Pipe<Config::kValueStages>>();
  Pipe<Config::kQueryStages> q_pipe = allocator.take<Pipe<Config::kQueryStages>>();
  Pipe<Config::kGradientStages> d_o_pipe = allocator.take<Pipe<Config::kGradientStages>>();

  TREADLE_DEVICE QueryBuffer<Config> query_buffer(int consumer) const {
    return {query_quads[consumer], query_pipes[consumer], deliveries[consumer]};
  }

  TREADLE_DEVICE void initialize() const {
    for (int consumer = 0; consumer < kBackwardConsumers; ++consumer) {
      if constexpr (Config::kHasSenders) query_pipes[consumer].initialize();
      written[consumer].initialize(kIsStaggered ? kWarpgroupWarps : kConsumerWarps);
    }
    tiles.initialize();
    if constexpr (Config::kChoosesOrder) tickets.initialize();
    sent.initialize(kBackwardConsumers);
    k_pipe.initialize();
    v_pipe.initialize();
    q_pipe.initialize();
    d_o_pipe.initialize();
  }
};

}  // namespace treadle::kernels::attention::hopper
