// The gradients of attention over lists and of the indexer, on Hopper. A block takes a HeadTile, keeps its dQ in
// registers, and adds each block of keys' gradients to fp32 sums in memory. Two consumers share the panels of both.
// One of them computes the probabilities, and the other meanwhile their gradients.
//
// Config: as KeyRing takes it, with 64 keys; kWeighting and QueryStore.
#pragma once

#include "sparse/hopper/backward_parts.cuh"

namespace treadle::kernels::attention::listed {

inline constexpr int kBackwardConsumers = 2;

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr bool kIsSoftmax = Config::kWeighting == Weighting::kSoftmax;
  using Queries = SharedTile<T, kFragmentRows, Config::kFeatures>;
  using Gradients = Staged<SharedTile<T, kFragmentRows, Config::kValueFeatures>, kIsSoftmax>;
  using Scores = SharedTile<T, kFragmentRows, Config::kKeys>;

  SharedAllocator allocator;
  Queries q = allocator.take<Queries>();
  Gradients d_o = allocator.take<Gradients>();
  Scores probabilities = allocator.take<Scores>();
  Scores d_scores = allocator.take<Scores>();
  KeyRing<Config, kBackwardConsumers> ring{allocator};
};

template <class Config, int kIndex>
class BackwardConsumer {
  using Storage = BackwardStorage<Config>;
  using Sums = Accumulator<kPanelColumns>;  // Of scores too.
  static_assert(Config::kKeys == kPanelColumns);
  static constexpr bool kIsSoftmax = Storage::kIsSoftmax;
  static constexpr int kPanels = Config::kFeatures / kPanelColumns;
  static constexpr int kValuePanels = kIsSoftmax ? Config::kValueFeatures / kPanelColumns : 0;
  /// The odd one goes to the consumer that has less to do for the scores.
  static constexpr int kFirstPanel = 1 - kIndex;
  static constexpr int kOwnPanels = ceil_div(kPanels - kFirstPanel, kBackwardConsumers);

 public:
  TREADLE_DEVICE BackwardConsumer(const BackwardLaunch& p, Storage& shared, const HeadTile& tile, float scale)
      : p_(p), shared_(shared), tile_(tile), scale_(scale) {
    const Tokens& terms = kIndex == 1 && kIsSoftmax ? p.deltas : p.row_terms;
    load_row_terms(terms_, terms, tile);
  }

  TREADLE_DEVICE void run(int blocks) {
    for (int block = 0; block < blocks; ++block) {
      const int stage = shared_.ring.wait();
      if constexpr (kIsSoftmax)
        share_softmax_gradients(stage);
      else
        share_indexer_gradients(stage, block * Config::kKeys);
      const int keys[] = {shared_.ring.numbers(stage).load(Sums::row(0)),
                          shared_.ring.numbers(stage).load(Sums::row(2))};
      add_query_gradients(stage);
      shared_.ring.release(stage);
      add_key_gradients(keys);
    }
    finish();
  }

 private:
  static TREADLE_DEVICE void meet() { ptx::barrier_sync_unaligned(1, kBackwardConsumers * kWarpgroupThreads); }

  template <class Tile>
  static TREADLE_DEVICE auto panel_of(Tile tile, int panel) {
    return tile.template columns<kPanelColumns>(panel * kPanelColumns);
  }

  template <class A, class B>
  static TREADLE_DEVICE Sums product(A a, B b) {
    Sums sums{};
    wgmma::multiply(sums, a, b);
    wgmma::wait<0>(sums);
    return sums;
  }

  static TREADLE_DEVICE void publish(typename Storage::Scores tile, const Sums& values) {
    store_fragment(tile, values);
    ptx::fence_proxy_async();
  }

  /// The first meeting says that the last block's tiles have been read.
  TREADLE_DEVICE void share_softmax_gradients(int stage) {
    if constexpr (kIndex == 0) {
      Sums values = product(shared_.q, shared_.ring.keys(stage));
      to_probabilities(values, scale_, terms_, shared_.ring.numbers(stage));
      meet();
      publish(shared_.probabilities, values);
      meet();
    } else {
      Sums values = product(shared_.d_o[0], shared_.ring.values(stage));
      meet();
      meet();
      const auto probabilities = load_operand(shared_.probabilities);
#pragma unroll
      for (int i = 0; i < values.kRegisters; ++i) {
        values[i] = element_of(probabilities, i) * ((values[i] - terms_[values.row_half(i)]) * scale_);
      }
      publish(shared_.d_scores, values);
    }
    meet();
  }

