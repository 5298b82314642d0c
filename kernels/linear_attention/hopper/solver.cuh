// A warpgroup makes the record of a chunk from its queries, keys and gates.
#pragma once

#include "linear_attention/hopper/decays.cuh"
#include "linear_attention/hopper/inverse.cuh"

namespace treadle::kernels::linear::hopper {

/// What a thread fetches of one head's gates, well before it needs them.
struct Gates {
  Pair log_decays;  ///< Of the two tokens at twice its lane, if there is one decay for all columns.
  Pair strengths;   ///< Of its own rows.

  template <class Config>
  static TREADLE_DEVICE Gates fetch(const Problem& p, const Chunk& chunk, int head) {
    return {make_vec<2>([&](int i) {
              return Config::kDecaysColumns ? 0 : gate_at(p.log_decay, chunk, head, 2 * ptx::lane_index() + i);
            }),
            make_vec<2>([&](int half) { return gate_at(p.strength, chunk, head, own_row(half)); })};
  }
};

template <class Config>
class Solver {
 public:
  using T = typename Config::T;
  using Tile = SharedTile<T, kChunkTokens, Config::kColumns>;
  static constexpr int kBarrier = 1;

  TREADLE_DEVICE Solver(SharedAllocator& shared, float scale)
      : logs_(shared.take<Vector>()),
        writers_(shared.take<Vector>()),
        triangle_(shared.take<MaybeTriangle>()),
        scale_(scale) {}

  /// With one decay, the products serve every head that shares the queries and keys.
  TREADLE_DEVICE void multiply(Tile q, Tile k) {
    measure(q, k);
    wgmma::fence(key_pairs_, query_pairs_);
    if constexpr (Config::kErases) wgmma::issue(key_pairs_, k, k, false);
    wgmma::issue(query_pairs_, q, k, false);
    wgmma::commit();
    wgmma::wait<0>(key_pairs_, query_pairs_);
  }

  template <class Store>
  TREADLE_DEVICE void solve(const Gates& gates, Record<Config> record, Store store) const {
    const Pair sums = running_sums({{in_base_2(gates.log_decays[0]), in_base_2(gates.log_decays[1])}});
    const float last = ptx::shuffle(sums[1], kWarpThreads - 1);
    const Pair logs = make_vec<2>([&](int half) {
      const Pair both = ptx::shuffle(sums, own_row(half) / 2);
      return own_row(half) % 2 == 0 ? both[0] : both[1];
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half);
      const float from_start = ptx::exp2_approx(logs[half]);
      if (!leads_rows()) continue;
      logs_.store(row, logs[half]);
      store(record[Factor::kLogDecay].address_of(row), logs[half]);
      store(record[Factor::kRecall].address_of(row), from_start * key_norms_[half]);
      store(record[Factor::kRead].address_of(row), from_start * query_norms_[half] * scale_);
      store(record[Factor::kWrite].address_of(row), ptx::exp2_approx(last - logs[half]) * writer(gates, half));
    }
    store(record[Factor::kDecay].address_of(thread_in_warpgroup()), ptx::exp2_approx(last));
    finish(gates, record, store, [&](int i) {
      const Pair earlier = ptx::load_shared<Pair>(logs_.address_of(Square::column(i)));
      return make_vec<2>([&](int j) { return ptx::exp2_approx(logs[Square::row_half(i)] - earlier[j]); });
    });
  }

  /// The two steps above for a decay for each column. `spare` is overwritten.
  template <class Store>
  TREADLE_DEVICE void solve(Tile q, Tile k, Tile spare, ColumnLogs<Config::kColumns> logs, const Gates& gates,
                            Record<Config> record, Store store) {
    measure(q, k);
    if (thread_in_warpgroup() < Config::kColumns) {
      const float last = ptx::load_shared<float>(logs.address_of(kChunkTokens - 1, thread_in_warpgroup()));
      store(record[Factor::kDecay].address_of(thread_in_warpgroup()), ptx::exp2_approx(last));
    }
#pragma unroll 1
    for (int first = 0; first < Config::kColumns; first += kSlice) {
      const auto keep = [&](Factor factor, Tile tile, const Square& decays, Pair row_factors) {
        const Square values = slice_of(tile, first);
        store_plain(store, record.weighted(factor).template columns<kSlice>(first),
                    to_operand<T>(make_fragment(
                        [&](int i) { return values[i] * decays[i] * row_factors[Square::row_half(i)]; })));
      };
      const Square from_start = logs.from_start(first);
      keep(Factor::kRecall, k, from_start, key_norms_);
      keep(Factor::kRead, q, from_start, {{query_norms_[0] * scale_, query_norms_[1] * scale_}});
      keep(Factor::kWrite, k, logs.to_end(first), {{writer(gates, 0), writer(gates, 1)}});
    }

    const Pair diagonal = row_products(q, k);
    query_pairs_ = make_fragment([&](int i) { return diagonal[Square::row_half(i)]; });
    key_pairs_ = {};
    logs.template for_each_level<Config::kColumns>(0, [&](Level level) { multiply_level(level, q, k, spare, logs); });
    finish(gates, record, store, [](int) { return Pair{{1, 1}}; });
  }

