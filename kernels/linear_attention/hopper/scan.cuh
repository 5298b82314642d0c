// Walks along sequences, a chunk at a time. A block has one head of one sequence, and a warpgroup for each of kSlices
// slices of its state. One more warpgroup feeds those: it loads the chunks' records or, if kSolves, makes them itself,
// so that nothing but the inputs and the outputs touches global memory.
//
// If kIsForGradients, half the blocks walk forwards and half in reverse, since neither walk needs the other. The blocks
// of a cluster have slices of one state, and keep in step, so that what they all load comes from memory only once.
#pragma once

#include "linear_attention/hopper/solver.cuh"
#include "linear_attention/hopper/state.cuh"

namespace treadle::kernels::linear::hopper {

template <class Config>
class Scan {
 public:
  using Params = ScanProblem;
  static constexpr int kThreads = (1 + Config::kSlices) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) {
    Scan scan(p);
    if (warp_index() == 0 && ptx::elect_one()) {
      scan.loads_.initialize();
      scan.solved_.initialize(kWarpgroupThreads);
    }
    publish_barriers<Config::kClusterSize>();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      if constexpr (kSlices > 1) ptx::shrink_registers<kFeederRegisters>();
      scan.locate();
      scan.feed();
    } else {
      if constexpr (kSlices > 1) ptx::grow_registers<(504 - kFeederRegisters) / 2>();
      scan.locate();
      if (scan.is_reversed_)
        scan.template walk<Config::kIsForGradients>(warpgroup - 1);
      else
        scan.template walk<false>(warpgroup - 1);
    }
  }

 private:
  using T = typename Config::T;
  using Loaded = LoadedChunk<Config>;
  using KeyTile = typename Loaded::KeyTile;
  using ValueTile = typename Loaded::ValueTile;
  using Ring = Pipeline<Config::kStages, Config::kSlices * kWarpgroupWarps, Config::kClusterSize>;
  static constexpr int kSlices = Config::kSlices, kStages = Config::kStages;
  static constexpr int kFeederRegisters = Config::kSolves ? 120 : 40;
  static constexpr int kKeyStages = Config::kDecaysColumns ? 0 : kStages;

  TREADLE_DEVICE explicit Scan(const Params& p) : p_(p) {}

  /// Each role does this for itself, as what it took over from before it had its registers would be spilled.
  TREADLE_DEVICE void locate() {
    const int parts = ceil_div(p_.rows, kSlices * kSlice);
    const int walk = ptx::block_index() / parts, state = walk / (1 + Config::kIsForGradients);
    first_row_ = ptx::block_index() % parts * kSlices * kSlice;
    is_reversed_ = Config::kIsForGradients && walk % 2 == 1;
    head_ = state % p_.heads;
    sequence_ = state / p_.heads;
    span_ = span_of(p_.sequences, sequence_);
  }

  TREADLE_DEVICE int chunks() const { return ceil_div(span_.length, kChunkTokens); }
  TREADLE_DEVICE Chunk chunk_at(int position) const {
    const int index = is_reversed_ ? chunks() - 1 - position : position;
    return {span_, index, PackedRuns{kChunkTokens}.first_slot(sequence_, span_.start) + index};
  }

  TREADLE_DEVICE void feed() {
    const Pass& pass = is_reversed_ ? p_.reverse : p_.forward;
    if constexpr (Config::kSolves) {
      solve_chunks();
    } else if (warp_index() == 0) {
      for (int position = 0; position < chunks(); ++position) load(loads_, pass, chunk_at(position));
      if constexpr (Config::kClusterSize > 1) loads_.drain();
    }
    clear_unused_tokens<T, kWarpgroupThreads>(p_.sequences,
                                              Config::kIsForGradients ? p_.reverse.result : p_.forward.result);
  }

  /// While one chunk is solved, the next is on its way and the one before is with the other warpgroups.
  TREADLE_DEVICE void solve_chunks() {
    static_assert(kStages >= 3 && !Config::kDecaysColumns && !Config::kIsForGradients);
    Solver<Config> solver(shared_, float(p_.scale));
    Ring requests = loads_;
    const auto request = [&](int position) {
      if (warp_index() == 0 && position < chunks()) load(requests, p_.forward, chunk_at(position));
      return Gates::fetch<Config>(p_, chunk_at(position), head_);
    };
    Gates gates = request(0);
    for (int position = 0; position < chunks(); ++position) {
      const Gates next = request(position + 1);
      const int stage = loads_.wait();
      solver.multiply(q_[stage], k_[stage]);
      const Stage record = solved_.acquire();
      solver.solve(gates, records_[stage], ToShared{});
      ptx::fence_proxy_async();
      solved_.commit(record);
      gates = next;
    }
  }

  /// A whole warp calls this.
  TREADLE_DEVICE void load(Ring& ring, const Pass& pass, const Chunk& chunk) const {
    const Stage stage = ring.acquire();
    if (!ptx::elect_one()) return;
    ptx::fence_proxy_async();  // For the results in the stage. In their writers it would wait for global stores too.
    const bool reads = !Config::kIsForGradients || is_reversed_;
    const bool needs_keys = !Config::kDecaysColumns, needs_queries = needs_keys && reads;
    const int record_bytes = Config::kSolves ? 0 : reads ? Record<Config>::kBytes : Record<Config>::kKeyBytes;
    ptx::mbarrier_arrive_expect_bytes(
        stage.full, (needs_keys + needs_queries) * KeyTile::kBytes + kSlices * ValueTile::kBytes + record_bytes);
    if (needs_keys) load_chunk(k_[stage], p_.keys, chunk, head_, stage.full);
    if (needs_queries) load_chunk(q_[stage], p_.queries, chunk, head_, stage.full);
    load_chunk(values_[stage], pass.values, chunk, head_, stage.full, first_row_, ptx::CacheHint::kEvictFirst);
    if constexpr (!Config::kSolves)
      ptx::bulk_load(records_[stage].address, p_.records + chunk.entry(p_, head_) * Record<Config>::kBytes,
                     record_bytes, stage.full);
  }

  template <bool kIsReversed>
  TREADLE_DEVICE void walk(int slice) {
    using First = Conditional<kIsReversed, typename Config::FinalGradient, typename Config::InitialState>;
    using Last = Conditional<kIsReversed, typename Config::InitialGradient, typename Config::FinalState>;
    const Pass& pass = kIsReversed ? p_.reverse : p_.forward;
    const int first_row = first_row_ + slice * kSlice;
    const Tokens& skip = p_.skip;
    StateSlice<Config> state(!Config::kErases && skip.data ? load_element<float>(skip.data, head_ * skip.head_stride)
                                                           : 0);
    state.template load<First>(pass.first_state, place_of(p_, sequence_, head_, first_row));

    for (int position = 0; position < chunks(); ++position) {
      const Chunk chunk = chunk_at(position);
      const int stage = loads_.wait();
      if constexpr (Config::kSolves) solved_.wait();
      const Loaded loaded{q_[stage], k_[stage], values_[stage].template columns<kSlice>(slice * kSlice),
                          records_[stage]};
      // A warp's results take the place of the values that only it has read.
      const auto emit = [&](const RegisterOperand<T, kChunkTokens>& result) {
        store_fragment_transposed(loaded.values, result);
        sync_warpgroup(Solver<Config>::kBarrier + 1 + slice);
        store_chunk(loaded.values, pass.result, chunk, head_, first_row);
      };
      const auto keep = [&](const RegisterOperand<T, Config::kColumns>& rounded) {
        const int64_t index = chunk.entry(p_, head_) * ceil_div(p_.rows, kSlice) + first_row / kSlice;
        store_plain(ToGlobal{pass.chunk_states + index * KeyTile::kBytes}, PlainTile<T, Config::kColumns>{0}, rounded);
      };
      if constexpr (kIsReversed)
        state.retreat(loaded, keep, emit);
      else if constexpr (Config::kIsForGradients)
        state.advance(loaded, keep, emit);
      else
        state.attend(loaded, emit);
      if constexpr (Config::kSolves) solved_.release(stage);
      loads_.release(stage);
    }
    state.template store<Last>(pass.last_state, place_of(p_, sequence_, head_, first_row));
  }

  const Params& p_;
  bool is_reversed_;
  int sequence_, head_, first_row_;
  Span span_;

  SharedAllocator shared_;
  Staged<KeyTile, kKeyStages> q_ = shared_.take<Staged<KeyTile, kKeyStages>>();
  Staged<KeyTile, kKeyStages> k_ = shared_.take<Staged<KeyTile, kKeyStages>>();
  using Values = Staged<SharedTile<T, kChunkTokens, kSlices * kSlice>, kStages>;
  Values values_ = shared_.take<Values>();
  Staged<Record<Config>, kStages> records_ = shared_.take<Staged<Record<Config>, kStages>>();
  Ring loads_ = shared_.take<Ring>();
  Ring solved_ = shared_.take<Ring>();
};

}  // namespace treadle::kernels::linear::hopper
