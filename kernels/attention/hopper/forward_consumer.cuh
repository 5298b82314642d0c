// A warpgroup that computes 64 rows of each of its block's tiles.
#pragma once

#include "attention/hopper/forward_storage.cuh"
#include "attention/hopper/partial_blocks.cuh"
#include "attention/hopper/silu.cuh"
#include "attention/hopper/softmax.cuh"

namespace treadle::kernels::attention::hopper {

/// The blocks of keys of all tiles form one stream. After a block's softmax, its P V and the next block's Q K^T start
/// together, and run while the other warpgroup computes its softmax. A tile's results are stored under the next tile's
/// first product. The portable kernel derives from this, for the work between and after the products.
template <class Config, bool kSplits, class Storage = ForwardStorage<Config>>
class ForwardConsumer {
  using Params = WithFunctions<ForwardLaunch, Config>;
  using Walk = typename Config::Walk;
  static constexpr int kKeys = Config::kKeys;
  /// Rows with fewer start from their true maximum. Their largest probability is then 1, and has no rounding error.
  static constexpr int kFewKeys = 32;
  static constexpr int kConsumers = Storage::kConsumers;
  static constexpr bool kHasScore = kIsGiven<typename Config::Score>;
  static constexpr bool kHasSoftmax = Config::kHasSoftmax;
  static constexpr bool kTakesTurns = kConsumers == 2 && !kIsWeighted<Config>;
  static constexpr bool kIsShortOfRegisters = kConsumers > 2 || Config::kFeatures + Config::kValueFeatures > 256;
  /// Widths with an odd patch are chosen for tiles whose keys end within it.
  static constexpr bool kTrims = kKeys % (2 * kPatchColumns) != 0 && kConsumers == 2 && !kHasPartialBlocks<Config>;
  /// The features of Q that stay in registers, and so leave the bandwidth of shared memory to K and V.
  static constexpr int kHeld = Config::kHeldFeatures;
  static constexpr bool kHoldsQueries = kHeld == Config::kFeatures;
  static constexpr bool kPassesInPause = kTakesTurns && kHasSoftmax && kHeld > 0 && !kHoldsQueries;
  static constexpr bool kPauses = kPassesInPause || (kTakesTurns && kHasScore && !Config::kHasBias && kHeld == 0 &&
                                                     Config::kValueFeatures + 2 * kKeys <= 384);
  using Scores = Accumulator<kKeys>;
  using Probabilities = RegisterOperand<typename Config::V, kKeys>;
  using Points = PatchPoints<RowsAre::kQueries>;

 public:
  TREADLE_DEVICE ForwardConsumer(const Params& params, Storage& shared, int index)
      : params_(params), p_(params.fixed), shared_(shared), index_(index), scalars_(uniform_scalars(params)) {}

  TREADLE_DEVICE void run() {
    QueryTile tile = shared_.tiles.receive();
    if (tile.blocks == 0) return;
    if (index_ == kConsumers - 1) pass_turn();
    Walk walk = begin(tile);
    start_scores(tile, walk);
    if constexpr (!kHasSoftmax) wgmma::wait<0>(scores_);  // Or ptxas would add this wait, and complain.
    do {
      attend(tile, walk);
      const int v_stage = start_sums(tile.blocks > 1);
      const QueryTile ending = tile;
      tile = shared_.tiles.receive();
      // After the last tile this repeats a product, as ptxas cannot follow a batch that is started only sometimes.
      if (tile.blocks > 0) walk = begin(tile);
      start_scores(tile, walk);
      wgmma::wait<1>(sums_, probabilities_);
      shared_.v_pipe.release(v_stage);
      finish(ending);
      if constexpr (kIsShortOfRegisters) sums_ = {};  // Or they would stay occupied during the stores.
    } while (tile.blocks > 0);
    wgmma::wait<0>(scores_);
    if (index_ == 0) wait_turn();
    if constexpr (Config::kHasAmax) extremes_.publish(p_);
  }

 protected:
  /// Philox's keys for each round then take no ordinary registers.
  static TREADLE_DEVICE Scalars uniform_scalars(const Params& params) {
    Scalars scalars = evaluate_scalars(params.scalars);
    if constexpr (Config::kHasDropout) {
      scalars.seed = uniform(scalars.seed);
      scalars.offset = uniform(scalars.offset);
    }
    return scalars;
  }

