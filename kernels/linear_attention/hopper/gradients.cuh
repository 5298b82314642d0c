// The gradients of a chunk's queries, keys and gates, once the walks have left W, dV, the state S at the start of each
// chunk and its gradient D at the end. A block has one chunk and the heads that share its queries and keys, and a
// warpgroup for each 64 columns. In the terms of chunks.cuh, and but for factors that depend on single tokens:
//   dQ = dO S + M K    and    dK = (-dV S + N K) + (W D + M^T Q + N^T K),
// where M is dO W^T G up to the diagonal, and N is -dV W^T G below it.
#pragma once

#include "linear_attention/hopper/gradient_sums.cuh"

namespace treadle::kernels::linear::hopper {

template <class Config>
class Gradients {
 public:
  using Params = GradientProblem;
  static constexpr int kWarpgroups = Config::kColumns / kSlice;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& p) { Gradients(p).run_block(); }

 private:
  using T = typename Config::T;
  using Tile = SharedTile<T, kChunkTokens, kSlice>;
  using KeyTile = SharedTile<T, kChunkTokens, Config::kColumns>;
  using StateTile = PlainTile<T, Config::kColumns>;
  using Operand = RegisterOperand<T, kChunkTokens>;
  using Ring = Pipeline<Config::kStages, kWarpgroups * kWarpgroupWarps>;
  static constexpr int kSlices = Config::kSlices, kPairTiles = 1 + Config::kErases;

  /// A stage: all that belongs to 64 rows of one head's state.
  struct Rows {
    static constexpr int kBytes = kShapeOf<Config>.gradient_stage_bytes();
    static constexpr int kAlignment = Tile::kAlignment;

    uint32_t address;

    TREADLE_DEVICE Tile written() const { return {address}; }
    /// dO for the queries, which are reader 0, and dV for the keys.
    TREADLE_DEVICE Tile gradient_for(int reader) const { return {address + (1 + reader) * Tile::kBytes}; }
    TREADLE_DEVICE StateTile state() const { return {gradient_for(kPairTiles).address}; }
    TREADLE_DEVICE StateTile d_state() const { return {state().address + StateTile::kBytes}; }
    TREADLE_DEVICE Record<Config> gates() const { return {d_state().address + StateTile::kBytes}; }
  };

  /// What the warpgroups, or their warps, find separately.
  enum Part {
    kOfStrength,
    kOfDecay,
    kOfQueryLength,
    kOfKeyLength,
    kOfLastToken,
    kParts = kOfLastToken + kWarpgroupWarps
  };

  TREADLE_DEVICE explicit Gradients(const Params& p) : p_(p) {}

  TREADLE_DEVICE void run_block() {
    const bool is_loader = warp_index() == 0;
    if (is_loader && ptx::elect_one()) {
      ring_.initialize();
      key_load_.initialize();
    }
    publish_barriers();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int groups = p_.heads / p_.heads_per_block;
    first_head_ = ptx::block_index() % groups * p_.heads_per_block;
    chunk_ = chunk_in_slot(p_.sequences, ptx::block_index() / groups);
    if (chunk_.exists()) {
      if (is_loader) load_keys();

      if (is_loader) load_rows(Config::kStages);
      for (int head = first_head_; head < first_head_ + p_.heads_per_block; ++head) {
        prefetch_after(head);
        take_head(head);
        finish_head(head);
        if (is_loader) load_rows(kSlices);
      }
      store_total(sums_.d_q, own(q_), query_norms_, kOfQueryLength, p_.d_q);
      store_total(sums_.d_k, own(k_), key_norms_, kOfKeyLength, p_.d_k);
    }
    clear_unused_tokens<T, kThreads>(p_.sequences, p_.d_q);
    clear_unused_tokens<T, kThreads>(p_.sequences, p_.d_k);
    clear_unused_tokens<float, kThreads>(p_.sequences, p_.d_log_decay);
    clear_unused_tokens<float, kThreads>(p_.sequences, p_.d_strength);
  }

  // ---- Loads ----

