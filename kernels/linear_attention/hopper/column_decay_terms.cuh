// The terms of one head's gradients, where each column has its own decay. Those with M and N go by levels.
#pragma once

#include "linear_attention/hopper/gradient_head.cuh"

namespace treadle::kernels::linear::hopper {

/// It has the interface of OneDecayTerms.
template <class Config>
class ColumnDecayTerms {
  using Head = GradientHead<Config>;
  using Parts = typename Head::Parts;
  using Operand = typename Head::Operand;
  using Logs = ColumnLogs<Config::kColumns>;
  static constexpr int kReaders = Head::kReaders;

 public:
  TREADLE_DEVICE explicit ColumnDecayTerms(SharedAllocator& shared) : logs_(shared.take<Logs>()) {}

  TREADLE_DEVICE void prefetch(const Problem& p, const Chunk& chunk, int index) const {
    Logs::prefetch(p.log_decay, chunk, index);
  }

  TREADLE_DEVICE void load(const Problem& p, const Chunk& chunk, int index, const Head& head) {
    heads_ = p.heads;
    if (thread_in_warpgroup() < kSlice)
      logs_.template sum_column<typename Config::T>(p.log_decay, chunk, index,
                                                    head.first_column() + thread_in_warpgroup());
  }

  template <class Release>
  TREADLE_DEVICE void add(Head& head, float scale, Release release) {
    changes_ = {};
    typename Head::Pairs pairs;
    multiply(pairs, [&] { head.issue_pairs(pairs); });
    head.store_pairs(pairs, scale);
    ptx::sync_block();
    add_across_chunks(head, scale);
    by_itself([&] { add_diagonal(head); });
    ptx::sync_block();  // The levels overwrite W and dO, which all warpgroups have read.
    logs_.template for_each_level<kSlice>(head.first_column(), [&](Level level) { add_level(head, level); });
#pragma unroll
    for (int i = 0; i < Square::kRegisters; i += 2) {  // The last level's barriers came after all reads of the logs.
      ptx::store_shared(logs_.address_of(Square::row(i), head.first_column() + Square::column(i)),
                        Pair{{changes_[i], changes_[i + 1]}});
    }
    release();
  }

  TREADLE_DEVICE void store_log_decays(const Tokens& tensor, const Chunk& chunk, int index, const Head& head) const {
    const int thread = thread_in_warpgroup(), column = head.first_column() + thread;
    if (thread >= kSlice) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarpgroupWarps; ++warp)
      sum += head.parts.of(Parts::kOfLastToken + warp, head.warpgroup).load(thread);
    const auto changes =
        make_vec<kChunkTokens>([&](int token) { return ptx::load_shared<float>(logs_.address_of(token, column)); });
    const int tokens = column < tensor.features ? chunk.tokens() : 0;
    float* next =
        static_cast<float*>(tensor.data) + tensor.offset_of(chunk.first_token() + kChunkTokens - 1, index) + column;
#pragma unroll
    for (int token = kChunkTokens - 1; token >= 0; --token, next -= tensor.token_stride) {
      sum += changes[token];
      if (token < tokens) ptx::store_global(next, sum);
    }
  }

 private:
  /// Runs `work` under a condition that always holds. Given several terms in one straight run of code, ptxas starts the
  /// later products before it has added up the earlier, and spills.
  template <class Work>
  TREADLE_DEVICE void by_itself(Work work) const {
    int heads = heads_;
    ptx::pin(heads);
    if (heads > 0) work();
  }

  template <class Product, class Issue>
  static TREADLE_DEVICE void multiply(Product& product, Issue issue) {
    wgmma::fence(product);
    issue();
    wgmma::commit();
    wgmma::wait<0>(product);
  }

  // `gradient` is that of the tile, whose elements are those of q or k times `factor(i)`.