  /// Two warpgroups take turns at the exponentials. Left alone they fall into step, and wait for the same unit. Dropout
  /// has so much other work that they are better off together.
  TREADLE_DEVICE void wait_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_sync(1 + index_, 2 * kWarpgroupThreads);
  }
  TREADLE_DEVICE void pass_turn() const {
    if constexpr (kTakesTurns) ptx::barrier_arrive(2 - index_, 2 * kWarpgroupThreads);
  }

  /// ptxas sums each exponential sooner than it is ready, which stalls those behind it. It cannot move the sums above
  /// this loop, which never runs. That takes a register for each exponential, and pays only in some kernels.
  TREADLE_DEVICE auto pause() const {
    if constexpr (kPauses) {
      return [this](float (&sums)[2]) {
        if constexpr (kPassesInPause) pass_turn();
#pragma unroll 1
        for (int i = p_.batches; i < 0; ++i) sums[0] = sums[1] = ptx::load_shared<float>(ptx::shared_base());
        ptx::sync_warp();
      };
    } else {
      return NoPause{};
    }
  }

  /// A scale of zero becomes one that is too small to matter, so that -inf stays -inf.
  TREADLE_DEVICE auto exponent() const {
    if constexpr (kHasScore)
      return NaturalExponent{};
    else
      return ScaledExponent{ptx::max_nan(ptx::abs(scalars_.score_scale) * kLog2E, 0x1p-120F)};
  }
  TREADLE_DEVICE bool negates() const { return kHasSoftmax && !kHasScore && scalars_.score_scale < 0; }
  /// The score that has no weight.
  static TREADLE_DEVICE float removed() { return kHasSoftmax ? -float_infinity() : 0.0F; }

  TREADLE_DEVICE Row row_in(const QueryTile& tile, int row) const {
    return tile.row(p_.packing, kFragmentRows * index_ + row);
  }

  TREADLE_DEVICE auto own_queries() const {
    return shared_.q[q_stage_].template rows<kFragmentRows>(kFragmentRows * index_);
  }

  TREADLE_DEVICE auto own_bias() const { return shared_.bias[index_]; }

  TREADLE_DEVICE Points points_of(const QueryTile& tile) const {
    const Row rows[] = {row_in(tile, Scores::row(0)), row_in(tile, Scores::row(2))};
    return {tile.batch, {rows[0].head, rows[1].head}, {rows[0].query, rows[1].query},
            key_,       tile.visible.queries,         tile.visible.keys};
  }

  TREADLE_DEVICE void find_unmasked(const QueryTile& tile) {
    const int rows = kFragmentRows >> p_.packing.log2;
    const int first = tile.first_query + index_ * rows;
    unmasked_ = negates() ? Range{} : tile.visible.keys_of_all({first, first + rows});
  }

  TREADLE_DEVICE Walk begin(const QueryTile& tile) {
    q_stage_ = shared_.q_pipe.wait();
    if constexpr (kHeld > 0) queries_ = load_operand(own_queries().template columns<kHeld>(0));
    if constexpr (kHoldsQueries) shared_.q_pipe.release(q_stage_);
    k_stage_ = shared_.k_pipe.wait();
    return Walk(tile);
  }

  TREADLE_DEVICE void start_scores(const QueryTile& tile, Walk& walk) {
    scores_ = {};  // The product ignores the old values, but would keep their registers occupied.
    const auto keys = shared_.k[k_stage_];
    if constexpr (kHeld > 0) wgmma::pin(queries_);
    wgmma::fence(scores_);
    if constexpr (kHeld > 0) wgmma::issue(scores_, queries_, keys.template columns<kHeld>(0), false);
    if constexpr (constexpr int kRest = Config::kFeatures - kHeld; kRest > 0)
      wgmma::issue(scores_, own_queries().template columns<kRest>(kHeld), keys.template columns<kRest>(kHeld),
                   kHeld > 0);
    wgmma::commit();
    key_ = walk.next(p_, tile);
    if constexpr (Config::kHasBias) {
      if (tile.blocks > 0)
        own_bias().fetch(params_.score, tile.visible, key_, [&](int row) { return row_in(tile, row); });
    }
  }

  /// Returns the stage of V that the product reads.
  TREADLE_DEVICE int start_sums(bool keeps_sums) {
    const Stage stage = shared_.v_pipe.wait();
    wgmma::accumulate(sums_, probabilities_, wgmma::transposed(shared_.v[stage]), keeps_sums);
    return stage;
  }

