// The backward kernel's work between its products: from K Q^T and V dO^T to P^T and dS^T.
#pragma once

#include "attention/hopper/backward_schedule.cuh"
#include "attention/hopper/dropout_bits.cuh"
#include "attention/hopper/partial_blocks.cuh"
#include "attention/hopper/silu.cuh"

namespace treadle::kernels::attention::hopper {

struct NoEarlyValues {
  TREADLE_DEVICE EarlyValues<Patch::kCount> operator()(int) const { return {}; }
};

/// For one warpgroup and one step. dS leaves out the score's scale, and P leaves out Scalars::kept_scale.
template <class Config>
class BackwardScores {
  static constexpr int kQueries = Config::kQueries;
  static constexpr bool kHasScore = kIsGiven<typename Config::Score>;
  static constexpr bool kIsSparse = kHasPartialBlocks<Config> || !kIsSame<typename Config::Walk::Tile, KeyTile>;
  using Params = WithFunctions<BackwardLaunch, Config>;
  using Scores = Accumulator<kQueries>;
  using RowTerms = SharedArray<float, 2 * kQueries>;

 public:
  /// Whether P and dS come from `exponentiate` or `activate`, and `differentiate`, so that products can run between
  /// the two. `activate` needs the registers to hold both SiLU and its slope.
  static constexpr bool kIsPlain = !kHasScore && !kIsGiven<typename Config::ScoreGradient> &&
                                   !kIsGiven<typename Config::Weight> && !Config::kHasDScore &&
                                   (Config::kHasSoftmax || (kQueries <= kFragmentRows && !Config::kHasDropout));

  /// What takes long to find, and needs no product.
  struct Removals {
    DropoutBits<kQueries> drawn;
    Mask<kQueries> partial;
  };

  template <class Walk>
  TREADLE_DEVICE BackwardScores(const Params& params, const Scalars& scalars, const KeyTile& tile, const Walk& walk,
                                int first_key, RowTerms terms)
      : params_(params),
        scalars_(scalars),
        terms_(terms),
        seen_(params.fixed.band.over(tile.queries, tile.keys).transposed()),
        first_key_(first_key),
        key_half_((first_key - tile.first_key) / kSmallestBlock),
        step_(walk.step()),
        points_{tile.batch,
                {walk.head, walk.head},
                {first_key + Scores::row(0), first_key + Scores::row(2)},
                walk.block * kQueries,
                tile.keys,
                tile.queries} {}

  TREADLE_DEVICE Removals find_removals() const {
    Removals found;
    if constexpr (Config::kHasDropout)
      found.drawn = {params_.fixed.dropout, scalars_,  points_.batch, points_.heads[0],
                     points_.first_column,  first_key_};
    if (has_partial()) found.partial = partial_mask<Config, kQueries>(params_, points_);
    return found;
  }

  /// Before all that follows.
  TREADLE_DEVICE void take(const Removals& removals) { removals_ = removals; }

  /// What dropout removes is negated, which spares the registers for its bits.
  TREADLE_DEVICE void exponentiate(Scores& scores) const {
    const float to_log2 = scalars_.score_scale * kLog2E;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Patch stats = terms_of(patch, 0);
      const Patch products = patch_of(scores, patch);
      Patch values =
          make_vec<Patch::kCount>([&](int i) { return ptx::exp2_approx(ptx::fma(products[i], to_log2, -stats[i])); });
      if constexpr (Config::kHasDropout) {
        const auto drawn = removals_.drawn.of_patch(patch);
        values = make_vec<Patch::kCount>([&](int i) { return Points::keeps(drawn, i) ? values[i] : -values[i]; });
      }
      set_patch(scores, patch, values);
    }
    if (is_at_edge()) mask().apply(scores, 0);
  }

  /// Without a softmax. It leaves the slopes in `scores`.
  template <class T>
  TREADLE_DEVICE void activate(Scores& scores, RegisterOperand<T, kQueries>& weights) {
    const bool is_masked = is_at_edge();
    if (is_masked) {
      visible_ = mask();
      visible_.apply(scores, 0);
    }
    Scores values;
#pragma unroll
    for (int i = 0; i < Scores::kRegisters; ++i) {
      const Silu silu = fast_silu(scores[i] * (0.5F * scalars_.score_scale), scalars_.kept_scale);
      values[i] = silu.value;
      scores[i] = silu.slope;
    }
    weights = to_operand<T>(values);
    if (is_masked) visible_.apply(scores, 0);
  }

  /// The part of `transform` that needs no product, and so can run under one.
  TREADLE_DEVICE void prepare() {
    is_masked_ = is_at_edge();
    if (is_masked_) visible_ = mask();
  }