  template <class Tile, class Scale>
  TREADLE_DEVICE void add_reader(Square& total, const Square& gradient, Tile tile, Scale factor) {
    const Square values = to_floats(load_operand(tile));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      total[i] += gradient[i] * factor(i);
      changes_[i] += gradient[i] * values[i];
    }
  }

  /// The gradient lacks the powers of two of the strengths.
  template <class Tile, class Scale>
  TREADLE_DEVICE void add_writer(Head& head, const Square& gradient, Tile tile, Scale factor) {
    const Square values = to_floats(load_operand(tile));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      const float whole = gradient[i] * head.strengths[Square::row_half(i)].power;
      head.d_k[i] += whole * factor(i);
      changes_[i] -= whole * values[i];
      head.d_strengths[Square::row_half(i)] += gradient[i] * values[i];
    }
  }

  /// The terms with S and D.
  TREADLE_DEVICE void add_across_chunks(Head& head, float scale) {
    const auto one = [](int) { return 1.0F; };
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      by_itself([&] {
        Square gradient;
        multiply(gradient, [&] { head.issue_reader(gradient, reader); });
        const Square decays = logs_.from_start(head.first_column());
        gradient = make_fragment(
            [&](int i) { return gradient[i] * (decays[i] * head.reader_factor(reader, Square::row_half(i), scale)); });
        add_reader(head.total_of(reader), gradient, head.own_reader(reader), one);
      });
    }
    by_itself([&] {
      Square gradient;
      multiply(gradient, [&] { head.issue_writer(gradient); });
      const Square decays = logs_.to_end(head.first_column());
      gradient =
          make_fragment([&](int i) { return gradient[i] * (decays[i] * head.writer_factor(Square::row_half(i))); });
      add_writer(head, gradient, head.own(head.k), one);
      by_itself([&] { sum_for_last_token(head, gradient); });
    });
  }

  /// The last token's summed log decay also scales S, and all that is written, on their way to the end of the chunk.
  TREADLE_DEVICE void sum_for_last_token(const Head& head, const Square& writer_gradient) const {
    constexpr int kSums = Square::kRegisters / 2;
    const auto place = [](int i) { return i / 4 * 2 + i % 2; };
    const auto column = [](int sum) { return Square::column(sum / 2 * 4 + sum % 2); };
    float sums[kSums] = {};
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice) {
      const Square state = to_floats(load_operand(head.own(head.rows[slice].state())));
      const Square d_state = to_floats(load_operand(head.own(head.rows[slice].d_state())));
#pragma unroll
      for (int i = 0; i < Square::kRegisters; ++i) sums[place(i)] += state[i] * d_state[i];
    }
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      const uint32_t last_log = logs_.address_of(kChunkTokens - 1, head.first_column() + column(sum));
      sums[sum] *= ptx::exp2_approx(ptx::load_shared<float>(last_log));
    }
    const Square keys = to_floats(load_operand(head.own(head.k)));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i)
      sums[place(i)] += writer_gradient[i] * head.strengths[Square::row_half(i)].power * keys[i];
#pragma unroll
    for (int distance = kLanesPerRow; distance < kWarpThreads; distance *= 2) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) sums[sum] += ptx::shuffle_xor(sums[sum], distance);
    }
    if (ptx::lane_index() >= kLanesPerRow) return;
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum)
      head.parts.of(Parts::kOfLastToken + warp_in_warpgroup(), head.warpgroup).store(column(sum), sums[sum]);
  }

  /// The terms with M and N. The decayed queries and keys take the place of the warpgroup's columns of S and D, and of
  /// W or dO.
  TREADLE_DEVICE void add_level(Head& head, Level level) {
    using Tile = PlainTile<typename Config::T, kSlice>;
    const Tile readers[] = {head.own(head.rows[0].state()), head.own(head.rows[0].d_state())};
    const Tile writers{head.rows[0].written().address + head.warpgroup * Tile::kBytes};
    const Square decays = logs_.across_middle(level, head.first_column());
    const auto factor = [&](int i) { return decays[i]; };
    const auto writer_factor = [&](int i) { return level.as_writer(decays[i]); };
    const auto decayed = [&](auto tile, auto by) {
      const Square values = to_floats(load_operand(tile));
      return make_fragment([&](int i) { return values[i] * by(i); });
    };
    const auto picked = [&](Operand pairs) {
#pragma unroll
      for (int i = 0; i < Square::kRegisters; i += 2)
        pairs.steps[i / 8][i / 2 % 4] &= (level.has_pair(i) ? 0xFFFFU : 0) | (level.has_pair(i + 1) ? 0xFFFF0000U : 0);
      return pairs;
    };
    head.sync_own_warpgroup();
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader)
      store_fragment(readers[reader], decayed(head.own_reader(reader), factor));
    store_fragment(writers, decayed(head.own(head.k), writer_factor));
    ptx::fence_proxy_async();
    head.sync_own_warpgroup();

#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      by_itself([&] {
        Square gradient;
        Operand pairs = Head::times(picked(load_operand(head.pairs[reader])), head.powers());
        wgmma::multiply(gradient, pairs, wgmma::transposed(writers));
        wgmma::wait<0>(gradient, pairs);
        add_reader(head.total_of(reader), gradient, readers[reader], factor);
      });
    }
    by_itself([&] {
      Square gradient;
      Operand transposes[kReaders];
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader)
        transposes[reader] = picked(load_operand_transposed(head.pairs[reader]));
      wgmma::fence(gradient, transposes);
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader)
        wgmma::issue(gradient, transposes[reader], wgmma::transposed(readers[reader]), reader > 0);
      wgmma::commit();
      wgmma::wait<0>(gradient, transposes);
      add_writer(head, gradient, writers, writer_factor);
    });
  }

  /// What each token reads of its own write, which is in no level and does not decay.
  static TREADLE_DEVICE void add_diagonal(Head& head) {
    const Pair pairs = make_vec<2>([&](int half) {
      return ptx::to_float(
          ptx::load_shared<typename Config::T>(head.pairs[0].address_of(own_row(half), own_row(half))));
    });
    const Square q = to_floats(load_operand(head.own(head.q))), k = to_floats(load_operand(head.own(head.k)));
#pragma unroll
    for (int i = 0; i < Square::kRegisters; ++i) {
      const int half = Square::row_half(i);
      head.d_q[i] += pairs[half] * head.strengths[half].power * k[i];
      head.d_k[i] += pairs[half] * head.strengths[half].power * q[i];
      head.d_strengths[half] += pairs[half] * q[i] * k[i];
    }
  }

  Logs logs_;
  int heads_;
  Square changes_;  // The gradient of the summed log decay.
};

}  // namespace treadle::kernels::linear::hopper