  /// From the tile's first scores to its last probabilities. The softmax must not run under P V with a second copy of
  /// P: ptxas merges the two, and overwrites the one in flight.
  TREADLE_DEVICE void attend(const QueryTile& tile, Walk& walk) {
    find_unmasked(tile);
    for (int block = 0;; ++block) {
      const bool is_last = block + 1 == tile.blocks;
      const Removals removals = find_removals<64>(tile, walk);
      wgmma::wait<0>(scores_);
      shared_.k_pipe.release(k_stage_);
      if (!kHoldsQueries && is_last) shared_.q_pipe.release(q_stage_);
      exponentiate(tile, removals, block == 0);
      if (is_last) return;
      const int v_stage = start_sums(block > 0);
      k_stage_ = shared_.k_pipe.wait();
      start_scores(tile, walk);
      wgmma::wait<1>(sums_, probabilities_);
      shared_.v_pipe.release(v_stage);
      ptx::sync_warp();  // Or the loop would seem to diverge, and lose its uniform registers.
    }
  }

  /// What the masks take from a block. It does not depend on the scores, so it is found under their product.
  struct Removals {
    bool is_masked;
    bool is_trimmed;  ///< In place of that: only the first and the last patch lose keys.
    Mask<kKeys> mask;
  };

  /// The columns that the band leaves to a query.
  TREADLE_DEVICE Range kept_by(const QueryTile& tile, int query) const {
    query = min(query, tile.visible.queries - 1);  // A row with no keys would cost a second try.
    const Range keys = tile.visible.keys_of({query, query + 1});
    return {keys.begin - key_, keys.end - key_};
  }

  TREADLE_DEVICE void trim(const QueryTile& tile, const Points& points) {
    const Range kept[] = {kept_by(tile, points.rows[0]), kept_by(tile, points.rows[1])};
#pragma unroll
    for (int first = 0, last = Scores::kRegisters - Patch::kCount; first < Patch::kCount; ++first, ++last) {
      const Range& row = kept[Scores::row_half(first)];
      if (Scores::column_offset(first) < row.begin - lane_column()) scores_[first] = removed();
      if (Scores::column_offset(last) >= row.end - lane_column()) scores_[last] = removed();
    }
  }

  template <int kMaskColumnsAtOnce = 32>
  TREADLE_DEVICE Removals find_removals(const QueryTile& tile, const Walk& walk) const {
    const Points points = points_of(tile);
    Removals found{key_ < unmasked_.begin || key_ + kKeys > unmasked_.end};
    if (kTrims && key_ + kPatchColumns >= unmasked_.begin && key_ + kKeys - kPatchColumns <= unmasked_.end)
      return {false, found.is_masked};
    if (found.is_masked) found.mask = Mask<kKeys>(kept_by(tile, points.rows[0]), kept_by(tile, points.rows[1]));
    if (!walk.is_partial()) return found;
    if constexpr (Config::kHasMaskBits) {
      found = {true, false, found.mask & surveyed_mask<kKeys>(p_, points)};
    } else if constexpr (kHasPartialBlocks<Config>) {
      found = {true, false, found.mask & partial_mask<Config, kKeys, kMaskColumnsAtOnce>(params_, points)};
    }
    return found;
  }

  TREADLE_DEVICE void exponentiate(const QueryTile& tile, const Removals& removals, bool is_first,
                                   bool tries_once = false) {
    const Points points = points_of(tile);
    if constexpr (Config::kHasBias) own_bias().wait();
    if constexpr (kHasScore) {
#pragma unroll
      for (int patch = 0; patch < kKeys / kPatchColumns; ++patch) {
        const Scaled scaled(patch_of(scores_, patch), scalars_.score_scale);
        Patch values = evaluate(params_.score, points.at(patch), scaled, {},
                                Config::kHasBias ? own_bias().patch(patch) : EarlyValues<Patch::kCount>{});
        if constexpr (!kHasSoftmax)
          values = make_vec<Patch::kCount>([&](int i) { return values[i] <= Silu::kLowest ? removed() : values[i]; });
        set_patch(scores_, patch, values);
      }
    }
    if (kTrims && removals.is_trimmed) trim(tile, points);
    if (removals.is_masked) {
      if (negates()) {
#pragma unroll
        for (int i = 0; i < Scores::kRegisters; ++i) scores_[i] = -scores_[i];
      }
      removals.mask.apply(scores_, removed());
    }
    // A first try would compile the caller's dropout mask in twice.
    const bool is_exact = tries_once || kIsGiven<typename Config::Weight> || p_.tracks_maxima ||
                          (is_first && unmasked_.size() < kFewKeys);
    const auto weigh = [&](int patch, const Patch& values) {
      const Points here = points.at(patch);
      return weighted<Config>(params_, here, here.draw(p_.dropout, scalars_), values);
    };
    wait_turn();
    if constexpr (kHasSoftmax)
      softmax_.add(scores_, exponent(), is_first, is_exact, probabilities_, sums_, weigh, pause());
    else
      apply_silu(scores_, kHasScore ? 1.0F : scalars_.score_scale, probabilities_, weigh);
    if constexpr (!kPassesInPause) pass_turn();
    if constexpr (Config::kNotesPeaks) softmax_.note_peaks(probabilities_);
  }

