// The terms of one head's gradients, where all columns have the same decay. That makes a factor for each row of the
// terms with S and D, so those with M and N go into the same accumulators.
#pragma once

#include "linear_attention/hopper/gradient_head.cuh"

namespace treadle::kernels::linear::hopper {

template <class Config>
class OneDecayTerms {
  using Head = GradientHead<Config>;
  using Parts = typename Head::Parts;
  static constexpr int kReaders = Head::kReaders;

 public:
  TREADLE_DEVICE explicit OneDecayTerms(SharedAllocator&) {}

  TREADLE_DEVICE void prefetch(const Problem&, const Chunk&, int) const {}
  TREADLE_DEVICE void load(const Problem&, const Chunk&, int, const Head&) const {}

  /// All threads call `release` together, once the stages have been read.
  template <class Release>
  TREADLE_DEVICE void add(Head& head, float scale, Release release) const {
    Square readers[kReaders], writer;
    multiply_stages(head, readers, writer, scale);
    const Pair logs = head.own_factors(Factor::kLogDecay);
    const float last_log = head.rows[0].gates()[Factor::kLogDecay].load(kChunkTokens - 1);
    // The last token's summed log decay also scales S, and all that is written, on their way to the end of the chunk.
    float of_last = product_of_states(head) * ptx::exp2_approx(last_log);
    const auto powers = head.powers();
    wgmma::wait<0>(readers, writer);
    ptx::fence_proxy_async();
    release();

    typename Head::Operand pairs[kReaders];
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader)
      pairs[reader] = Head::times(load_operand(head.pairs[reader]), powers);
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      scale_rows(readers[reader],
                 [&](int half) { return head.reader_factor(reader, half, scale) * ptx::exp2_approx(logs[half]); });
      wgmma::accumulate(readers[reader], pairs[reader], wgmma::transposed(head.own(head.k)));
    }
    scale_rows(writer, [&](int half) { return head.writer_factor(half) * ptx::exp2_approx(last_log - logs[half]); });
    const Pair written = own_products(writer, head.own(head.k));
    of_last += written[0] * head.strengths[0].power + written[1] * head.strengths[1].power;
    wgmma::fence(writer);
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader)
      wgmma::issue(writer, wgmma::transposed(head.pairs[reader]), wgmma::transposed(head.own_reader(reader)));
    wgmma::commit();
    of_last = reduce_lanes(of_last, [](float a, float b) { return a + b; });

    Pair changes{};
    wgmma::wait<1>(readers, pairs);
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      const Pair products = own_products(readers[reader], head.own_reader(reader));
      changes = {{changes[0] + products[0], changes[1] + products[1]}};
      head.total_of(reader) = make_fragment([&](int i) { return head.total_of(reader)[i] + readers[reader][i]; });
    }
    wgmma::wait<0>(writer);
    head.d_strengths = own_products(writer, head.own(head.k));
    head.d_k = make_fragment([&](int i) { return head.d_k[i] + writer[i] * head.strengths[writer.row_half(i)].power; });
    changes =
        make_vec<2>([&](int half) { return changes[half] - head.d_strengths[half] * head.strengths[half].power; });
    head.parts.share_rows(Parts::kOfDecay, head.warpgroup, changes);
    if (ptx::lane_index() == 0)
      head.parts.of(Parts::kOfLastToken + warp_in_warpgroup(), head.warpgroup).store(0, of_last);
  }

  /// After a barrier. A token's log decay is part of the sums of all tokens from it to the last.
  TREADLE_DEVICE void store_log_decays(const Tokens& tensor, const Chunk& chunk, int index, const Head& head) const {
    if (warp_index() != 1) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarpgroupWarps; ++warp) sum += head.parts.total(Parts::kOfLastToken + warp, 0);
    const int token = kChunkTokens - 1 - 2 * ptx::lane_index();
    const Pair from_end =
        running_sums({{head.parts.total(Parts::kOfDecay, token), head.parts.total(Parts::kOfDecay, token - 1)}});
    store_gate(tensor, chunk, index, token, 0, sum + from_end[0]);
    store_gate(tensor, chunk, index, token - 1, 0, sum + from_end[1]);
  }

 private:
  /// Stores M and N, and leaves the other products in flight. A lone warpgroup lacks the registers to overlap the two.
  static TREADLE_DEVICE void multiply_stages(const Head& head, Square (&readers)[kReaders], Square& writer,
                                             float scale) {
    constexpr bool kOverlaps = Head::kWarpgroups > 1;
    const auto issue_others = [&] {
      wgmma::fence(readers, writer);
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) head.issue_reader(readers[reader], reader);
      head.issue_writer(writer);
      wgmma::commit();
    };
    typename Head::Pairs pairs;
    wgmma::fence(pairs);
    head.issue_pairs(pairs);
    wgmma::commit();
    if constexpr (kOverlaps) issue_others();
    wgmma::wait<kOverlaps>(pairs);
    head.store_pairs(pairs, scale);
    if constexpr (!kOverlaps) issue_others();
  }

  /// The thread's part of the sum of S times D, element by element.
  static TREADLE_DEVICE float product_of_states(const Head& head) {
    Accumulator<16> sums{};
#pragma unroll
    for (int slice = 0; slice < Config::kSlices; ++slice)
      add_row_products(sums, head.own(head.rows[slice].state()), head.own(head.rows[slice].d_state()));
    const Pair diagonal = diagonal_of(sums);
    return leads_rows() ? diagonal[0] + diagonal[1] : 0;
  }

  template <class Scale>
  static TREADLE_DEVICE void scale_rows(Square& values, Scale factor_of) {
    const Pair factors = make_vec<2>(factor_of);
    values = make_fragment([&](int i) { return values[i] * factors[Square::row_half(i)]; });
  }
};

}  // namespace treadle::kernels::linear::hopper
