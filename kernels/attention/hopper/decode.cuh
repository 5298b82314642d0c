// Attention for a few rows of queries, where all that matters is to keep memory busy from the first moment to the last.
// Each warp streams keys through its own pipeline, with cp.async and mma.sync. A team of warps shares a piece of a
// tile.
//
// Config has kWarps, kStages, kRows, kFeatures, kValueFeatures, the types Q, K, V and O, the expressions of
// attention/functions.cuh, kHasSinkOrStatistics, and a Schedule: OwnTile or EqualShares.
#pragma once

#include "attention/hopper/decode_loader.cuh"
#include "attention/hopper/decode_merge.cuh"
#include "attention/hopper/decode_products.cuh"
#include "attention/hopper/softmax.cuh"
#include "ptx/tma.cuh"

namespace treadle::kernels::attention::hopper {

template <class Config>
class Decode {
  using Storage = DecodeStorage<Config>;
  using Probability = ProbabilityFor<typename Config::V>;
  static constexpr int kSide = Storage::kSide;
  static constexpr int kStages = Config::kStages;
  static constexpr bool kSplits = Config::Schedule::kSplits;

 public:
  using Params = WithFunctions<DecodeLaunch, Config>;
  static constexpr int kThreads = Config::kWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = kSplits ? 2 : 1;  // Half of the registers are for the merging kernel.

  static TREADLE_DEVICE void run(const Params& params) {
    ptx::wait_for_prior_grid();
    start_memory(params.fixed);
    Decode(params).stream();
  }

 private:
  TREADLE_DEVICE explicit Decode(const Params& params) : params_(params), p_(params.fixed) {}

  /// A warp takes some microseconds to find its own keys. Meanwhile L2 can be fetching the page tables, and the first
  /// pages of each sequence, which some warp is sure to want. They stay, since all else is marked to be evicted first.
  static TREADLE_DEVICE void start_memory(const DecodeLaunch& p) {
    constexpr int kEntriesPerSector = 8;
    const int thread = ptx::block_index() * kThreads + ptx::thread_index();
    if (warp_index() == Config::kWarps - 1 && ptx::block_index() < p.early.blocks) fetch_early_page(p.early);
    if (thread < p.table_sectors) {
      if (p.k.table.data) ptx::prefetch_l2(static_cast<const int*>(p.k.table.data) + thread * kEntriesPerSector);
      if (p.v.table.data) ptx::prefetch_l2(static_cast<const int*>(p.v.table.data) + thread * kEntriesPerSector);
    }
    ptx::sync_warp();
  }

  static TREADLE_DEVICE void fetch_early_page(const EarlyPages& early) {
    int index = ptx::block_index();
    const int batch = take_digit(index, early.batches);
    const int chunk = index & ((1 << early.chunks_log2) - 1), page = index >> early.chunks_log2;
    const int length = ptx::load_global(early.lengths + batch);
    const int k_page = ptx::load_global(early.k_table + (batch * early.table_pitch + page));
    const int v_page = ptx::load_global(early.v_table + (batch * early.table_pitch + page));
    // Testing the pages too keeps their reads from waiting for that of the length.
    if (((max(length, 0) - (page + 1) * early.page_keys) | k_page | v_page) < 0 || !ptx::elect_one()) return;
    ptx::bulk_prefetch_l2(early.k + int64_t{k_page} * early.page_pitch + chunk * early.chunk_bytes, early.chunk_bytes);
    ptx::bulk_prefetch_l2(early.v + int64_t{v_page} * early.page_pitch + chunk * early.chunk_bytes, early.chunk_bytes);
  }

  TREADLE_DEVICE void stream() {
    const int team = (ptx::block_index() * Config::kWarps + shared_.warp) >> p_.team_log2;
    DecodeLoader<Config> loader(p_, shared_, team, member());
#pragma unroll 1
    for (int step = -kStages, stage = 0;; ++step, stage = stage + 1 == kStages ? 0 : stage + 1) {
      if (step >= 0) {
        const int index = uint32_t(step) % Storage::kPlans;
        const DecodeStep::Keys keys = shared_.keys().load(index);
        ptx::copy_async_wait<kStages - 1>();
        ptx::sync_warp();
        attend(keys, index, stage);
        if (keys.is_last) {
          finish(shared_.tiles().load(index), keys.slot, stage);
          if (!loader.has(step + 1)) break;
          sync_team();
          output_ = {};
        }
        ptx::sync_warp();
      }
      loader.copy(step + kStages, stage);
      ptx::copy_async_commit();
      if (step == -1) ptx::launch_dependents();
      if (!loader.has(0)) break;
    }
  }