  TREADLE_DEVICE void finish(const QueryTile& tile) {
    RowSoftmax total = softmax_.total(exponent().to_log2);  // Of one of the thread's rows.
    const int lane = ptx::lane_index();
    const int own_row = sums_.row(0) + lane % 2 * 8;
    const Row row = row_in(tile, own_row);
    const bool exists = (Config::kHasStorer && !Config::kHasAmax) || row.query < tile.visible.queries;
    const bool reports = exists && lane % kLanesPerRow < 2;
    if (kSplits && tile.slot != QueryTile::kWhole) {
      const int first = tile.slot * Config::kRows + kFragmentRows * index_;
      if (reports) ptx::store_global(reinterpret_cast<RowSoftmax*>(p_.split.softmax) + first + own_row, total);
      PairStore<float>::store({p_.split.sums}, p_.value_features, sums_, {}, [&](int r) {
        return StoredRow{int64_t(first + r) * p_.value_features, row_in(tile, r).query < tile.visible.queries};
      });
      ptx::sync_warp();
      return;
    }

    const RowSoftmax keys_only = total;
    const float own = exists ? complete<kHasSoftmax, Config::kHasSink>(p_, row.head, total) : 0.0F;
    const float other = ptx::shuffle_xor(own, 1);
    const float to_probability[] = {lane % 2 ? other : own, lane % 2 ? own : other};
    const float factors[] = {to_probability[0] * scalars_.kept_scale, to_probability[1] * scalars_.kept_scale};
    if constexpr (Config::kHasAmax) {
      if constexpr (Config::kNotesPeaks) {
        extremes_.add_probability(ptx::max(softmax_.peak(0) * to_probability[0], softmax_.peak(1) * to_probability[1]));
      } else {
        extremes_.add_row(keys_only, own);
      }
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < sums_.kRegisters; ++i)
        largest[sums_.row_half(i)] = ptx::max(largest[sums_.row_half(i)], ptx::abs(sums_[i]));
      extremes_.add_output(largest[0] * factors[0]);
      extremes_.add_output(largest[1] * factors[1]);
    }
    Accumulator<Config::kValueFeatures> output;
#pragma unroll
    for (int i = 0; i < sums_.kRegisters; ++i)
      output[i] = sums_[i] * (factors[sums_.row_half(i)] * scalars_.output_scale);
    if constexpr (Config::kHasStorer) {
      auto pipe = shared_.output_pipes[index_];
      pipe.skip(finished_++);
      const Stage stage = pipe.acquire();
      if (lane % kLanesPerRow < 2) shared_.totals[index_].store(own_row, total);
      store_fragment(shared_.outputs[index_], output);
      ptx::fence_proxy_async();
      ptx::sync_warp();
      if (lane == 0) pipe.commit(stage);
    } else {
      const int64_t start = row_of(p_.o, tile.batch, tile.head, tile.first_query);
      Config::OutputStore::store(p_.o, p_.value_features, output, shared_.staging[index_], [&](int r) {
        const Row place = row_in({}, r);
        return StoredRow{start + (place.head * p_.o.head_stride + place.query * p_.o.token_stride),
                         place.query < tile.visible.queries - tile.first_query};
      });
      if (reports) store_statistics(p_, row, total);
    }
    ptx::sync_warp();
  }

  const Params& params_;
  const ForwardLaunch& p_;
  Storage& shared_;
  const int index_;
  const Scalars scalars_;

  uint32_t finished_ = 0;  // Tiles.
  int q_stage_ = 0, k_stage_ = 0;
  int key_ = 0;       // The first of the block in scores_.
  Range unmasked_{};  // The keys that all of the warpgroup's rows see.
  RegisterOperand<typename Config::Q, kHeld == 0 ? Config::kFeatures : kHeld> queries_;
  Probabilities probabilities_;
  Accumulator<Config::kValueFeatures> sums_{};
  Scores scores_;

  OnlineSoftmax<typename Config::V, kKeys> softmax_;
  Extremes extremes_;
};

}  // namespace treadle::kernels::attention::hopper