 private:
  using Vector = SharedArray<float, kChunkTokens>;
  using MaybeTriangle = Conditional<Config::kErases, Triangle, SharedArray<float, 0>>;

  static TREADLE_DEVICE Square slice_of(Tile tile, int first) {
    return to_floats(load_operand(tile.template columns<kSlice>(first)));
  }

  template <bool kAreSame = false>
  static TREADLE_DEVICE Pair row_products(Tile a, Tile b) {
    Accumulator<16> sums{};
    add_row_products<kAreSame>(sums, a, b);
    return diagonal_of(sums);
  }

  TREADLE_DEVICE void measure(Tile q, Tile k) {
    if constexpr (Config::kNormalizes) {
      const auto norms = [](Pair squares) {
        return make_vec<2>([&](int half) { return ptx::rsqrt_approx(squares[half] + float(kLengthEpsilon)); });
      };
      query_norms_ = norms(row_products<true>(q, q));
      key_norms_ = norms(row_products<true>(k, k));
    }
  }

  TREADLE_DEVICE float writer(const Gates& gates, int half) const { return gates.strengths[half] * key_norms_[half]; }

  TREADLE_DEVICE void multiply_level(Level level, Tile q, Tile k, Tile keys, ColumnLogs<Config::kColumns> logs) {
    RegisterOperand<T, kSlice> queries[Tile::kPanels], readers[Tile::kPanels];
#pragma unroll
    for (int first = 0; first < Config::kColumns; first += kSlice) {
      const Square decays = logs.across_middle(level, first);
      const auto decayed = [&](const Square& x) {
        return to_operand<T>(make_fragment([&](int i) { return x[i] * decays[i]; }));
      };
      const Square values = slice_of(k, first);
      store_fragment(keys.template columns<kSlice>(first),
                     make_fragment([&](int i) { return values[i] * level.as_writer(decays[i]); }));
      readers[first / kSlice] = decayed(values);
      queries[first / kSlice] = decayed(slice_of(q, first));
    }
    ptx::fence_proxy_async();
    sync_warpgroup(kBarrier);

    Square of_keys, of_queries;
    wgmma::fence(of_keys, of_queries, queries, readers);
#pragma unroll
    for (int first = 0; first < Config::kColumns; first += kSlice) {
      wgmma::issue(of_keys, readers[first / kSlice], keys.template columns<kSlice>(first), first > 0);
      wgmma::issue(of_queries, queries[first / kSlice], keys.template columns<kSlice>(first), first > 0);
    }
    wgmma::commit();
    wgmma::wait<0>(of_keys, of_queries, queries, readers);
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      const bool is_found = level.has_pair(i);
      key_pairs_[i] = is_found ? of_keys[i] : key_pairs_[i];
      query_pairs_[i] = is_found ? of_queries[i] : query_pairs_[i];
    }
    sync_warpgroup(kBarrier);  // Every warp reads all the keys, which the next level overwrites.
  }

  /// `decays(i)` is what the products in registers i and i + 1 still lack. Above the diagonal it may be infinite.
  template <class Store, class Decays>
  TREADLE_DEVICE void finish(const Gates& gates, Record<Config> record, Store store, Decays decays) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!leads_rows()) continue;
      writers_.store(own_row(half), writer(gates, half));
      store(record[Factor::kKeyNorm].address_of(own_row(half)), key_norms_[half]);
      store(record[Factor::kQueryNorm].address_of(own_row(half)), query_norms_[half]);
      store(record[Factor::kStrength].address_of(own_row(half)), gates.strengths[half]);
    }
    sync_warpgroup(kBarrier);

    Square lower;
    const Square reads = make_fragment_of_pairs([&](int i) {
      const Pair decay = decays(i), writers = ptx::load_shared<Pair>(writers_.address_of(Square::column(i)));
      const int half = Square::row_half(i);
      return make_vec<2>([&](int j) {
        const float weight = decay[j] * writers[j];
        if constexpr (Config::kErases)
          lower[i + j] = is_below_diagonal(i + j, 1) ? key_pairs_[i + j] * weight * key_norms_[half] : 0;
        return is_below_diagonal(i + j, 0) ? query_pairs_[i + j] * weight * (query_norms_[half] * scale_) : 0;
      });
    });
    store_plain(store, record.reads(), to_operand<T>(reads));
    if constexpr (Config::kErases) triangle_.start(lower);
    sync_warpgroup(kBarrier);  // It also keeps the next chunk's vectors from overtaking the readers of these.
    if constexpr (Config::kErases) store_plain(store, record.inverse(), to_operand<T>(triangle_.finish()));
  }

  Vector logs_, writers_;
  MaybeTriangle triangle_;
  float scale_;
  Pair query_norms_{{1, 1}}, key_norms_{{1, 1}};
  Square key_pairs_, query_pairs_;
};

}  // namespace treadle::kernels::linear::hopper
