// A warpgroup that holds dK and dV of 64 keys, and computes half of each step's dQ.
#pragma once

#include "attention/hopper/backward_scores.cuh"
#include "attention/hopper/backward_storage.cuh"

namespace treadle::kernels::attention::hopper {

/// Scores are computed transposed, so that P^T and dS^T go from registers into dV and dK. dS^T also goes to shared
/// memory, where dQ's product reads both warpgroups' keys.
template <class Config>
class BackwardConsumer {
  using T = typename Config::Q;
  using Params = WithFunctions<BackwardLaunch, Config>;
  using Storage = BackwardStorage<Config>;
  using Walk = typename Config::Walk;
  using Tile = typename Walk::Tile;
  using Part = QueryPart<Config>;
  using Pointwise = BackwardScores<Config>;
  using Scores = Accumulator<Config::kQueries>;
  using Operand = RegisterOperand<T, Config::kQueries>;
  static constexpr bool kForKeys = Config::kForKeys;
  static constexpr bool kForValues = Config::kForValues;
  /// dK and dV leave registers for one of P and dP at a time.
  static constexpr bool kIsCramped = kForKeys && kForValues && Config::kFeatures > 128;
  /// The next step's K Q^T runs while dQ is sent off. That needs its Q while this step's is held.
  static constexpr bool kLooksAhead = kForKeys && !kIsCramped && Config::kQueryStages > 1;
  /// dV's product runs while dS is computed, if the registers hold P in both its forms.
  static constexpr bool kStartsValuesEarly = kForKeys && kForValues && Pointwise::kIsPlain && !Part::kSplitsQueries;

  /// K stays in registers if there is room, which halves what K Q^T reads from shared memory.
  static constexpr bool kHasRoom = Pointwise::kIsPlain && Config::kQueries == 64 && Config::kFeatures == 64 &&
                                   kIsSame<Walk, QueryWalk> && !kHasPartialBlocks<Config>;
  static constexpr bool kHoldsKeys = kHasRoom || (!kForKeys && Config::kValueFeatures <= 128);
  static constexpr bool kHoldsValues = kHasRoom;

 public:
  TREADLE_DEVICE BackwardConsumer(const Params& params, Storage& shared, int index)
      : params_(params),
        p_(params.fixed),
        shared_(shared),
        index_(index),
        scalars_(evaluate_scalars(params.scalars)),
        query_sums_(shared.query_sums[index]) {}

  TREADLE_DEVICE void run() {
    for (Tile tile = shared_.tiles.receive(); tile.batch >= 0; tile = shared_.tiles.receive()) {
      d_k_ = {};
      d_v_ = {};
      if (tile.steps > 0) accumulate(tile);
      if constexpr (kForKeys) store<typename Config::KeyStore>(tile, p_.d_k, p_.features, d_k_, scalars_.score_scale);
      if constexpr (kForValues)
        store<typename Config::ValueStore>(tile, p_.d_v, p_.value_features, d_v_, scalars_.kept_scale);
    }
    if constexpr (Config::kHasAmax) publish_amax(p_.score_gradient_amax, amax_ * ptx::abs(scalars_.score_scale));
  }

 private:
  template <class Block>
  TREADLE_DEVICE auto own_rows(Block block) const {
    return block.template rows<kFragmentRows>(kFragmentRows * index_);
  }

  TREADLE_DEVICE void accumulate(const Tile& tile) {
    k_stage_ = shared_.k_pipe.wait();
    if constexpr (kHoldsKeys) keys_ = load_operand(own_rows(shared_.k[k_stage_]));
    if constexpr (kLooksAhead) {
      start_scores();
      wgmma::wait<0>(scores_);
    }
    if constexpr (kForKeys) v_stage_ = shared_.v_pipe.wait();
    if constexpr (kHoldsValues) values_ = load_operand(own_rows(shared_.v[v_stage_]));
    Walk walk(tile);
    do {
      if constexpr (kIsCramped)
        step_in_turn(tile, walk);
      else if (kLooksAhead && Config::kHasIdleSteps && walk.step().is_empty(index_))
        step_idle(tile, walk);
      else if constexpr (kForKeys)
        step(tile, walk);
      else
        step_for_values(tile, walk);
      walk.advance(p_, tile);
    } while (!walk.is_done());
    shared_.k_pipe.release(k_stage_);
  }

  TREADLE_DEVICE void start_scores() {
    q_stage_ = shared_.q_pipe.wait();
    scores_ = {};  // The product ignores the old values, but would keep their registers occupied.
    if constexpr (kHoldsKeys)
      wgmma::multiply(scores_, keys_, shared_.q[q_stage_]);
    else
      wgmma::multiply(scores_, own_rows(shared_.k[k_stage_]), shared_.q[q_stage_]);
  }

  TREADLE_DEVICE Pointwise pointwise_of(const Tile& tile, const Walk& walk) const {
    int first_key = tile.first_key + kFragmentRows * index_;
    if constexpr (Config::kIsLean) ptx::pin(first_key);  // Or what the masks and functions derive from it is kept.
    return {params_, scalars_, tile, walk, first_key, shared_.row_terms[q_stage_]};
  }