  /// What multiplies dO, from the scores that `exponentiate` or `transform` leaves.
  TREADLE_DEVICE auto weights(Scores scores) const {
    if constexpr (kIsPlain && Config::kHasDropout) {
#pragma unroll
      for (int i = 0; i < Scores::kRegisters; ++i) scores[i] = ptx::max_nan(scores[i], 0.0F);
    }
    return to_operand_through<typename Config::Q, typename Config::StoredProbability>(scores,
                                                                                      scalars_.probability_scale);
  }

  TREADLE_DEVICE void differentiate(const Scores& probabilities, Scores& gradients) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Patch deltas = Config::kHasSoftmax ? terms_of(patch, kQueries) : Patch{};
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) {
        const float probability = probabilities[patch * Patch::kCount + i];
        float& gradient = gradients[patch * Patch::kCount + i];
        if constexpr (Config::kHasDropout) {
          const float whole = ptx::abs(probability);
          gradient = (probability + whole) * (0.5F * scalars_.kept_scale * gradient) - whole * deltas[i];
        } else {
          gradient = probability * (gradient - deltas[i]);
        }
      }
    }
  }

  /// Both at once, with the problem's functions and dropout. `early` gives the EarlyValues of each patch.
  template <class Early = NoEarlyValues>
  TREADLE_DEVICE void transform(Scores& scores, Scores& gradients, const Early& early = {}) const {
    if constexpr (Config::kHasSoftmax)
      through_softmax(scores, gradients, early);
    else
      through_silu(scores, gradients, early);
    if (!Config::kHasDScore && is_masked_) {
      visible_.apply(scores, 0);
      if constexpr (Config::kForKeys) visible_.apply(gradients, 0);
    }
  }

  TREADLE_DEVICE const auto& points() const { return points_; }

 private:
  static constexpr int kPatches = kQueries / kPatchColumns;
  static constexpr int kQueryHalves = ceil_div(kQueries, kSmallestBlock);
  using Points = PatchPoints<RowsAre::kKeys>;

  /// Unless gradients are stored on the way, masks wait until the end, and most steps then skip them.
  TREADLE_DEVICE bool keeps(int patch, int i) const {
    return !Config::kHasDScore || visible_.keeps(patch * Patch::kCount + i);
  }

  template <class Early>
  TREADLE_DEVICE void through_softmax(Scores& scores, Scores& gradients, const Early& early) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const auto points = points_.at(patch);
      const Patch scaled = apply<function::Mul>(patch_of(scores, patch), splat(scalars_.score_scale));
      const Patch stats = terms_of(patch, 0);
      Patch exponents;
      if constexpr (kHasScore)
        exponents = apply<function::Mul>(
            apply<function::Sub>(evaluate(params_.score, points, scaled, {}, early(patch)), stats), splat(kLog2E));
      else
        exponents = make_vec<Patch::kCount>([&](int i) { return ptx::fma(scaled[i], kLog2E, -stats[i]); });
      const Patch probabilities =
          make_vec<Patch::kCount>([&](int i) { return keeps(patch, i) ? ptx::exp2_approx(exponents[i]) : 0.0F; });
      const Patch kept = weighted<Config>(params_, points, removals_.drawn.of_patch(patch), probabilities);
      set_patch(scores, patch, kept);
      if constexpr (Config::kForKeys) {
        const Patch deltas = terms_of(patch, kQueries);
        const Patch outer = make_vec<Patch::kCount>([&](int i) {
          const float gradient = gradients[patch * Patch::kCount + i] * scalars_.kept_scale;
          return kIsWeighted<Config> ? kept[i] * gradient - probabilities[i] * deltas[i]
                                     : kept[i] * (gradient - deltas[i]);
        });
        if constexpr (Config::kHasDScore) store_score_gradients(points, outer);
        set_patch(gradients, patch, inner_gradients(points, scaled, probabilities, outer));
      }
    }
  }

  template <class Early>
  TREADLE_DEVICE void through_silu(Scores& scores, Scores& gradients, const Early& early) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const auto points = points_.at(patch);
      const Patch products = patch_of(scores, patch);
      const Patch scaled = apply<function::Mul>(products, splat(scalars_.score_scale));
      Patch halves = apply<function::Mul>(products, splat(0.5F * scalars_.score_scale));
      if constexpr (kHasScore)
        halves = apply<function::Mul>(evaluate(params_.score, points, scaled, {}, early(patch)), splat(0.5F));
      Patch values, slopes;