  TREADLE_DEVICE void load_keys() const {
    if (!ptx::elect_one()) return;
    const Stage stage = Pipeline<1, 1>(key_load_).acquire(2 * KeyTile::kBytes);
    load_chunk(q_, p_.queries, chunk_, first_head_, stage.full);
    load_chunk(k_, p_.keys, chunk_, first_head_, stage.full);
  }

  TREADLE_DEVICE void load_rows(int stages) {
    const int end = min(requested_ + stages, p_.heads_per_block * kSlices);
#pragma unroll 1
    for (; requested_ < end; ++requested_) {
      const Stage stage = requests_.acquire();
      if (!ptx::elect_one()) continue;
      const int head = first_head_ + requested_ / kSlices, slice = requested_ % kSlices;
      const Rows rows = stages_[stage];
      const int64_t entry = chunk_.entry(p_, head), state = (entry * kSlices + slice) * StateTile::kBytes;
      ptx::mbarrier_arrive_expect_bytes(stage.full, Rows::kBytes);
      load_chunk(rows.written(), p_.written, chunk_, head, stage.full, slice * kSlice);
      load_chunk(rows.gradient_for(0), p_.d_o, chunk_, head, stage.full, slice * kSlice);
      if constexpr (Config::kErases) load_chunk(rows.gradient_for(1), p_.d_v, chunk_, head, stage.full, slice * kSlice);
      ptx::bulk_load(rows.state().address, p_.states + state, StateTile::kBytes, stage.full);
      ptx::bulk_load(rows.d_state().address, p_.d_states + state, StateTile::kBytes, stage.full);
      ptx::bulk_load(rows.gates().address, p_.records + entry * Record<Config>::kBytes, Shape::kGateBytes, stage.full);
    }
  }

  /// The stages are too few to keep memory busy, and a block starts with none filled. So L2 is asked for the next head,
  /// or for the first of the block that is about to take this one's place.
  TREADLE_DEVICE void prefetch_after(int head) const {
    if (warp_index() != kWarpgroups * kWarpgroupWarps - 1) return;
    Chunk chunk = chunk_;
    const bool is_for_next_block = ++head == first_head_ + p_.heads_per_block;
    if (is_for_next_block) {
      if (ptx::block_count() - ptx::block_index() <= p_.resident_blocks) return;
      const int block = ptx::block_index() + p_.resident_blocks, groups = p_.heads / p_.heads_per_block;
      head = block % groups * p_.heads_per_block;
      chunk = chunk_in_slot(p_.sequences, block / groups);
      if (!chunk.exists()) return;
    }
    if constexpr (Config::kDecaysColumns) logs_.prefetch(p_.log_decay, chunk, head);
    if (!ptx::elect_one()) return;
    if (is_for_next_block) {
      prefetch_chunk<KeyTile>(p_.queries, chunk, head);
      prefetch_chunk<KeyTile>(p_.keys, chunk, head);
    }
    using Values = SharedTile<T, kChunkTokens, kSlices * kSlice>;
    prefetch_chunk<Values>(p_.written, chunk, head);
    prefetch_chunk<Values>(p_.d_o, chunk, head);
    if constexpr (Config::kErases) prefetch_chunk<Values>(p_.d_v, chunk, head);
    constexpr int kStateBytes = kSlices * StateTile::kBytes;
    const int64_t entry = chunk.entry(p_, head);
    ptx::bulk_prefetch_l2(p_.states + entry * kStateBytes, kStateBytes);
    ptx::bulk_prefetch_l2(p_.d_states + entry * kStateBytes, kStateBytes);
    ptx::bulk_prefetch_l2(p_.records + entry * Record<Config>::kBytes, Shape::kGateBytes);
  }

  // ---- One head ----

