// A warpgroup that holds dK and dV of 64 keys, and computes half of each step's dQ.
#pragma once

#include "attention/hopper/backward_bias.cuh"
#include "attention/hopper/backward_exchange.cuh"
#include "attention/hopper/backward_scores.cuh"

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
  using Bias = TransposedBias<typename Config::Score, Config::kQueries>;
  using Scores = Accumulator<Config::kQueries>;
  using Operand = RegisterOperand<T, Config::kQueries>;
  static constexpr bool kForKeys = Config::kForKeys;
  static constexpr bool kForValues = Config::kForValues;
  static constexpr bool kIsStaggered = Storage::kIsStaggered;
  /// dK and dV leave registers for one of P and dP at a time.
  static constexpr bool kIsCramped = kForKeys && kForValues && Config::kFeatures > 128;
  /// The next step's K Q^T follows this step's last product at once. That needs a second stage of Q.
  static constexpr bool kLooksAhead = !kIsCramped && Config::kQueryStages > 1;
  /// dV's product runs while dS is computed, if the registers hold P in both its forms.
  static constexpr bool kStartsValuesEarly = kForKeys && kForValues && Pointwise::kIsPlain && !Part::kSplitsQueries;

  /// A step draws the next one's dropout. A mask function is slower there, and an idle step would pass on what was
  /// found for itself.
  static constexpr bool kFindsRemovalsEarly =
      Config::kHasDropout && !kHasPartialBlocks<Config> && !Config::kHasIdleSteps;

  /// K stays in registers if there is room, which halves what K Q^T reads from shared memory.
  static constexpr bool kHasRoom = Pointwise::kIsPlain && !Config::kHasDropout && Config::kQueries == 64 &&
                                   Config::kFeatures == 64 && kIsSame<Tile, KeyTile> && !kHasPartialBlocks<Config>;
  static constexpr bool kHoldsKeys = kHasRoom || (!kForKeys && Config::kValueFeatures <= 128);
  static constexpr bool kHoldsValues = kHasRoom;

 public:
  TREADLE_DEVICE BackwardConsumer(const Params& params, Storage& shared, int index)
      : params_(params),
        p_(params.fixed),
        shared_(shared),
        index_(index),
        scalars_(evaluate_scalars(params.scalars)),
        query_buffer_(shared.query_buffer(index)) {}

  TREADLE_DEVICE void run() {
    while (true) {
      const Tile tile = shared_.tiles.receive();
      if (tile.steps == 0) catch_up();
      if (tile.batch < 0) break;
      d_k_ = {};
      d_v_ = {};
      if (tile.steps > 0) accumulate(tile);
      store_results(tile);
    }
    if constexpr (Config::kCopiesKeys) ptx::bulk_wait_read<0>();
    if constexpr (Config::kHasAmax) publish_amax(p_.score_gradient_amax, amax_ * ptx::abs(scalars_.score_scale));
  }

 private:
  /// The step whose dQ a consumer that is behind has yet to compute.
  enum class Owed { kNothing, kOfThisTile, kOfLastTile };

  TREADLE_DEVICE bool is_behind() const { return kIsStaggered && index_ == 0; }
  TREADLE_DEVICE bool has_queries() const { return !is_behind() || owed_ != Owed::kNothing; }

  TREADLE_DEVICE int k_stage() const { return done_.tiles % Config::kKeyStages; }
  TREADLE_DEVICE int v_stage() const { return done_.tiles % Config::kValueStages; }
  TREADLE_DEVICE int q_stage() const { return done_.steps % Config::kQueryStages; }
  TREADLE_DEVICE ScoreExchange<Config> exchange() const { return {shared_, index_, done_}; }

  template <class Pipe>
  static TREADLE_DEVICE Stage wait_for(Pipe pipe, uint32_t position) {
    pipe.skip(position);
    return pipe.wait();
  }

  template <class Block>
  TREADLE_DEVICE auto own_rows(Block block) const {
    auto rows = block.template rows<kFragmentRows>(kFragmentRows * index_);
    ptx::pin(rows.address);  // Or all its descriptors would be kept in registers.
    return rows;
  }

  TREADLE_DEVICE void accumulate(const Tile& tile) {
    wait_for(shared_.k_pipe, done_.tiles);
    if constexpr (kHoldsKeys) keys_ = load_operand(own_rows(shared_.k[k_stage()]));
    if constexpr (kLooksAhead) {
      start_scores();
      wgmma::wait<0>(scores_);
    }
    if constexpr (kForKeys) wait_for(shared_.v_pipe, done_.tiles);
    if constexpr (kHoldsValues) values_ = load_operand(own_rows(shared_.v[v_stage()]));
    Walk walk(tile);
    do {
      if constexpr (kIsCramped)
        step_in_turn(tile, walk);
      else if (kIsStaggered && Config::kHasIdleSteps && walk.step().is_empty(index_))
        step_idle(walk);
      else if constexpr (kForKeys)
        step(tile, walk);
      else
        step_for_values(tile, walk);
      walk.advance(p_, tile);
      ++done_.steps;
    } while (!walk.is_done());
    exchange().end_tile();
    if (!is_behind()) shared_.k_pipe.release(k_stage());
    ++done_.tiles;
  }

  TREADLE_DEVICE void start_scores(int steps_ahead = 0) {
    const auto q = shared_.q[wait_for(shared_.q_pipe, done_.steps + steps_ahead)];
    scores_ = {};  // The product ignores the old values, but would keep their registers occupied.
    if constexpr (kHoldsKeys)
      wgmma::multiply(scores_, keys_, q);
    else
      wgmma::multiply(scores_, own_rows(shared_.k[k_stage()]), q);
  }

  TREADLE_DEVICE Pointwise bare_pointwise(const Tile& tile, const Walk& walk) const {
    int first_key = tile.first_key + kFragmentRows * index_;
    ptx::pin(first_key);  // Or what the masks and functions derive from it is kept.
    return {params_, scalars_, tile, walk, first_key, shared_.row_terms[q_stage()]};
  }

  TREADLE_DEVICE Pointwise pointwise_of(const Tile& tile, const Walk& walk) {
    Pointwise pointwise = bare_pointwise(tile, walk);
    pointwise.take(next_removals_are_found_ ? next_removals_ : pointwise.find_removals());
    next_removals_are_found_ = false;
    return pointwise;
  }

  /// The warpgroup has nothing else to do while its last products run.
  TREADLE_DEVICE void find_next_removals(const Tile& tile, Walk walk) {
    if (!kFindsRemovalsEarly || walk.is_last()) return;
    walk.advance(p_, tile);
    next_removals_ = bare_pointwise(tile, walk).find_removals();
    if constexpr (Config::kHasDropout) next_removals_.drawn.pin();
    next_removals_are_found_ = true;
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

  /// The bias passes through the rows that the warp is about to fill with dS.
  TREADLE_DEVICE void transform(const Pointwise& pointwise, Bias& bias, Scores& gradients) {
    bias.share(exchange().own_block().template rows<kWarpRows>(kWarpRows * warp_in_warpgroup()).address);
    pointwise.transform(scores_, gradients, bias);
    ptx::sync_warp();
  }

  TREADLE_DEVICE void start_values(const Pointwise& pointwise, Operand& probabilities, int d_o_stage) {
    if constexpr (Config::kHasSoftmax || !Pointwise::kIsPlain) probabilities = pointwise.weights(scores_);
    wgmma::accumulate(d_v_, probabilities, wgmma::transposed(shared_.d_o[d_o_stage]));
  }

  TREADLE_DEVICE void step(const Tile& tile, const Walk& walk) {
    Scores gradients;
    Operand probabilities;

    const Stage d_o = wait_for(shared_.d_o_pipe, done_.steps);
    if constexpr (kHoldsValues)
      wgmma::multiply(gradients, values_, shared_.d_o[d_o]);
    else
      wgmma::multiply(gradients, own_rows(shared_.v[v_stage()]), shared_.d_o[d_o]);
    if constexpr (!kLooksAhead) {
      start_scores();
      wgmma::wait<0>(scores_);
    }
    Pointwise pointwise = pointwise_of(tile, walk);
    Bias bias(params_.score, pointwise.points());
    begin_pointwise(pointwise, probabilities);
    if constexpr (kStartsValuesEarly) start_values(pointwise, probabilities, d_o);
    wgmma::wait<kStartsValuesEarly ? 1 : 0>(gradients);
    exchange().wait_for_turn();
    if constexpr (!kForValues) shared_.d_o_pipe.release(d_o);
    if (walk.is_last()) shared_.v_pipe.release(v_stage());
    if constexpr (Pointwise::kIsPlain)
      pointwise.differentiate(scores_, gradients);
    else
      transform(pointwise, bias, gradients);

    Operand d_s = rounded(gradients);
    if constexpr (kForValues && !kStartsValuesEarly) start_values(pointwise, probabilities, d_o);
    start_keys(d_s);
    const auto release_stages = [&] {
      if constexpr (kForValues) {
        wgmma::pin(d_v_);
        wgmma::pin(probabilities);
        shared_.d_o_pipe.release(d_o);
      }
      shared_.q_pipe.release(q_stage());
    };
    if (!has_queries()) {
      wgmma::wait<0>(d_k_, d_s);
      release_stages();
      return end_step(walk);
    }

    typename Part::Sums d_q;
    start_queries(d_q);
    find_next_removals(tile, walk);
    wgmma::wait<1>(d_k_, d_s);
    release_stages();
    if (kLooksAhead && !walk.is_last()) {
      start_scores(1);
      wgmma::wait<1>(d_q);
      deliver(tile, walk, d_q);
      wgmma::wait<0>(scores_);
      owed_ = Owed::kOfThisTile;
    } else {
      wgmma::wait<0>(d_q);
      deliver(tile, walk, d_q);
      scores_ = {};
      owed_ = Owed::kOfLastTile;
    }
  }

  /// With no product in flight to hide the next K Q^T.
  TREADLE_DEVICE void end_step(const Walk& walk) {
    scores_ = {};
    owed_ = walk.is_last() ? Owed::kOfLastTile : Owed::kOfThisTile;
    if (walk.is_last()) return;
    start_scores(1);
    wgmma::wait<0>(scores_);
  }

  /// Only the other warpgroup's keys are seen. This one's dS is zero, but it still has its part of dQ to compute.
  TREADLE_DEVICE void step_idle(const Walk& walk) {
    shared_.q_pipe.release(q_stage());
    shared_.d_o_pipe.release(wait_for(shared_.d_o_pipe, done_.steps));
    if (walk.is_last()) shared_.v_pipe.release(v_stage());
    exchange().wait_for_turn();
    exchange().write(Operand{});
    exchange().publish();
    if (has_queries()) add_queries();
    end_step(walk);
  }

  /// One product after another, and dS from the rounded P.
  TREADLE_DEVICE void step_in_turn(const Tile& tile, const Walk& walk) {
    static_assert(Pointwise::kIsPlain && Config::kHasSoftmax && !Config::kHasDropout);
    start_scores();
    wgmma::wait<0>(scores_);
    const Pointwise pointwise = pointwise_of(tile, walk);
    pointwise.exponentiate(scores_);
    Operand probabilities;
    const Stage d_o = wait_for(shared_.d_o_pipe, done_.steps);
    start_values(pointwise, probabilities, d_o);
    Scores gradients;
    wgmma::multiply(gradients, own_rows(shared_.v[v_stage()]), shared_.d_o[d_o]);
    wgmma::wait<0>(gradients, d_v_, probabilities);
    shared_.d_o_pipe.release(d_o);
    if (walk.is_last()) shared_.v_pipe.release(v_stage());
#pragma unroll
    for (int i = 0; i < Scores::kRegisters; ++i)
      scores_[i] = ptx::to_float(T{uint16_t(probabilities.steps[i / 8][i / 2 % 4] >> i % 2 * 16)});
    pointwise.differentiate(scores_, gradients);
    Operand d_s = rounded(gradients);
    start_keys(d_s);
    wgmma::wait<0>(d_k_, d_s);
    shared_.q_pipe.release(q_stage());
    add_queries();
  }

  TREADLE_DEVICE void start_queries(typename Part::Sums& d_q) {
    exchange().start_queries(d_q, k_stage() ^ (is_behind() && owed_ == Owed::kOfLastTile), is_behind());
  }

  TREADLE_DEVICE void deliver(const typename Part::Sums& d_q) {
    if (is_behind() && owed_ == Owed::kOfLastTile) shared_.k_pipe.release(k_stage() ^ 1);
    query_buffer_.deliver(d_q, scalars_.score_scale);
  }

  TREADLE_DEVICE void deliver(const Tile& tile, const Walk& walk, const typename Part::Sums& d_q) {
    if constexpr (Config::kHasSenders)
      deliver(d_q);
    else
      add_query_sums<Config>(p_, tile, walk, index_, d_q);
  }

  TREADLE_DEVICE void add_queries() {
    typename Part::Sums d_q;
    start_queries(d_q);
    wgmma::wait<0>(d_q);
    deliver(d_q);
  }

  /// Where no step follows that could compute what is owed.
  TREADLE_DEVICE void catch_up() {
    if (!is_behind() || owed_ == Owed::kNothing) return;
    add_queries();
    owed_ = Owed::kNothing;
  }

  TREADLE_DEVICE Operand rounded(const Scores& gradients) {
    if constexpr (Config::kHasAmax) {
#pragma unroll
      for (int i = 0; i < Scores::kRegisters; ++i) amax_ = ptx::max(amax_, ptx::abs(gradients[i]));
    }
    return to_operand_through<T, typename Config::StoredGradient>(gradients, scalars_.gradient_scale);
  }

  TREADLE_DEVICE void start_keys(Operand& d_s) {
    exchange().write(d_s);
    wgmma::accumulate(d_k_, d_s, wgmma::transposed(shared_.q[q_stage()]));
    exchange().publish();
  }

  TREADLE_DEVICE void step_for_values(const Tile& tile, const Walk& walk) {
    Pointwise pointwise = pointwise_of(tile, walk);
    Bias bias(params_.score, pointwise.points());
    Operand probabilities;
    begin_pointwise(pointwise, probabilities);
    if constexpr (!Pointwise::kIsPlain) transform(pointwise, bias, scores_);
    shared_.q_pipe.release(q_stage());
    const Stage d_o = wait_for(shared_.d_o_pipe, done_.steps);
    start_values(pointwise, probabilities, d_o);
    if (!walk.is_last()) {
      start_scores(1);
      wgmma::wait<1>(d_v_, probabilities);
      shared_.d_o_pipe.release(d_o);
      wgmma::wait<0>(scores_);
    } else {
      wgmma::wait<0>(d_v_, probabilities);
      shared_.d_o_pipe.release(d_o);
    }
  }

  template <class Sums>
  static TREADLE_DEVICE Sums scaled(Sums sums, float scale) {
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= scale;
    return sums;
  }

  TREADLE_DEVICE void store_results(const Tile& tile) {
    using KeyStore = typename Config::KeyStore;
    using ValueStore = typename Config::ValueStore;
    const int head = p_.item_of_head.quotient(tile.head);
    const int first = tile.first_key + kFragmentRows * index_;
    if constexpr (Config::kCopiesKeys) {
      const auto d_k = to_operand<typename KeyStore::Element>(scaled(d_k_, scalars_.score_scale));
      const auto d_v = to_operand<typename ValueStore::Element>(scaled(d_v_, scalars_.kept_scale));
      Operand both;
#pragma unroll
      for (int i = 0; i < 4 * d_k.kSteps; ++i) {
        both.steps[i / 4][i % 4] = d_k.steps[i / 4][i % 4];
        both.steps[d_k.kSteps + i / 4][i % 4] = d_v.steps[i / 4][i % 4];
      }
      exchange().write(both);
      ptx::fence_proxy_async();
      ptx::sync_warp();
      const int row = kWarpRows * (warp_index() % kWarpgroupWarps);
      const auto rows = exchange().own_block().template rows<kWarpRows>(row);
      if (ptx::elect_one()) {
        RowRun(p_.d_k_map, p_.d_k, tile.batch, tile.keys)
            .store(rows.template columns<Config::kFeatures>(0), head, first + row, 0);
        RowRun(p_.d_v_map, p_.d_v, tile.batch, tile.keys)
            .store(rows.template columns<Config::kValueFeatures>(Config::kFeatures), head, first + row, 0);
        ptx::bulk_commit();
      }
      ptx::sync_warp();
    } else {
      const StagingTile staging{exchange().own_block().address};
      if constexpr (kForKeys) {
        store_tokens<KeyStore>(p_.d_k, p_.features, scaled(d_k_, scalars_.score_scale), staging,
                               row_of(p_.d_k, tile.batch, head, 0), first, tile.keys);
      }
      if constexpr (kForValues) {
        store_tokens<ValueStore>(p_.d_v, p_.value_features, scaled(d_v_, scalars_.kept_scale), staging,
                                 row_of(p_.d_v, tile.batch, head, 0), first, tile.keys);
      }
    }
  }

  const Params& params_;
  const BackwardLaunch& p_;
  Storage& shared_;
  const int index_;
  const Scalars scalars_;
  QueryBuffer<Config> query_buffer_;

  Progress done_;
  Owed owed_ = Owed::kNothing;
  RegisterOperand<T, Config::kFeatures> keys_;
  RegisterOperand<T, Config::kValueFeatures> values_;
  typename Pointwise::Removals next_removals_;
  bool next_removals_are_found_ = false;
  float amax_ = 0;
  Scores scores_{};
  Accumulator<Config::kFeatures> d_k_;
  Accumulator<Config::kValueFeatures> d_v_;
};

}  // namespace treadle::kernels::attention::hopper
