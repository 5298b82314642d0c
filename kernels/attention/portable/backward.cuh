// The gradients of attention on the tensor cores of any GPU from Ampere on. A block has one tile of keys, and each warp
// holds dK and dV of 16 of them. Scores are computed transposed, so that P^T and dS^T go from registers into dV and dK.
// dS^T also goes to shared memory, from which the warps share out dQ's product.
//
// Config is that of hopper/backward.cuh, with kKeys.
#pragma once

#include "attention/hopper/backward.cuh"
#include "attention/portable/query_sums.cuh"

namespace treadle::kernels::attention::portable {

template <class Config>
class Backward {
  using T = typename Config::Q;
  using Part = QueryPart<Config>;
  using Walk = typename Config::Walk;
  using Tile = typename Walk::Tile;
  using Pointwise = BackwardScores<Config>;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys, kStages = Config::kQueryStages;
  static constexpr bool kForKeys = Config::kForKeys, kForValues = Config::kForValues;
  using Scores = Accumulator<kQueries>;
  using Operand = RegisterOperand<T, kQueries>;

 public:
  using Params = WithFunctions<BackwardLaunch, Config>;
  static constexpr int kThreads = Part::kThreads;
  static constexpr int kBlocksPerSm = 1;

  /// The hardware starts blocks in their order, so one that waits for its turn at dQ waits for one that is running.
  static TREADLE_DEVICE void run(const Params& params) {
    const BackwardLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    ItemQueue queue;
    const Tile tile = uniform_copy(Walk::prepare(p, next_key_tile<kQueries, kKeys>(p, queue, p.order)));
    if (tile.batch >= 0) Backward(params, tile).compute();
    if (warp_index() == 0) hopper::Backward<Config>::write_padding(p);
  }

 private:
  TREADLE_DEVICE Backward(const Params& params, const Tile& tile)
      : params_(params), p_(params.fixed), tile_(tile), scalars_(evaluate_scalars(params.scalars)) {}

  static TREADLE_DEVICE int own_keys() { return Part::warp() * kWarpRows; }
  TREADLE_DEVICE int warpgroup_key() const {
    return tile_.first_key + mma::fresh_thread_index() / kWarpgroupThreads * kFragmentRows;
  }

  TREADLE_DEVICE void compute() {
    if (tile_.steps > 0) accumulate();
    if constexpr (kForKeys) store<typename Config::KeyStore>(p_.d_k, p_.features, d_k_, scalars_.score_scale);
    if constexpr (kForValues) store<typename Config::ValueStore>(p_.d_v, p_.value_features, d_v_, scalars_.kept_scale);
    if constexpr (Config::kHasAmax) publish_amax(p_.score_gradient_amax, amax_ * ptx::abs(scalars_.score_scale));
  }

  /// With one stage, the next queries arrive during dQ's product.
  TREADLE_DEVICE void accumulate() {
    copy_keys(k_, p_.k, p_.features);
    if constexpr (kForKeys) copy_keys(v_, p_.v, p_.value_features);
    Walk walk(tile_);
    copy_queries(walk, 0);
#pragma unroll 1
    for (int stage = 0; !walk.is_done(); stage = (stage + 1) % kStages, walk.advance(p_, tile_)) {
      wait_for_all_copies();  // And nobody reads the last step's tiles any more.
      if constexpr (kStages > 1) copy_next_queries(walk, (stage + 1) % kStages);
      add_to_keys(walk, stage);
      if constexpr (kForKeys || kStages == 1) ptx::sync_block();
      if constexpr (kStages == 1) copy_next_queries(walk, 0);
      if constexpr (kForKeys) add_to_queries(walk);
    }
  }

  TREADLE_DEVICE void copy_next_queries(Walk walk, int stage) const {
    if (walk.is_last()) return;
    walk.advance(p_, tile_);
    copy_queries(walk, stage);
  }

  template <class Block>
  TREADLE_DEVICE void copy_keys(Block block, const KeyTokens& tensor, int features) const {
    copy_into<kThreads>(block, tensor, features)
        .from_run(row_of(tensor, tile_.batch, tile_.head / tensor.group, 0), tile_.first_key, tile_.keys);
  }

  TREADLE_DEVICE void copy_queries(const Walk& walk, int stage) const {
    const auto copy = [&](auto block, const Tokens& tensor, int features) {
      copy_into<kThreads>(block, tensor, features)
          .from_run(row_of(tensor, tile_.batch, walk.head, 0), walk.block * kQueries, tile_.queries);
    };
    copy(q_[stage], p_.q, p_.features);
    copy(d_o_[stage], p_.d_o, p_.value_features);
    if (const int term = 4 * mma::fresh_thread_index(); term < 2 * kQueries)
      ptx::copy_async<16>(row_terms_[stage].address_of(term),
                          p_.row_terms + walk.entry(p_, tile_) * (2 * kQueries) + term);
    ptx::copy_async_commit();
  }