  TREADLE_DEVICE void share_indexer_gradients(int stage, int first_slot) {
    if constexpr (kIndex == 0) {
      const KeyMask<Config::kKeys> mask(shared_.ring.numbers(stage));
      const int64_t start = row_of(p_.d_scores, tile_.batch, tile_.first_head / p_.k.group, tile_.query);
      const auto upstream = make_vec<Sums::kRegisters / 2>([&](int column) {
        const int i = column / 2 * 4 + column % 2;
        return mask.keeps(i) ? load_feature<float>(p_.d_scores, start, first_slot + Sums::column(i)) * scale_ : 0.0F;
      });
      Sums values = product(shared_.q, shared_.ring.keys(stage));
#pragma unroll
      for (int i = 0; i < values.kRegisters; ++i) {
        const float passed = values[i] * scale_ > 0 ? upstream[i / 4 * 2 + i % 2] : 0.0F;
        d_terms_[values.row_half(i)] += passed * values[i];
        values[i] = passed * terms_[values.row_half(i)];
      }
      meet();
      publish(shared_.d_scores, values);
    } else {
      meet();
    }
    meet();
  }

  TREADLE_DEVICE void add_query_gradients(int stage) {
    if constexpr (kOwnPanels > 0) {
      auto d_scores = load_operand(shared_.d_scores);
      wgmma::fence(d_q_, d_scores);
#pragma unroll
      for (int i = 0; i < kOwnPanels; ++i)
        wgmma::issue(d_q_[i], d_scores, wgmma::transposed(panel_of(shared_.ring.keys(stage), kFirstPanel + 2 * i)));
      wgmma::commit();
      wgmma::wait<0>(d_q_, d_scores);
    }
  }

  /// `keys` are those of the thread's two rows.
  TREADLE_DEVICE void add_key_gradients(const int (&keys)[2]) const {
    add_panels<kFirstPanel, kPanels>(p_.key_sums, keys, [&](Sums& sums, int panel) {
      wgmma::issue(sums, wgmma::transposed(shared_.d_scores), wgmma::transposed(panel_of(shared_.q, panel)), false);
      if (Config::kSharesValues && panel < kValuePanels) issue_value_gradient(sums, panel, true);
    });
    if constexpr (!Config::kSharesValues) {
      add_panels<kIndex, kValuePanels>(p_.value_sums, keys,
                                       [&](Sums& sums, int panel) { issue_value_gradient(sums, panel, false); });
    }
  }

  TREADLE_DEVICE void issue_value_gradient(Sums& sums, int panel, bool accumulate) const {
    wgmma::issue(sums, wgmma::transposed(shared_.probabilities), wgmma::transposed(panel_of(shared_.d_o[0], panel)),
                 accumulate);
  }

  template <int kFirst, int kEnd, class Issue>
  TREADLE_DEVICE void add_panels(const KeyTokens& tensor, const int (&keys)[2], Issue issue) const {
    const KeySumRows rows(tensor, tile_.batch, tile_.first_head, keys);
#pragma unroll
    for (int panel = kFirst; panel < kEnd; panel += kBackwardConsumers) {
      Sums sums{};
      wgmma::fence(sums);
      issue(sums, panel);
      wgmma::commit();
      wgmma::wait<0>(sums);
      rows.add(sums, panel * kPanelColumns);
    }
  }

  /// dQ passes through the tiles of scores.
  TREADLE_DEVICE void finish() const {
    meet();
    const hopper::StagingTile staging{(kIndex == 0 ? shared_.probabilities : shared_.d_scores).address};
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i)
      store_query_gradient<typename Config::QueryStore>(p_, tile_, d_q_[i], (kFirstPanel + 2 * i) * kPanelColumns,
                                                        staging);
    if constexpr (!kIsSoftmax && kIndex == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float total = reduce_lanes<kLanesPerRow>(d_terms_[half], [](float a, float b) { return a + b; });
        const int64_t at = tile_.offset_in(p_.d_row_terms, Sums::row(2 * half));
        if (at != kAbsent && hopper::lane_column() == 0) store_element(p_.d_row_terms.data, at, total);
      }
    }
  }

  const BackwardLaunch& p_;
  Storage& shared_;
  const HeadTile& tile_;
  const float scale_;
  float terms_[2];  // Stats or the indexer's weights; for the softmax's second consumer, the deltas.
  float d_terms_[2] = {};
  Sums d_q_[max(kOwnPanels, 1)] = {};
};

template <class Config>
struct HopperBackward {
  using Params = WithFunctions<BackwardLaunch, Config>;
  static constexpr int kThreads = (1 + kBackwardConsumers) * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    const BackwardLaunch& p = params.fixed;
    BackwardStorage<Config> shared;
    const HeadTile tile = start_head_tile(p, shared);
    if (!tile.exists(p)) return;
    const int blocks = uniform(ceil_div(tile.list(p, p.lists).slots(), Config::kKeys));
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::shrink_registers<48>();
      load_head_tile<Config>(p, shared, tile, blocks);
    } else if (warpgroup == 1) {
      ptx::grow_registers<216>();
      BackwardConsumer<Config, 0>(p, shared, tile, evaluate_scalars(params.scalars).score_scale).run(blocks);
    } else {
      ptx::grow_registers<240>();
      BackwardConsumer<Config, 1>(p, shared, tile, evaluate_scalars(params.scalars).score_scale).run(blocks);
    }
  }
};

}  // namespace treadle::kernels::attention::listed