#pragma unroll
      for (int i = 0; i < Patch::kCount; ++i) {
        const bool is_kept = keeps(patch, i) && !(kHasScore && halves[i] <= Silu::kLowest / 2);
        const Silu silu = fast_silu(halves[i], scalars_.kept_scale);
        values[i] = is_kept ? silu.value : 0.0F;
        slopes[i] = is_kept ? silu.slope : 0.0F;
      }
      set_patch(scores, patch, weighted<Config>(params_, points, removals_.drawn.of_patch(patch), values));
      if constexpr (Config::kForKeys) {
        const Patch outer = apply<function::Mul>(
            weighted<Config>(params_, points, removals_.drawn.of_patch(patch), slopes), patch_of(gradients, patch));
        if constexpr (Config::kHasDScore) store_score_gradients(points, outer);
        set_patch(gradients, patch, inner_gradients(points, scaled, slopes, outer));
      }
    }
  }

  TREADLE_DEVICE Patch terms_of(int patch, int first) const {
    using Pair = Vec<float, 2>;
    const int column = first + patch * kPatchColumns + lane_column();
    const Pair pairs[] = {ptx::load_shared<Pair>(terms_.address_of(column)),
                          ptx::load_shared<Pair>(terms_.address_of(column + 8))};
    return make_vec<Patch::kCount>([&](int i) { return pairs[i / 4][i % 2]; });
  }

  /// With nothing to apply in them, partial squares are full.
  TREADLE_DEVICE bool is_partial(int query_half) const {
    return kHasPartialBlocks<Config> && step_.is(query_half, key_half_, BlockKind::kPartial);
  }
  TREADLE_DEVICE bool is_full(int query_half) const {
    return step_.is(query_half, key_half_, BlockKind::kFull) ||
           (!kHasPartialBlocks<Config> && step_.is(query_half, key_half_, BlockKind::kPartial));
  }
  TREADLE_DEVICE bool has_partial() const { return is_partial(0) || is_partial(kQueryHalves - 1); }
  TREADLE_DEVICE bool is_all_full() const { return !kIsSparse || (is_full(0) && is_full(kQueryHalves - 1)); }

  static TREADLE_DEVICE Mask<kQueries> squares(bool first, bool last) {
    const Range columns{first ? 0 : kSmallestBlock, last ? kQueries : kSmallestBlock};
    return {columns, columns};
  }

  /// Queries that do not exist have no weight, so only a function, which may give NaN there, needs them masked.
  TREADLE_DEVICE bool is_at_edge() const {
    const Range clear = seen_.keys_of_all({first_key_, first_key_ + kFragmentRows});
    const int first = points_.first_column;
    return !is_all_full() || first_key_ + kFragmentRows > seen_.queries || first < clear.begin ||
           (kIsPlain ? min(first + kQueries, seen_.keys) : first + kQueries) > clear.end;
  }

  TREADLE_DEVICE Mask<kQueries> mask() const {
    const auto kept = [&](int key) {
      const Range queries = seen_.keys_of({key, key + 1});
      return key < seen_.queries ? Range{queries.begin - points_.first_column, queries.end - points_.first_column}
                                 : Range{};
    };
    const Mask<kQueries> band{kept(points_.rows[0]), kept(points_.rows[1])};
    if (is_all_full()) return band;
    constexpr int kLast = kQueryHalves - 1;
    Mask<kQueries> listed = squares(is_full(0), is_full(kLast));
    if (has_partial()) listed = listed ^ (squares(is_partial(0), is_partial(kLast)) & removals_.partial);
    return band & listed;
  }

  /// A masked score has no gradient, even where its function has an infinite slope.
  TREADLE_DEVICE Patch inner_gradients(const Points& points, const Patch& scaled, const Patch& probabilities,
                                       const Patch& outer) const {
    if constexpr (kIsGiven<typename Config::ScoreGradient>) {
      const Patch inner = evaluate(params_.score_gradient, points, scaled, outer);
      return make_vec<Patch::kCount>([&](int i) { return probabilities[i] == 0 ? 0.0F : inner[i]; });
    } else {
      return outer;
    }
  }

  TREADLE_DEVICE void store_score_gradients(const Points& points, const Patch& gradients) const {
    const Tokens& tensor = params_.fixed.d_score;
    const int64_t start = points.batch * tensor.batch_stride + points.heads[0] * tensor.head_stride;
#pragma unroll
    for (int i = 0; i < Patch::kCount; ++i) {
      const Point<4> point = points[i];
      if (point.inside) {
        write_score_gradient<typename Config::DScore>(params_.fixed, start + point.coordinates[2] * tensor.token_stride,
                                                      point.coordinates[3], gradients[i]);
      }
    }
  }

  const Params& params_;
  const Scalars& scalars_;
  RowTerms terms_;
  Visibility seen_;  // From the keys: its `queries` count keys, and its `keys` queries.
  int first_key_, key_half_;
  ListedStep step_;
  Points points_;
  Removals removals_;
  bool is_masked_ = false;
  Mask<kQueries> visible_;
};

}  // namespace treadle::kernels::attention::hopper