  template <class Keys, class Queries>
  static TREADLE_DEVICE Scores products(Keys keys, Queries queries) {
    Scores sums{};
    mma::accumulate(sums, mma::lines_from(mma::plain(keys), own_keys()), mma::plain(queries));
    return sums;
  }

  template <class Sums, class Queries>
  static TREADLE_DEVICE void add_weighted(Sums& sums, const Operand& weights, Queries queries) {
    mma::accumulate(sums, [&](int, int step) { return mma::fragment_of(weights, step); }, mma::transposed(queries));
  }

  TREADLE_DEVICE void add_to_keys(const Walk& walk, int stage) {
    Pointwise pointwise(params_, scalars_, tile_, walk, warpgroup_key(), row_terms_[stage]);
    pointwise.take(pointwise.find_removals());
    Scores scores = products(k_, q_[stage]);
    Scores gradients;
    Operand probabilities;
    if constexpr (!Pointwise::kIsPlain) {
      if constexpr (kForKeys) gradients = products(v_, d_o_[stage]);
      pointwise.prepare();
      pointwise.transform(scores, gradients);
    } else if constexpr (Config::kHasSoftmax) {
      pointwise.exponentiate(scores);
    } else {
      pointwise.activate(scores, probabilities);
    }
    if constexpr (Config::kHasSoftmax || !Pointwise::kIsPlain) probabilities = pointwise.weights(scores);
    if constexpr (kForValues) add_weighted(d_v_, probabilities, d_o_[stage]);
    if constexpr (kForKeys) {
      if constexpr (Pointwise::kIsPlain) {
        gradients = products(v_, d_o_[stage]);
        pointwise.differentiate(scores, gradients);
      }
#pragma unroll
      for (int i = 0; Config::kHasAmax && i < Scores::kRegisters; ++i) amax_ = ptx::max(amax_, ptx::abs(gradients[i]));
      const Operand d_s = to_operand_through<T, typename Config::StoredGradient>(gradients, scalars_.gradient_scale);
      share(d_s);
      add_weighted(d_k_, d_s, q_[stage]);
    }
  }

  TREADLE_DEVICE void share(const Operand& d_s) const {
    const uint32_t thread = mma::fresh_thread_index();
#pragma unroll
    for (int pair = 0; pair < Scores::kRegisters / 2; ++pair) {
      const auto rows = d_s_.template rows<8>(thread / kWarpThreads * kWarpRows + 8 * Scores::row_half(2 * pair));
      const int column = 2 * (thread % kLanesPerRow) + Scores::column_offset(2 * pair);
      ptx::store_shared(rows.address_of(thread % kWarpThreads / kLanesPerRow, column), d_s.steps[pair / 4][pair % 4]);
    }
  }

  TREADLE_DEVICE void add_to_queries(const Walk& walk) const {
    typename Part::Sums sums{};
    mma::accumulate(sums, mma::lines_from(mma::transposed(d_s_), Part::first_query()), mma::transposed(k_),
                    Part::first_feature());
    const int turn = Config::kIsOrdered ? walk.template turn<kQueries, kKeys>(p_, tile_).earlier : 0;
    Part::add(p_, walk.entry(p_, tile_), turn, sums);
  }

  template <class Store, class Sums>
  TREADLE_DEVICE void store(const Tokens& tensor, int features, Sums& sums, float scale) const {
#pragma unroll
    for (int i = 0; i < sums.kRegisters; ++i) sums[i] *= scale;
    store_tokens<Store>(tensor, features, sums, {}, row_of(tensor, tile_.batch, tile_.head / p_.heads_per_item, 0),
                        warpgroup_key(), tile_.keys);
  }

  const Params& params_;
  const BackwardLaunch& p_;
  const Tile& tile_;
  const Scalars scalars_;

  SharedAllocator shared_;
  SharedTile<T, kKeys, Config::kFeatures> k_ = shared_.take<decltype(k_)>();
  SharedTile<T, kForKeys ? kKeys : 0, Config::kValueFeatures> v_ = shared_.take<decltype(v_)>();
  Staged<SharedTile<T, kQueries, Config::kFeatures>, kStages> q_ = shared_.take<decltype(q_)>();
  Staged<SharedTile<T, kQueries, Config::kValueFeatures>, kStages> d_o_ = shared_.take<decltype(d_o_)>();
  SharedTile<T, kForKeys ? kKeys : 0, kQueries> d_s_ = shared_.take<decltype(d_s_)>();
  Staged<SharedArray<float, 2 * kQueries>, kStages> row_terms_ = shared_.take<decltype(row_terms_)>();

  float amax_ = 0;
  Accumulator<Config::kFeatures> d_k_{};
  Accumulator<Config::kValueFeatures> d_v_{};
};

}  // namespace treadle::kernels::attention::portable