  /// What needs only K Q^T.
  TREADLE_DEVICE void begin_pointwise(Pointwise& pointwise, Operand& probabilities) {
    if constexpr (!Pointwise::kIsPlain)
      pointwise.prepare();
    else if constexpr (Config::kHasSoftmax)
      pointwise.exponentiate(scores_);
    else
      pointwise.activate(scores_, probabilities);
  }

  TREADLE_DEVICE void start_values(Operand& probabilities, int d_o_stage) {
    if constexpr (Config::kHasSoftmax || !Pointwise::kIsPlain)
      probabilities = to_operand_through<T, typename Config::StoredProbability>(scores_, scalars_.probability_scale);
    wgmma::accumulate(d_v_, probabilities, wgmma::transposed(shared_.d_o[d_o_stage]));
  }

  TREADLE_DEVICE void step(const Tile& tile, const Walk& walk) {
    Scores gradients;
    Operand probabilities;

    const Stage d_o = shared_.d_o_pipe.wait();
    if constexpr (kHoldsValues)
      wgmma::multiply(gradients, values_, shared_.d_o[d_o]);
    else
      wgmma::multiply(gradients, own_rows(shared_.v[v_stage_]), shared_.d_o[d_o]);
    if constexpr (!kLooksAhead) {
      start_scores();
      wgmma::wait<0>(scores_);
    }
    Pointwise pointwise = pointwise_of(tile, walk);
    begin_pointwise(pointwise, probabilities);
    if constexpr (kStartsValuesEarly) start_values(probabilities, d_o);
    wgmma::wait<kStartsValuesEarly ? 1 : 0>(gradients);
    if constexpr (!kForValues) shared_.d_o_pipe.release(d_o);
    if (walk.is_last()) shared_.v_pipe.release(v_stage_);
    if constexpr (Pointwise::kIsPlain)
      pointwise.differentiate(scores_, gradients);
    else
      pointwise.transform(scores_, gradients);

    Operand d_s = rounded(gradients);
    if constexpr (kForValues && !kStartsValuesEarly) start_values(probabilities, d_o);
    start_keys(d_s);
    typename Part::Sums d_q;
    start_queries(d_q);
    wgmma::wait<1>(d_k_, d_s);
    if constexpr (kForValues) {
      wgmma::pin(d_v_);
      wgmma::pin(probabilities);
      shared_.d_o_pipe.release(d_o);
    }
    shared_.q_pipe.release(q_stage_);

    if (kLooksAhead && !walk.is_last()) {
      start_scores();
      wgmma::wait<1>(d_q);
      deliver(tile, walk, d_q);
      wgmma::wait<0>(scores_);
    } else {
      wgmma::wait<0>(d_q);
      deliver(tile, walk, d_q);
      scores_ = {};
    }
  }

  /// Only the other warpgroup's keys are kept. This one's dS is zero, but it still has its part of dQ to compute.
  TREADLE_DEVICE void step_idle(const Tile& tile, const Walk& walk) {
    store_from_one_address(own_rows(shared_.d_s[d_s_stage_]), Operand{});
    ptx::fence_proxy_async();
    shared_.d_s_written.arrive();
    shared_.q_pipe.release(q_stage_);
    shared_.d_o_pipe.release(shared_.d_o_pipe.wait());
    if (walk.is_last()) {
      shared_.v_pipe.release(v_stage_);
      scores_ = {};
    } else {
      start_scores();
      wgmma::wait<0>(scores_);
    }
    typename Part::Sums d_q;
    start_queries(d_q);
    wgmma::wait<0>(d_q);
    deliver(tile, walk, d_q);
  }

  /// One product after another, and dS from the rounded P.
  TREADLE_DEVICE void step_in_turn(const Tile& tile, const Walk& walk) {
    static_assert(Pointwise::kIsPlain && Config::kHasSoftmax);
    start_scores();
    wgmma::wait<0>(scores_);
    const Pointwise pointwise = pointwise_of(tile, walk);
    pointwise.exponentiate(scores_);
    Operand probabilities;
    const Stage d_o = shared_.d_o_pipe.wait();
    start_values(probabilities, d_o);
    Scores gradients;
    wgmma::multiply(gradients, own_rows(shared_.v[v_stage_]), shared_.d_o[d_o]);
    wgmma::wait<0>(gradients, d_v_, probabilities);
    shared_.d_o_pipe.release(d_o);
    if (walk.is_last()) shared_.v_pipe.release(v_stage_);
#pragma unroll
    for (int i = 0; i < Scores::kRegisters; ++i)
      scores_[i] = ptx::to_float(T{uint16_t(probabilities.steps[i / 8][i / 2 % 4] >> i % 2 * 16)});
    pointwise.differentiate(scores_, gradients);
    Operand d_s = rounded(gradients);
    start_keys(d_s);
    wgmma::wait<0>(d_k_, d_s);
    shared_.q_pipe.release(q_stage_);
    typename Part::Sums d_q;
    start_queries(d_q);
    wgmma::wait<0>(d_q);
    deliver(tile, walk, d_q);
  }

