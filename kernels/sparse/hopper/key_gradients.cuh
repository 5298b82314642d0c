// dK and dV for lists of whole tiles of keys. A block keeps one tile's sums and gathers the queries that list it,
// which moves a fraction of the bytes that adding each query's share to memory would. Keys are the rows of its scores.
// One consumer computes the probabilities and dV, and hands the former to another, which computes dK.
//
// K and V stay in shared memory. As register operands that live across the loop, ptxas 12.9 and 13.0 gave their
// registers to the next product of the same shape as well, and so overwrote them.
//
// Config: as KeyRing takes it, with 64 keys. The ring brings Q and dO.
#pragma once

#include "sparse/hopper/backward_parts.cuh"
#include "sparse/hopper/hand_over.cuh"
#include "sparse/hopper/listings.cuh"

namespace treadle::kernels::attention::listed {

/// How a gathered row sees the tile. It fits one word because a small count has zeros in the low bits of its float.
struct Sight {
  static constexpr int kKeyBits = 0x7F;

  int bits;

  static TREADLE_DEVICE Sight of(int keys, int times) { return {bit_cast<int>(float(times)) | keys}; }
  TREADLE_DEVICE bool sees(int key) const { return key < (bits & kKeyBits); }
  TREADLE_DEVICE float times() const { return bit_cast<float>(bits & ~kKeyBits); }
};

template <class Config>
class HopperKeyGradients {
 public:
  using Params = WithFunctions<KeyMajorLaunch, Config>;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    HopperKeyGradients block(params.fixed);
    if (block.listed_ == 0) return;
    if (ptx::thread_index() == 0) {
      block.ring_.initialize();
      block.partner_.initialize();
    }
    publish_barriers();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::shrink_registers<56>();
      block.produce();
    } else if (warpgroup == 1) {
      ptx::grow_registers<224>();
      block.compute_value_gradient(evaluate_scalars(params.scalars).score_scale);
    } else {
      ptx::grow_registers<224>();
      block.compute_key_gradient(evaluate_scalars(params.scalars).score_scale);
    }
  }

 private:
  using T = typename Config::Element;
  static constexpr int kRows = kFragmentRows;
  using KeyTile = SharedTile<T, kRows, Config::kFeatures>;
  using ValueTile = SharedTile<T, kRows, Config::kValueFeatures>;
  using Terms = Staged<SharedArray<float, kRows>, Config::kStages>;
  using Probabilities = RegisterOperand<T, kRows>;

  /// Neighbouring blocks take the same run of queries, and so find them in L2.
  TREADLE_DEVICE explicit HopperKeyGradients(const KeyMajorLaunch& p) : p_(p) {
    BlockDigits digits;
    first_key_ = digits.take(p.listings.tiles) * kRows;
    first_query_ = digits.take(ceil_div(p.queries.capacity, p.run_queries)) * p.run_queries;
    head_ = digits.take(p.heads / p.packing.heads) * p.packing.heads;
    batch_ = digits.rest();
    listed_ = walk().count();
  }

  TREADLE_DEVICE ListingWalk walk() const {
    return {p_.listings.row(p_, batch_, head_, first_key_ / kRows),
            {first_query_, min(first_query_ + p_.run_queries, p_.queries.capacity)}};
  }
  TREADLE_DEVICE int step_queries() const { return kRows >> p_.packing.log2; }

  TREADLE_DEVICE void produce() {
    const int row = looked_up_row<kRows>();
    const Visibility visible = visibility_of(p_, batch_);
    const int key = first_key_ + row < visible.keys ? first_key_ + row : kAbsent;
    gather<Config>(keys_, p_.k, p_.features, row_or_absent(p_.k, batch_, head_, key));  // With the first stage.
    gather<Config>(values_, p_.v, p_.value_features, row_or_absent(p_.v, batch_, head_, key));
    ListingWalk queries = walk();
    const bool has_repeats = queries.has_repeats();
    const int head = head_ + p_.packing.head_of(row) % p_.packing.heads;
    const int own_index = p_.packing.query_of(row);
    // Two lanes have each row, and each copies one of its terms.
    const bool has_stats = ptx::lane_index() < kRows / kWarpgroupWarps;
    const auto* terms = static_cast<const float*>(has_stats ? p_.row_terms.data : p_.deltas.data);
    const HeadRows term_rows = has_stats ? HeadRows(p_.row_terms, batch_, head) : HeadRows(p_.deltas, batch_, head);
    const HeadRows q_rows(p_.q, batch_, head), d_o_rows(p_.d_o, batch_, head);
    for (int left = listed_; left > 0; left -= step_queries()) {
      int query = kAbsent;
#pragma unroll 1
      for (int index = 0; index < min(left, step_queries()); ++index) {
        const int next = queries.next();
        if (index == own_index) query = next;
      }
      const int keys = query == kAbsent ? 0 : min(visible.keys_of({query, query + 1}).end - first_key_, int{kRows});
      ring_.fill(Sight::of(keys, has_repeats && keys > 0 ? times_listed(query) : 1).bits, [&](int stage) {
        gather<Config>(ring_.keys(stage), p_.q, p_.features, q_rows[query]);
        gather<Config>(ring_.values(stage), p_.d_o, p_.value_features, d_o_rows[query]);
        ptx::copy_async<4>((has_stats ? stats_ : deltas_)[stage].address_of(row), terms + term_rows[max(query, 0)],
                           query == kAbsent ? 0 : 4);
      });
    }
    ring_.drain();
  }

  TREADLE_DEVICE int times_listed(int query) const {
    const KeyList list(p_, p_.lists, batch_, head_, query);
    int times = 0;
#pragma unroll 1
    for (int entry = 0; entry < list.entries(); ++entry) times += list.keys_of(entry).contains(first_key_);
    return times;
  }

  /// The values for the thread's columns. Register i of the scores has value column_of(i).
  template <class Value>
  static TREADLE_DEVICE auto load_columns(SharedArray<Value, kRows> array) {
    Vec<Value, BlockScores::kRegisters / 2> values;
#pragma unroll
    for (int i = 0; i < values.kCount; i += 2)
      insert(values, i, ptx::load_shared<Vec<Value, 2>>(array.address_of(BlockScores::column(2 * i))));
    return values;
  }
  static TREADLE_DEVICE constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }

  TREADLE_DEVICE void compute_value_gradient(float scale) {
    const auto of_keys = [&](int stage) { return ring_.keys(stage); };
    const auto of_values = [&](int stage) { return ring_.values(stage); };
    accumulate<Config::kValueFeatures>(p_.value_sums, keys_, of_keys, of_values, [&](BlockScores& scores, int stage) {
      const auto stats = load_columns(stats_[stage]);
      const auto sights = load_columns(ring_.numbers(stage));
#pragma unroll
      for (int i = 0; i < scores.kRegisters; ++i) {
        const Sight sight{sights[column_of(i)]};
        const float probability = sight.times() * probability_of(scores[i], scale, stats[column_of(i)]);
        scores[i] = sight.sees(scores.row(i)) ? probability : 0.0F;
      }
      const Probabilities probabilities = to_operand<T>(scores);
      partner_.send({}, &probabilities);
    });
  }

  TREADLE_DEVICE void compute_key_gradient(float scale) {
    const auto of_keys = [&](int stage) { return ring_.keys(stage); };
    const auto of_values = [&](int stage) { return ring_.values(stage); };
    accumulate<Config::kFeatures>(p_.key_sums, values_, of_values, of_keys, [&](BlockScores& gradients, int stage) {
      const auto deltas = load_columns(deltas_[stage]);
      Probabilities probabilities;
      partner_.receive(&probabilities);
#pragma unroll
      for (int i = 0; i < gradients.kRegisters; ++i) {
        const float probability = element_of(probabilities, i);  // A value that no query sees may be NaN.
        gradients[i] = probability == 0 ? 0.0F : probability * ((gradients[i] - deltas[column_of(i)]) * scale);
      }
    });
  }

  /// Sums weigh(tile * first(stage)^T) * second(stage). A step's weights are found during the last one's second
  /// product.
  template <int kColumns, class Tile, class First, class Second, class Weigh>
  TREADLE_DEVICE void accumulate(const KeyTokens& tensor, Tile tile, First first, Second second, Weigh weigh) {
    Accumulator<kColumns> sums{};
    BlockScores products{};
    int stage = ring_.wait();
    wgmma::multiply(products, tile, first(stage));
    wgmma::wait<0>(products);
    weigh(products, stage);
    Probabilities weights = to_operand<T>(products);
    for (int left = listed_ - step_queries(); left > 0; left -= step_queries()) {
      const int next = ring_.wait();
      wgmma::multiply(products, tile, first(next));
      wgmma::accumulate(sums, weights, wgmma::transposed(second(stage)));
      wgmma::wait<1>(products);
      weigh(products, next);
      wgmma::wait<0>(sums, weights, products);
      ring_.release(stage);
      weights = to_operand<T>(products);
      stage = next;
    }
    wgmma::accumulate(sums, weights, wgmma::transposed(second(stage)));
    wgmma::wait<0>(sums, weights);
    ring_.release(stage);
    add_to(tensor, sums);
  }

  template <class Sums>
  TREADLE_DEVICE void add_to(const KeyTokens& tensor, const Sums& sums) const {
    const auto key_in = [&](int row) {
      return first_key_ + row < length_of(p_.keys, batch_) ? first_key_ + row : kAbsent;
    };
    KeySumRows(tensor, batch_, head_, {key_in(sums.row(0)), key_in(sums.row(2))}).add(sums, 0);
  }

  const KeyMajorLaunch& p_;
  int batch_, head_, first_key_, first_query_;
  int listed_;  // The queries of the run that list the tile.
  SharedAllocator shared_;
  KeyTile keys_ = shared_.take<KeyTile>();
  ValueTile values_ = shared_.take<ValueTile>();
  KeyRing<Config, 2> ring_{shared_};
  Terms stats_ = shared_.take<Terms>();
  Terms deltas_ = shared_.take<Terms>();
  HandOver<T, kRows> partner_ = shared_.take<HandOver<T, kRows>>();
};

}  // namespace treadle::kernels::attention::listed