  TREADLE_DEVICE void take_head(int head) {
    if constexpr (Config::kDecaysColumns) {
      if (thread_in_warpgroup() < kSlice)
        logs_.template sum_column<T>(p_.log_decay, chunk_, head, first_column_ + thread_in_warpgroup());
    }
    Pipeline<1, 1>(key_load_).wait();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) rows_[slice] = stages_[ring_.wait()];
    query_norms_ = own_factors(Factor::kQueryNorm);
    key_norms_ = own_factors(Factor::kKeyNorm);
    sums_.start_head(own_factors(Factor::kStrength));

#pragma unroll 1
    for (int reader = warpgroup_; reader < kPairTiles; reader += kWarpgroups) make_pairs(reader);
    ptx::sync_block();
    add_across_chunks();
    if constexpr (Config::kDecaysColumns) {
      by_itself([&] { add_diagonal(); });
      ptx::sync_block();  // The levels overwrite W and dO, which all warpgroups have read.
      logs_.template for_each_level<kSlice>(first_column_, [&](Level level) { add_level(level); });
    } else {
      const auto one = [](int) { return 1.0F; };
      add_within_chunk(own(q_), own(k_), own(k_), [](int) { return true; }, one, one);
    }
  }

  TREADLE_DEVICE Pair own_factors(Factor factor) const {
    return make_vec<2>([&](int half) { return rows_[0].gates()[factor].load(own_row(half)); });
  }

  /// Of the thread's rows of M or N, and of dO S or dV S.
  TREADLE_DEVICE Pair reader_factors(int reader) const {
    return make_vec<2>(
        [&](int half) { return reader == 0 ? query_norms_[half] * float(p_.scale) : -key_norms_[half]; });
  }

  template <class Tiled>
  TREADLE_DEVICE auto own(Tiled tile) const {
    return tile.template columns<kSlice>(first_column_);
  }

  /// The sum over the slices of the products of what `left` and `right` pick from each.
  template <class Left, class Right>
  TREADLE_DEVICE void multiply(Square& product, Left left, Right right) const {
    wgmma::fence(product);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      wgmma::issue(product, left(rows_[slice]), right(rows_[slice]), slice > 0);
    wgmma::commit();
    wgmma::wait<0>(product);
  }

  /// M or N, with all factors but the strengths' powers of two, and G only if it is the same for all columns.
  TREADLE_DEVICE void make_pairs(int reader) const {
    Square pairs;
    multiply(pairs, [&](Rows rows) { return rows.gradient_for(reader); }, [](Rows rows) { return rows.written(); });
    const Record<Config> gates = rows_[0].gates();
    const Square norms = along_rows(gates[Factor::kKeyNorm]), strengths = along_rows(gates[Factor::kStrength]);
    const Pair factors = reader_factors(reader);
    if constexpr (!Config::kDecaysColumns) {
      const Pair later = own_factors(Factor::kLogDecay);
      const Square earlier = along_rows(gates[Factor::kLogDecay]);
      pairs =
          make_fragment([&](int i) { return pairs[i] * ptx::exp2_approx(later[Square::row_half(i)] - earlier[i]); });
    }
    store_fragment(pairs_[reader], make_fragment([&](int i) {
                     const float writer = norms[i] * SplitStrength::of(strengths[i]).mantissa;
                     return is_below_diagonal(i, reader) ? pairs[i] * writer * factors[Square::row_half(i)] : 0;
                   }));
  }

  TREADLE_DEVICE Square decays_from_start() const {
    if constexpr (Config::kDecaysColumns) {
      return logs_.from_start(first_column_);
    } else {
      const Pair logs = own_factors(Factor::kLogDecay);
      const Pair decays{{ptx::exp2_approx(logs[0]), ptx::exp2_approx(logs[1])}};
      return make_fragment([&](int i) { return decays[Square::row_half(i)]; });
    }
  }

  TREADLE_DEVICE Square decays_to_end() const {
    if constexpr (Config::kDecaysColumns) {
      return logs_.to_end(first_column_);
    } else {
      const Pair logs = own_factors(Factor::kLogDecay);
      const Pair decays{{ptx::exp2_approx(last_log(0) - logs[0]), ptx::exp2_approx(last_log(0) - logs[1])}};
      return make_fragment([&](int i) { return decays[Square::row_half(i)]; });
    }
  }

  TREADLE_DEVICE float last_log(int column) const {
    if constexpr (Config::kDecaysColumns)
      return ptx::load_shared<float>(logs_.address_of(kChunkTokens - 1, first_column_ + column));
    else
      return rows_[0].gates()[Factor::kLogDecay].load(kChunkTokens - 1);
  }

  /// Runs `work` under a condition that always holds. Given several terms in one straight run of code, ptxas starts the
  /// later products before it has added up the earlier, and spills.
  template <class Work>
  TREADLE_DEVICE void by_itself(Work work) const {
    int heads = p_.heads;
    ptx::pin(heads);
    if (heads > 0) work();
  }

  /// The terms with S and D.
  TREADLE_DEVICE void add_across_chunks() {
    const auto one = [](int) { return 1.0F; };
#pragma unroll
    for (int reader = 0; reader < kPairTiles; ++reader) {
      by_itself([&] {
        Square gradient;
        multiply(
            gradient, [&](Rows rows) { return rows.gradient_for(reader); },
            [&](Rows rows) { return wgmma::transposed(own(rows.state())); });
        const Square decays = decays_from_start();
        const Pair factors = reader_factors(reader);
        gradient = make_fragment([&](int i) { return gradient[i] * (decays[i] * factors[Square::row_half(i)]); });
        sums_.add_reader(reader == 0 ? sums_.d_q : sums_.d_k, gradient, own(reader == 0 ? q_ : k_), one);
      });
    }
    by_itself([&] {
      Square gradient;
      multiply(
          gradient, [](Rows rows) { return rows.written(); },
          [&](Rows rows) { return wgmma::transposed(own(rows.d_state())); });
      const Square decays = decays_to_end();
      gradient = make_fragment([&](int i) {
        const int half = Square::row_half(i);
        return gradient[i] * (decays[i] * (key_norms_[half] * sums_.strengths[half].mantissa));
      });
      sums_.add_writer(gradient, own(k_), one);
      by_itself([&] { sum_for_last_token(gradient); });
    });
  }

  /// The last token's summed log decay also scales S, and all that is written, on their way to the end of the chunk.
  TREADLE_DEVICE void sum_for_last_token(const Square& writer_gradient) const {
    constexpr int kSums = Config::kDecaysColumns ? Square::kRegisters / 2 : 1;
    const auto place = [](int i) { return (i / 4 * 2 + i % 2) % kSums; };
    const auto column = [](int sum) { return Square::column(sum / 2 * 4 + sum % 2); };
    float sums[kSums] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Square state = to_floats(load_operand(own(rows_[slice].state())));
      const Square d_state = to_floats(load_operand(own(rows_[slice].d_state())));
#pragma unroll
      for (int i = 0; i < Square::kRegisters; ++i) sums[place(i)] += state[i] * d_state[i];
    }
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) sums[sum] *= ptx::exp2_approx(last_log(column(sum)));
    const Square keys = to_floats(load_operand(own(k_)));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) sums[place(i)] += writer_gradient[i] * sums_.power(i) * keys[i];
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      constexpr int kLeastDistance = Config::kDecaysColumns ? kLanesPerRow : 1;
#pragma unroll
      for (int distance = kLeastDistance; distance < kWarpThreads; distance *= 2)
        sums[sum] += ptx::shuffle_xor(sums[sum], distance);
      if (ptx::lane_index() < kLeastDistance)
        part(kOfLastToken + warp_in_warpgroup(), warpgroup_).store(column(sum), sums[sum]);
    }
  }

  /// The terms with M and N, over the pairs of tokens that `has_pair` picks. The tiles are q and k times `factor(i)`,
  /// and k times `writer_factor(i)`.
  template <class Keys, class HasPair, class Scale, class WriterScale>
  TREADLE_DEVICE void add_within_chunk(Keys q, Keys k, Keys writers, HasPair has_pair, Scale factor,
                                       WriterScale writer_factor) {
    const auto picked = [&](Operand pairs) {
#pragma unroll
      for (int i = 0; i < Square::kRegisters; i += 2) {
        pairs.steps[i / 8][i / 2 % 4] &= (has_pair(i) ? 0xFFFFU : 0) | (has_pair(i + 1) ? 0xFFFF0000U : 0);
      }
      return pairs;
    };
#pragma unroll
    for (int reader = 0; reader < kPairTiles; ++reader) {
      by_itself([&] {
        Square gradient;
        Operand pairs = with_powers(picked(load_operand(pairs_[reader])));
        wgmma::multiply(gradient, pairs, wgmma::transposed(writers));
        wgmma::wait<0>(gradient, pairs);
        sums_.add_reader(reader == 0 ? sums_.d_q : sums_.d_k, gradient, reader == 0 ? q : k, factor);
      });
    }
    by_itself([&] {
      Square gradient;
      Operand transposes[kPairTiles];
#pragma unroll
      for (int reader = 0; reader < kPairTiles; ++reader)
        transposes[reader] = picked(load_operand_transposed(pairs_[reader]));
      wgmma::fence(gradient, transposes);
#pragma unroll
      for (int reader = 0; reader < kPairTiles; ++reader)
        wgmma::issue(gradient, transposes[reader], wgmma::transposed(reader == 0 ? q : k), reader > 0);
      wgmma::commit();
      wgmma::wait<0>(gradient, transposes);
      sums_.add_writer(gradient, writers, writer_factor);
    });
  }

  TREADLE_DEVICE Operand with_powers(Operand pairs) const {
    const Square strengths = along_rows(rows_[0].gates()[Factor::kStrength]);
    const Operand powers = to_operand<T>(make_fragment([&](int i) { return SplitStrength::of(strengths[i]).power; }));
#pragma unroll
    for (int i = 0; i < 4 * Operand::kSteps; ++i)
      pairs.steps[i / 4][i % 4] = ptx::mul_packed<T>(pairs.steps[i / 4][i % 4], powers.steps[i / 4][i % 4]);
    return pairs;
  }

  /// The decayed queries and keys take the place of the warpgroup's columns of S and D, and of W or dO.
  TREADLE_DEVICE void add_level(Level level) {
    const auto q = own(rows_[0].state()), k = own(rows_[0].d_state());
    const decltype(k) writers{rows_[0].written().address + warpgroup_ * Tile::kBytes};
    const Square decays = logs_.across_middle(level, first_column_);
    const auto factor = [&](int i) { return decays[i]; };
    const auto writer_factor = [&](int i) { return level.as_writer(decays[i]); };
    const auto decayed = [&](KeyTile tile, auto by) {
      const Square values = to_floats(load_operand(own(tile)));
      return make_fragment([&](int i) { return values[i] * by(i); });
    };
    sync_own_warpgroup();
    store_fragment(q, decayed(q_, factor));
    store_fragment(k, decayed(k_, factor));
    store_fragment(writers, decayed(k_, writer_factor));
    ptx::fence_proxy_async();
    sync_own_warpgroup();
    add_within_chunk(q, k, writers, [&](int i) { return level.has_pair(i); }, factor, writer_factor);
  }

  /// What each token reads of its own write, which is in no level and does not decay.
  TREADLE_DEVICE void add_diagonal() {
    const Pair pairs = make_vec<2>([&](int half) {
      return ptx::to_float(ptx::load_shared<T>(pairs_[0].address_of(own_row(half), own_row(half))));
    });
    const Square q = to_floats(load_operand(own(q_))), k = to_floats(load_operand(own(k_)));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      const float pair = pairs[Square::row_half(i)];
      sums_.d_q[i] += pair * sums_.power(i) * k[i];
      sums_.d_k[i] += pair * sums_.power(i) * q[i];
      sums_.d_strengths[Square::row_half(i)] += pair * q[i] * k[i];
    }
  }

  // ---- Results ----

  TREADLE_DEVICE void sync_own_warpgroup() const { sync_warpgroup(1 + warpgroup_); }

  TREADLE_DEVICE SharedArray<float, kSlice> part(int kind, int warpgroup) const {
    return parts_[kind * kWarpgroups + warpgroup];
  }

  TREADLE_DEVICE void share_rows(Part kind, Pair parts) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_of_row(parts[half]);
      if (leads_rows()) part(kind, warpgroup_).store(own_row(half), sum);
    }
  }

  TREADLE_DEVICE float total(int kind, int index) const {
    float sum = 0;
#pragma unroll
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) sum += part(kind, warpgroup).load(index);
    return sum;
  }

  TREADLE_DEVICE void store_gate(const Tokens& tensor, int head, int token, int feature, float value) const {
    if (token < chunk_.tokens() && feature < tensor.features)
      store_element(tensor.data, tensor.offset_of(chunk_.first_token() + token, head) + feature, value);
  }

  /// A token's log decay is part of the sums of all tokens from it to the last.
  TREADLE_DEVICE void finish_head(int head) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) ring_.release_oldest();
    share_rows(kOfStrength, make_vec<2>([&](int half) {
                 return sums_.d_strengths[half] * ptx::rcp_approx(sums_.strengths[half].mantissa);
               }));
    if constexpr (Config::kDecaysColumns) {  // The last level's barriers came after all reads of the logs.
#pragma unroll
      for (int i = 0; i < Square::kRegisters; i += 2)
        ptx::store_shared(logs_.address_of(Square::row(i), first_column_ + Square::column(i)),
                          Pair{{sums_.changes[i], sums_.changes[i + 1]}});
    } else {
      share_rows(kOfDecay, {{sums_.changes[0], sums_.changes[1]}});
    }
    ptx::sync_block();

    const int thread = thread_in_warpgroup();
    if (warpgroup_ == 0 && thread >= kChunkTokens)
      store_gate(p_.d_strength, head, thread - kChunkTokens, 0, total(kOfStrength, thread - kChunkTokens));
    float sum = 0;
    if constexpr (Config::kDecaysColumns) {
      if (thread >= kSlice) return;
#pragma unroll
      for (int warp = 0; warp < kWarpgroupWarps; ++warp) sum += part(kOfLastToken + warp, warpgroup_).load(thread);
#pragma unroll 8
      for (int token = kChunkTokens - 1; token >= 0; --token) {
        sum += ptx::load_shared<float>(logs_.address_of(token, first_column_ + thread));
        store_gate(p_.d_log_decay, head, token, first_column_ + thread, sum);
      }
    } else if (warp_index() == 1) {
#pragma unroll
      for (int warp = 0; warp < kWarpgroupWarps; ++warp) sum += total(kOfLastToken + warp, 0);
      const int token = kChunkTokens - 1 - 2 * ptx::lane_index();
      const Pair from_end = running_sums({{total(kOfDecay, token), total(kOfDecay, token - 1)}});
      store_gate(p_.d_log_decay, head, token, 0, sum + from_end[0]);
      store_gate(p_.d_log_decay, head, token - 1, 0, sum + from_end[1]);
    }
  }

  /// The gradient passes through the tile of its input, which nothing needs any more.
  TREADLE_DEVICE void store_total(Square gradient, Tile input, Pair norms, Part kind, const Tokens& tensor) const {
    if constexpr (Config::kNormalizes) {
      const Square values = to_floats(load_operand(input));
      Pair along{};
#pragma unroll
      for (int i = 0; i < Square::kRegisters; ++i) along[Square::row_half(i)] += gradient[i] * values[i];
      share_rows(kind, along);
      ptx::sync_block();
      along = make_vec<2>([&](int half) { return total(kind, own_row(half)) * norms[half] * norms[half]; });
      gradient = make_fragment([&](int i) { return gradient[i] - values[i] * along[Square::row_half(i)]; });
    }
    store_fragment(input, gradient);
    sync_own_warpgroup();
    store_chunk(input, tensor, chunk_, first_head_, first_column_);
  }

  using Stages = Staged<Rows, Config::kStages>;
  using Logs = ColumnLogs<Config::kDecaysColumns ? Config::kColumns : 0>;
  using Parts = Staged<SharedArray<float, kSlice>, kParts * kWarpgroups>;

  const Params& p_;
  SharedAllocator shared_;
  KeyTile q_ = shared_.take<KeyTile>(), k_ = shared_.take<KeyTile>();
  Staged<Tile, kPairTiles> pairs_ = shared_.take<Staged<Tile, kPairTiles>>();
  Stages stages_ = shared_.take<Stages>();
  Logs logs_ = shared_.take<Logs>();
  Parts parts_ = shared_.take<Parts>();
  Ring ring_ = shared_.take<Ring>(), requests_ = ring_;
  Pipeline<1, 1> key_load_ = shared_.take<Pipeline<1, 1>>();

  int warpgroup_ = warpgroup_index(), first_column_ = warpgroup_ * kSlice;
  Chunk chunk_;
  int first_head_, requested_ = 0;
  Rows rows_[kSlices];
  Pair query_norms_, key_norms_;
  GradientSums<Config> sums_;
};

}  // namespace treadle::kernels::linear::hopper