  TREADLE_DEVICE int member() const { return shared_.warp & ((1 << p_.team_log2) - 1); }
  static TREADLE_DEVICE int own_row(int half) { return ptx::lane_index() / kLanesPerRow + 8 * half; }

  TREADLE_DEVICE void attend(const DecodeStep::Keys& step, int index, int stage) {
    Patch values =
        apply<function::Mul>(multiply_keys(shared_.q(step.query_stage), shared_.k(stage)), splat(scalars_.score_scale));
    if (kIsGiven<typename Config::Score> || step.is_masked)
      values = modified(values, shared_.tiles().load(index), step.first);
    Accumulator<kSide> scores;
    set_patch(scores, 0, values);
    RegisterOperand<Probability, kSide> probabilities;
    softmax_.add(scores, NaturalExponent{}, step.is_first, step.is_first || p_.has_row_maxima, probabilities,
                 output_.sums, [](int, const Patch& powers) { return powers; });
    ptx::sync_warp();  // Or ptxas keeps an address from the keys' product for this one, and spills it.
    output_.add(probabilities, shared_.v(stage));
  }

  TREADLE_DEVICE Patch modified(Patch values, const DecodeStep::Tile& tile, int first_key) const {
    const PatchPoints<RowsAre::kQueries> points{
        tile.batch,
        {tile.head + p_.packing.head_of(own_row(0)), tile.head + p_.packing.head_of(own_row(1))},
        {p_.packing.query_of(own_row(0)), p_.packing.query_of(own_row(1))},
        first_key,
        tile.queries,
        tile.keys};
    if constexpr (kIsGiven<typename Config::Score>) values = evaluate(params_.score, points, values);
    const Visibility visible = p_.band.over(tile.queries, tile.keys);
    return make_vec<Patch::kCount>([&](int i) {
      const int query = min(points[i].coordinates[2], tile.queries - 1);  // A row with no keys would cost a second try.
      return visible.keys_of({query, query + 1}).contains(points[i].coordinates[3]) ? values[i] : -float_infinity();
    });
  }

  TREADLE_DEVICE void sync_team() const {
    ptx::sync_warp();
    ptx::barrier_sync(1 + (shared_.warp >> p_.team_log2), kWarpThreads << p_.team_log2);
  }

  /// The team's warps add up their parts through shared memory.
  TREADLE_DEVICE void finish(const DecodeStep::Tile& tile, int slot, int stage) const {
    const int lane = mma::fresh_thread_index() % kWarpThreads, members = 1 << p_.team_log2;
    const RowSoftmax total = softmax_.total(NaturalExponent::to_log2);
    if (lane % kLanesPerRow < 2) shared_.softmax().store(own_row(lane % 2), total);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) < p_.rows) output_.store(shared_.sums(stage), half, own_row(half));
    }
    sync_team();
    constexpr int kVectors = Config::kValueFeatures / RowPart::kWidth;
#pragma unroll 1
    for (int at = member() * kWarpThreads + lane; at < p_.rows * kVectors; at += members * kWarpThreads) {
      const int row = at / kVectors, feature = at % kVectors * RowPart::kWidth;
      if (feature >= p_.value_features) continue;
      const RowPart sum = add_parts<kSplits ? 2 : Config::kWarps>(members, [&](int other) {
        const Storage theirs{shared_.warp - member() + other};
        return RowPart{theirs.softmax().load(row),
                       ptx::load_shared<Vec<float, RowPart::kWidth>>(theirs.sums(stage).address_of(row, feature))};
      });
      if (!kSplits || slot == Piece::kWhole) {
        DecodedRow<Config>(p_, tile.batch, tile.head, tile.queries, row, feature).store(p_, scalars_, sum);
      } else {
        const int64_t place = int64_t{slot} * p_.rows + row;
        if (feature == 0) ptx::store_global(reinterpret_cast<RowSoftmax*>(p_.parts.softmax) + place, sum.softmax);
        store_vector(p_.parts.sums, place * p_.value_features + feature, sum.sums);
      }
    }
  }

  const Params& params_;
  const DecodeLaunch& p_;
  const Storage shared_{warp_index()};
  const Scalars scalars_ = evaluate_scalars(params_.scalars);
  ValueSums<typename Storage::V> output_;
  OnlineSoftmax<Probability, kSide> softmax_;
};

}  // namespace treadle::kernels::attention::hopper
