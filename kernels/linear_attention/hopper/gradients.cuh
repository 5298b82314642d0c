// The gradients of a chunk's queries, keys and gates, once the walks have left W, dV, the state S at the start of each
// chunk and its gradient D at the end. A block has one chunk and the heads that share its queries and keys, and a
// warpgroup for each 64 columns. In the terms of chunks.cuh, and but for factors that depend on single tokens:
//   dQ = dO S + M K    and    dK = (-dV S + N K) + (W D + M^T Q + N^T K),
// where M is dO W^T G up to the diagonal, and N is -dV W^T G below it.
#pragma once

#include "linear_attention/hopper/column_decay_terms.cuh"
#include "linear_attention/hopper/one_decay_terms.cuh"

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
  using Head = GradientHead<Config>;
  using Terms = Conditional<Config::kDecaysColumns, ColumnDecayTerms<Config>, OneDecayTerms<Config>>;
  using Rows = StateRows<Config>;
  using KeyTile = typename Head::KeyTile;
  using StateTile = typename Rows::StateTile;
  using Parts = typename Head::Parts;
  using Ring = Pipeline<Config::kStages, kWarpgroups * kWarpgroupWarps>;
  static constexpr int kSlices = Config::kSlices;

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
      if (is_loader) {
        load_keys();
        load_rows(Config::kStages);
      }
      for (int head = first_head_; head < first_head_ + p_.heads_per_block; ++head) {
        prefetch_after(head);
        take_head(head);
      }
      store_total(head_.d_q, head_.own(head_.q), head_.query_norms, Parts::kOfQueryLength, p_.d_q);
      store_total(head_.d_k, head_.own(head_.k), head_.key_norms, Parts::kOfKeyLength, p_.d_k);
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
    load_chunk(head_.q, p_.queries, chunk_, first_head_, stage.full);
    load_chunk(head_.k, p_.keys, chunk_, first_head_, stage.full);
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
    terms_.prefetch(p_, chunk, head);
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

  // ---- Results ----

  TREADLE_DEVICE void take_head(int head) {
    terms_.load(p_, chunk_, head, head_);
    Pipeline<1, 1>(key_load_).wait();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) head_.rows[slice] = stages_[ring_.wait()];
    head_.start();
    terms_.add(head_, float(p_.scale), [&] {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) ring_.release_oldest();
      ptx::sync_block();
      if (warp_index() == 0) load_rows(kSlices);
    });
    head_.parts.share_rows(Parts::kOfStrength, head_.warpgroup, make_vec<2>([&](int half) {
                             return head_.d_strengths[half] * ptx::rcp_approx(head_.strengths[half].mantissa);
                           }));
    ptx::sync_block();
    if (const int token = ptx::thread_index() - kChunkTokens; token >= 0 && token < kChunkTokens)
      store_gate(p_.d_strength, chunk_, head, token, 0, head_.parts.total(Parts::kOfStrength, token));
    terms_.store_log_decays(p_.d_log_decay, chunk_, head, head_);
  }

  /// The gradient passes through the tile of its input, which nothing needs any more.
  TREADLE_DEVICE void store_total(Square gradient, typename Rows::Tile input, Pair norms, typename Parts::Kind kind,
                                  const Tokens& tensor) const {
    if constexpr (Config::kNormalizes) {
      head_.parts.share_rows(kind, head_.warpgroup, own_products(gradient, input));
      ptx::sync_block();
      const Pair along =
          make_vec<2>([&](int half) { return head_.parts.total(kind, own_row(half)) * norms[half] * norms[half]; });
      const Square values = to_floats(load_operand(input));
      gradient = make_fragment([&](int i) { return gradient[i] - values[i] * along[Square::row_half(i)]; });
    }
    store_fragment(input, gradient);
    head_.sync_own_warpgroup();
    store_chunk(input, tensor, chunk_, first_head_, head_.first_column());
  }

  using Stages = Staged<Rows, Config::kStages>;

  const Params& p_;
  SharedAllocator shared_;
  Stages stages_ = shared_.take<Stages>();
  Head head_{shared_.take<KeyTile>(), shared_.take<KeyTile>(), shared_.take<typename Head::PairTiles>(),
             shared_.take<Parts>(), warpgroup_index()};
  Terms terms_{shared_};
  Ring ring_ = shared_.take<Ring>(), requests_ = ring_;
  Pipeline<1, 1> key_load_ = shared_.take<Pipeline<1, 1>>();

  Chunk chunk_;
  int first_head_, requested_ = 0;
};

}  // namespace treadle::kernels::linear::hopper
