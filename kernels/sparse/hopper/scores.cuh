// For each query and key, a weighted sum over the query's heads: the indexer, and the importance of keys. Keys are the
// rows of the product and heads its columns, so that the sum stays within four lanes.
//
// Config: Element, kWeighting, kFeatures, kStages, kHeads (a power of two that pads a group), kQueries of a warpgroup,
// kWarpgroups, kBlocksPerSm, kFillsTiles. With indices, a block has one query.
#pragma once

#include "sparse/hopper/gather.cuh"
#include "sparse/hopper/row_totals.cuh"

namespace treadle::kernels::attention::listed {

template <class Config>
class HopperScores {
 public:
  using Params = WithFunctions<ScoresLaunch, Config>;
  static constexpr int kThreads = Config::kWarpgroups * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    HopperScores block(params.fixed);
    if (block.first_query_ < length_of(params.fixed.queries, block.batch_))
      block.compute(evaluate_scalars(params.scalars));
  }

 private:
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kBlockQueries = kQueries * Config::kWarpgroups;
  static constexpr int kColumns = kQueries * Config::kHeads;
  static constexpr int kKeys = kFragmentRows;
  static constexpr int kStages = Config::kStages;
  static constexpr bool kIsSoftmax = Config::kWeighting == Weighting::kSoftmax;
  /// Each lane of the four that share a row stores the results of other queries.
  static constexpr int kOwnQueries = ceil_div(kQueries, kLanesPerRow);
  using Products = Accumulator<kColumns>;
  using Terms = Vec<float, kColumns / kLanesPerRow>;
  using QueryTiles = Staged<SharedTile<typename Config::Element, kColumns, Config::kFeatures>, Config::kWarpgroups>;
  using KeyTiles = Staged<SharedTile<typename Config::Element, kKeys, Config::kFeatures>, kStages>;
  using Numbers = Staged<SharedArray<int, kKeys>, kStages>;

  TREADLE_DEVICE explicit HopperScores(const ScoresLaunch& p) : p_(p) {
    BlockDigits digits;
    const QueryRun run = QueryRun::of(p, p.lists, digits, kBlockQueries);
    batch_ = run.batch;
    head_ = run.key_head * p.k.group;
    first_query_ = run.first_query;
    first_slot_ = digits.rest() * p.run_slots;
  }

  TREADLE_DEVICE KeyList list_of(int query) const { return {p_, p_.lists, batch_, head_, query}; }
  TREADLE_DEVICE int own_query(int index) const { return first_query_ + warpgroup_ * kQueries + index; }

  TREADLE_DEVICE int64_t offset_in(const Tokens& tensor, int column) const {
    const int query = own_query(column / Config::kHeads);
    const int head = column % Config::kHeads;
    const bool exists = head < p_.k.group && query < length_of(p_.queries, batch_);
    return exists ? row_of(tensor, batch_, head_ + head, query) : kAbsent;
  }

  TREADLE_DEVICE void compute(const Scalars& scalars) {
    const float scale = scalars.score_scale;
    static_assert(kBlockQueries <= kWarpThreads);
    const int last = min(first_slot_ + p_.run_slots, p_.lists.entries);
    const int used = min(ptx::redux_max(list_of(first_query_ + ptx::lane_index() % kBlockQueries).slots()), last);
    const int end = p_.fills_rows ? last : used;
    if (end <= first_slot_) return;
    if (used > first_slot_)
      gather<Config>(q_[warpgroup_], p_.q, p_.features, offset_in(p_.q, looked_up_row<kColumns>()));
    const KeyList list = list_of(first_query_);
    const KeyRows key_rows(p_.k, batch_, head_);
    // Each warpgroup copies its share of the keys.
    const auto load = [&](int first, int stage) {
      constexpr int kShare = kKeys / Config::kWarpgroups;
      const int row = warpgroup_ * kShare + looked_up_row<kShare>();
      if (first < used) {
        const int key = first + row >= used ? kAbsent : p_.lists.indices.data ? list.key_at(first + row) : first + row;
        gather<Config>(k_[stage].template rows<kShare>(warpgroup_ * kShare), p_.k, p_.features, key_rows[key]);
        if (ptx::lane_index() < kShare / kWarpgroupWarps) numbers_[stage].store(row, key);
      }
      ptx::copy_async_commit();
    };
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) load(first_slot_ + stage * kKeys, stage);
    const Terms terms = load_terms(scale);
    find_results();