  TREADLE_DEVICE void deliver(const Tile& tile, const Walk& walk, typename Part::Sums& d_q) {
    if constexpr (kForKeys && Config::kFinishesQueries) {
      if (walk.template has_last_turn<Config::kQueries>(p_, tile)) {
        if (walk.template turn<Config::kQueries>(p_, tile) > 0) query_sums_.add_earlier_to(d_q);
#pragma unroll
        for (int i = 0; i < d_q.kRegisters; ++i) d_q[i] *= scalars_.score_scale;
        return Part::store(p_, tile.batch, walk.head, walk.block * Config::kQueries,
                           stored_rows(p_.d_q, p_.queries, tile.queries), index_, d_q, staging());
      }
    }
    query_sums_.add(p_, tile, walk, index_, d_q);
  }

  TREADLE_DEVICE Operand rounded(const Scores& gradients) {
    if constexpr (Config::kHasAmax) {
#pragma unroll
      for (int i = 0; i < Scores::kRegisters; ++i) amax_ = ptx::max(amax_, ptx::abs(gradients[i]));
    }
    return to_operand_through<T, typename Config::StoredGradient>(gradients, scalars_.gradient_scale);
  }

  /// As store_fragment, for which the compiler keeps an address for each step of a panel throughout the kernel.
  template <class Block>
  static TREADLE_DEVICE void store_from_one_address(Block block, const Operand& values) {
    constexpr int kStepBytes = 32;
    constexpr int kPanelSteps = Block::kSwizzle / kStepBytes;
    uint32_t address = kernels::detail::step_address(block, 0);
    ptx::pin(address);
#pragma unroll
    for (int step = 0; step < Operand::kSteps; ++step) {
      ptx::store_matrices((address ^ step % kPanelSteps * kStepBytes) + step / kPanelSteps * Block::kPanelBytes,
                          values.steps[step]);
    }
  }

  TREADLE_DEVICE void start_keys(Operand& d_s) {
    if constexpr (Config::kIsLean)
      store_from_one_address(own_rows(shared_.d_s[d_s_stage_]), d_s);
    else
      store_fragment(own_rows(shared_.d_s[d_s_stage_]), d_s);
    wgmma::accumulate(d_k_, d_s, wgmma::transposed(shared_.q[q_stage_]));
    ptx::fence_proxy_async();
    shared_.d_s_written.arrive();
  }

  TREADLE_DEVICE void start_queries(typename Part::Sums& d_q) {
    const auto d_s = shared_.d_s[d_s_stage_];
    const auto k = shared_.k[k_stage_];
    shared_.d_s_written.wait(d_s_stage_);
    d_s_stage_ ^= 1;
    if constexpr (Part::kSplitsQueries) {
      wgmma::multiply(d_q, wgmma::transposed(d_s.template columns<kFragmentRows>(kFragmentRows * index_)),
                      wgmma::transposed(k));
    } else {
      wgmma::multiply(d_q, wgmma::transposed(d_s),
                      wgmma::transposed(k.template columns<Part::kColumns>(Part::kColumns * index_)));
    }
  }

  TREADLE_DEVICE void step_for_values(const Tile& tile, const Walk& walk) {
    start_scores();
    wgmma::wait<0>(scores_);
    Pointwise pointwise = pointwise_of(tile, walk);
    Operand probabilities;
    begin_pointwise(pointwise, probabilities);
    if constexpr (!Pointwise::kIsPlain) pointwise.transform(scores_, scores_);
    shared_.q_pipe.release(q_stage_);
    const Stage d_o = shared_.d_o_pipe.wait();
    start_values(probabilities, d_o);
    wgmma::wait<0>(d_v_, probabilities);
    shared_.d_o_pipe.release(d_o);
  }

  /// Results pass through the stage of dS that the last step did not use.
  TREADLE_DEVICE StagingTile staging() const { return {own_rows(shared_.d_s[d_s_stage_]).address}; }

  template <class Store, class Sums>
  TREADLE_DEVICE void store(const Tile& tile, const Tokens& tensor, int features, Sums& sums, float scale) {
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= scale;
    const int head = tile.head / p_.heads_per_item;
    store_tokens<Store>(tensor, features, sums, staging(), row_of(tensor, tile.batch, head, 0),
                        tile.first_key + kFragmentRows * index_, tile.keys);
  }

  const Params& params_;
  const BackwardLaunch& p_;
  Storage& shared_;
  const int index_;
  const Scalars scalars_;
  typename Config::QuerySums query_sums_;

  int k_stage_ = 0, v_stage_ = 0, q_stage_ = 0, d_s_stage_ = 0;
  RegisterOperand<T, Config::kFeatures> keys_;
  RegisterOperand<T, Config::kValueFeatures> values_;
  float amax_ = 0;
  Scores scores_{};
  Accumulator<Config::kFeatures> d_k_;
  Accumulator<Config::kValueFeatures> d_v_;
};

}  // namespace treadle::kernels::attention::hopper
