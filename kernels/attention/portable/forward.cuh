// Attention on the tensor cores of any GPU from Ampere on. A block is one warpgroup, and an SM's two blocks run each
// other's products under their softmax. K and V have one buffer each: V arrives during Q K^T, and the next K during the
// softmax and P V.
//
// Config is that of hopper/forward.cuh.
#pragma once

#include "attention/hopper/forward_consumer.cuh"
#include "attention/portable/tokens.cuh"

namespace treadle::kernels::attention::portable {

template <class Config>
struct ForwardStorage {
  static constexpr int kConsumers = 1;
  static constexpr int kBands = Config::kRows / kFragmentRows;
  using Element = typename Config::Q;

  SharedAllocator shared;
  SharedTile<Element, Config::kRows, Config::kFeatures> q = shared.take<decltype(q)>();
  SharedTile<Element, Config::kKeys, Config::kFeatures> k = shared.take<decltype(k)>();
  SharedTile<Element, Config::kKeys, Config::kValueFeatures> v = shared.take<decltype(v)>();
  Staged<BiasBlock<Config::kKeys>, Config::kHasBias ? kBands : 0> bias = shared.take<decltype(bias)>();
  const Staged<StagingTile, 0> staging{};
};

/// 64 rows of a tile, 16 in each warp. From their scores on, they are treated as a consumer of Hopper's kernel does.
template <class Config>
class Band : ForwardConsumer<Config, Config::Schedule::kSplits, ForwardStorage<Config>> {
  using Base = ForwardConsumer<Config, Config::Schedule::kSplits, ForwardStorage<Config>>;

 public:
  using Base::Base;
  using Base::probabilities_;
  using Base::row_in;
  using Base::scores_;
  using Base::sums_;

  TREADLE_DEVICE void begin_block(const QueryTile& tile, int key) {
    this->key_ = key;
    scores_ = {};
    if constexpr (Config::kHasBias)
      this->own_bias().fetch(this->params_.score, tile.visible, key, [&](int row) { return row_in(tile, row); });
  }

  TREADLE_DEVICE void exponentiate(QueryTile tile, const typename Config::Walk& walk, bool is_first) {
    ptx::pin(tile.first_query);  // Or what the masks derive from it is kept, for which there are no registers.
    this->find_unmasked(tile);
    // A second try needs the scores beside their probabilities, which the largest tiles hold only for their last band.
    constexpr bool kIsCramped = Config::kRows > kFragmentRows && Config::kValueFeatures + Config::kKeys >= 192;
    Base::exponentiate(tile, this->find_removals(tile, walk), is_first, kIsCramped && this->index_ == 0);
  }

  TREADLE_DEVICE void end(const QueryTile& tile) {
    this->finish(tile);
    if constexpr (Config::kHasAmax) this->extremes_.publish(this->p_);
  }
};

template <class Config>
struct Forward {
  using Params = WithFunctions<ForwardLaunch, Config>;
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  /// Every warp follows the schedule for itself. Without a split, there is a block for each tile.
  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    Schedule schedule(p);
    do {
      QueryTile tile = schedule.next(p);
      if (uniform(tile.blocks) == 0) break;
      Walk::prepare(p, tile);
      attend(params, uniform_copy(tile));
      if constexpr (Schedule::kSplits) ptx::sync_block();
    } while (Schedule::kSplits);
    if (warp_index() == 0) write_padding<typename Config::OutputStore>(p);
  }

 private:
  using Schedule = typename Config::Schedule;
  using Walk = typename Config::Walk;
  using Storage = ForwardStorage<Config>;
  static constexpr int kBands = Storage::kBands;

  template <class Loader, class Tile>
  static TREADLE_DEVICE void copy_keys(Tile into, const KeyTokens& tensor, int features, int64_t start,
                                       const QueryTile& tile, int first) {
    const auto copy = copy_into<kThreads>(into, tensor, features);
    if constexpr (kIsSame<Loader, PagedKeys>) {
      copy.from_rows([&](int row) {
        return first + row < tile.visible.keys ? key_row_of(tensor, tile.batch, tile.head, first + row) : kNoRow;
      });
    } else {
      copy.from_run(start, first, tile.visible.keys);
    }
    ptx::copy_async_commit();
  }

  static TREADLE_DEVICE void attend(const Params& params, const QueryTile& tile) {
    const ForwardLaunch& p = params.fixed;
    Storage shared;
    auto bands = bands_of(params, shared);
    const int64_t k_start = row_of(p.k, tile.batch, tile.head / p.k.group, 0);
    const int64_t v_start = row_of(p.v, tile.batch, tile.head / p.v.group, 0);
    const auto copy_k = [&](int key) {
      copy_keys<typename Config::KeyLoader>(shared.k, p.k, p.features, k_start, tile, key);
    };
    copy_into<kThreads>(shared.q, p.q, p.features).from_rows([&](int index) {
      const Row row = bands[0].row_in(tile, index);
      return row.query < tile.visible.queries ? row_of(p.q, row.batch, row.head, row.query) : kNoRow;
    });
    Walk walk(tile);
    int key = walk.next(p, tile);
    copy_k(key);

    // In decode, most warps only copy.
    const int first_row = kWarpRows * warp_in_warpgroup();
    const bool has_rows = kBands > 1 || bands[0].row_in(tile, first_row).query < tile.visible.queries;
#pragma unroll 1
    for (int block = 0; block < tile.blocks; ++block) {
      wait_for_all_copies();  // K has come, and V is free.
      for_each_index<kBands>([&](auto band) { bands[band.kValue].begin_block(tile, key); });
      copy_keys<typename Config::ValueLoader>(shared.v, p.v, p.value_features, v_start, tile, key);
      if (has_rows) {
        mma::accumulate<kBands>([&](int band) -> auto& { return bands[band].scores_; },
                                mma::lines_from(mma::plain(shared.q), first_row), mma::plain(shared.k));
      }

      wait_for_all_copies();  // V has come, and K is free.
      const Walk current = walk;
      const auto start_next = [&] {
        if (block + 1 < tile.blocks) copy_k(key = walk.next(p, tile));
      };
      if constexpr (!Config::kHasBias) start_next();  // Reading a bias waits for every copy.
      if (has_rows)
        for_each_index<kBands>([&](auto band) { bands[band.kValue].exponentiate(tile, current, block == 0); });
      if constexpr (Config::kHasBias) start_next();
      if (has_rows) {
        mma::accumulate<kBands>([&](int band) -> auto& { return bands[band].sums_; },
                                [&](int band, int step) { return mma::fragment_of(bands[band].probabilities_, step); },
                                mma::transposed(shared.v));
      }
    }
    if (has_rows) for_each_index<kBands>([&](auto band) { bands[band.kValue].end(tile); });
  }

  struct Bands {
    Band<Config> bands[kBands];

    TREADLE_DEVICE Band<Config>& operator[](int band) { return bands[band]; }
  };

  static TREADLE_DEVICE Bands bands_of(const Params& params, Storage& shared) {
    if constexpr (kBands == 1)
      return {{{params, shared, 0}}};
    else
      return {{{params, shared, 0}, {params, shared, 1}}};
  }
};

}  // namespace treadle::kernels::attention::portable