    const int unused = first_slot_ + ceil_div(max(used - first_slot_, 0), kKeys) * kKeys;
    for (int slot = unused + thread_in_warpgroup() / kLanesPerRow; slot < end; slot += kWarpgroupThreads / kLanesPerRow)
      store(slot, {}, false);

    for (int first = first_slot_, stage = 0; first < used; first += kKeys, stage = (stage + 1) % kStages) {
      if constexpr (kStages == 1) {
        ptx::sync_block();
        load(first, 0);
      }
      ptx::copy_async_wait<max(kStages - 2, 0)>();
      ptx::fence_proxy_async();
      ptx::sync_block();
      if constexpr (kStages > 1) load(first + (kStages - 1) * kKeys, (stage + kStages - 1) % kStages);
      Products products{};
      wgmma::multiply(products, k_[stage], q_[warpgroup_]);
      const auto has_key = [&](int half) { return numbers_[stage].load(Products::row(2 * half)) != kAbsent; };
      wgmma::wait<0>(products);
      if constexpr (!kIsSoftmax) apply_sign(products, scalars);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store(first + Products::row(2 * half), sum_heads(products, half, terms, scale), has_key(half));
    }
    ptx::copy_async_wait<0>();
  }

  /// With the constants of weighted_product folded in. A column that is absent adds nothing.
  TREADLE_DEVICE Terms load_terms(float scale) const {
    const auto terms = terms_[warpgroup_];
    if (const int column = thread_in_warpgroup(); column < kColumns) {
      const int64_t at = offset_in(p_.row_terms, column);
      const float term = load_or_zero(p_.row_terms, at);
      const bool is_empty = at == kAbsent || term == -float_infinity();
      terms.store(column, !kIsSoftmax ? term * ptx::abs(scale) : is_empty ? -float_infinity() : -term * kLog2E);
    }
    ptx::sync_block();
    return make_vec<Terms::kCount>([&](int i) { return terms.load(Products::column(i / 2 * 4 + i % 2)); });
  }

  TREADLE_DEVICE void find_results() {
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i) {
      const int index = i * kLanesPerRow + ptx::lane_index() % kLanesPerRow;
      const bool exists = index < kQueries && own_query(index) < length_of(p_.queries, batch_);
      results_[i] = exists ? row_of(p_.scores, batch_, head_ / p_.k.group, own_query(index)) : kAbsent;
      slots_[i] = list_of(own_query(index)).slots();
    }
  }

  static TREADLE_DEVICE Vec<float, kOwnQueries> sum_heads(const Products& products, int half, const Terms& terms,
                                                          float scale) {
    constexpr int kTerms = Config::kHeads / kLanesPerRow;
    Vec<float, kOwnQueries> own{};
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      float chains[2] = {};
#pragma unroll
      for (int i = query * kTerms; i < (query + 1) * kTerms; ++i) {
        const float product = products[i / 2 * 4 + 2 * half + i % 2];
        if constexpr (kIsSoftmax)
          chains[i % 2] += ptx::exp2_approx(ptx::fma(product, scale * kLog2E, terms[i]));
        else
          chains[i % 2] += weighted_product<Config::kWeighting>(product, terms[i]);
      }
      const float total = reduce_lanes<kLanesPerRow>(chains[0] + chains[1], [](float a, float b) { return a + b; });
      if (query % kLanesPerRow == ptx::lane_index() % kLanesPerRow) own[query / kLanesPerRow] = total;
    }
    return own;
  }

  TREADLE_DEVICE void store(int slot, const Vec<float, kOwnQueries>& totals, bool has_key) const {
#pragma unroll
    for (int i = 0; i < kOwnQueries; ++i) {
      const float score = has_key && slot < slots_[i] ? totals[i] : masked_score<Config::kWeighting>();
      if (results_[i] != kAbsent && slot < p_.lists.entries) store_feature<float>(p_.scores, results_[i], slot, score);
    }
  }

  const ScoresLaunch& p_;
  const int warpgroup_ = warpgroup_index();
  int batch_, head_, first_query_, first_slot_;
  int64_t results_[kOwnQueries];
  int slots_[kOwnQueries];
  SharedAllocator shared_;
  QueryTiles q_ = shared_.take<QueryTiles>();
  KeyTiles k_ = shared_.take<KeyTiles>();
  Numbers numbers_ = shared_.take<Numbers>();
  Staged<SharedArray<float, kColumns>, Config::kWarpgroups> terms_ = shared_.take<decltype(terms_)>();
};

}  // namespace treadle::kernels::attention::listed
