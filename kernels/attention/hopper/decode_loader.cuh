// A decoding warp's own pipeline, which runs on from one tile into the next. Each lane plans a step, so that little is
// left to do for each: a warp alone issues an instruction only every few clocks.
#pragma once

#include "attention/hopper/decode_shares.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::attention::hopper {

/// DecodeLaunch::kStepSide keys of a piece.
struct DecodeStep {
  struct alignas(16) Sources {
    const void *k, *v;
  };
  struct alignas(16) Keys {
    int first, count;  ///< Of those that exist.
    int slot;
    uint8_t query_stage;
    bool is_first, is_last, is_masked;
  };
  struct alignas(16) Tile {
    int batch, head, queries, keys;
  };
};

/// One warp's shared memory. The host's DecodeTiling counts the same.
template <class Config>
struct DecodeStorage {
  static constexpr int kSide = DecodeLaunch::kStepSide;
  static constexpr int kPlans = 2 * kWarpThreads;
  using Q = SharedTile<typename Config::Q, kSide, Config::kFeatures>;
  using K = SharedTile<typename Config::K, kSide, Config::kFeatures>;
  using V = SharedTile<typename Config::V, kSide, Config::kValueFeatures>;
  using Sums = SharedTile<float, Config::kRows, Config::kValueFeatures>;
  static constexpr int kStageBytes = Q::kBytes + max(K::kBytes + V::kBytes, Sums::kBytes);
  static_assert(kPlans * 3 * 16 + kSide * sizeof(RowSoftmax) <= DecodeLaunch::kSmallBytesPerWarp);

  int warp;

  /// Queries go to the next stage with each piece, and keys and values with each step.
  TREADLE_DEVICE Q q(int stage) const { return {base() + stage * kStageBytes}; }
  TREADLE_DEVICE K k(int stage) const { return {q(stage).address + Q::kBytes}; }
  TREADLE_DEVICE V v(int stage) const { return {k(stage).address + K::kBytes}; }
  /// A piece's results take the place of its last step's tokens.
  TREADLE_DEVICE Sums sums(int stage) const { return {k(stage).address}; }
  TREADLE_DEVICE SharedArray<RowSoftmax, kSide> softmax() const { return {q(Config::kStages).address}; }
  TREADLE_DEVICE SharedArray<DecodeStep::Sources, kPlans> sources() const { return {softmax().address_of(kSide)}; }
  TREADLE_DEVICE SharedArray<DecodeStep::Keys, kPlans> keys() const { return {sources().address_of(kPlans)}; }
  TREADLE_DEVICE SharedArray<DecodeStep::Tile, kPlans> tiles() const { return {keys().address_of(kPlans)}; }

 private:
  TREADLE_DEVICE uint32_t base() const {
    return ptx::shared_base() + warp * (Config::kStages * kStageBytes + DecodeLaunch::kSmallBytesPerWarp);
  }
};

template <class Config>
class DecodeLoader {
  using Storage = DecodeStorage<Config>;
  static constexpr int kSide = Storage::kSide;

 public:
  TREADLE_DEVICE DecodeLoader(const DecodeLaunch& p, Storage shared, int team, int member)
      : p_(p), shared_(shared), schedule_(p, team), member_(member) {}

  /// Whether there is such a step. `copy` must have been called for it.
  TREADLE_DEVICE bool has(int step) const { return step < planned_; }

  /// Call it for each step in turn.
  TREADLE_DEVICE void copy(int step, int stage) {
    if (step == planned_ && has_more()) plan();
    if (!has(step)) return;
    const int index = uint32_t(step) % Storage::kPlans;
    const DecodeStep::Sources sources = shared_.sources().load(index);
    const DecodeStep::Keys keys = shared_.keys().load(index);
    const auto run_in = [&](const Tokens& tensor) {
      return [&](int row) { return Source{row * tensor.token_stride, row < keys.count}; };
    };
    copy_rows(shared_.k(stage), sources.k, p_.features, run_in(p_.k));
    copy_rows(shared_.v(stage), sources.v, p_.value_features, run_in(p_.v));
    if (!keys.is_first) return;
    const DecodeStep::Tile tile = shared_.tiles().load(index);
    const auto* start = static_cast<const typename Config::Q*>(p_.q.data) + row_of(p_.q, tile.batch, tile.head, 0);
    copy_rows(shared_.q(keys.query_stage), start, p_.features, [&](int row) {
      const int query = p_.packing.query_of(row);
      return Source{p_.packing.head_of(row) * p_.q.head_stride + query * p_.q.token_stride, query < tile.queries};
    });
  }

 private:
  struct Source {
    int64_t offset;
    bool exists;
  };

  TREADLE_DEVICE bool has_more() const { return rest_.rounds > 0 || schedule_.has_more(); }

  TREADLE_DEVICE void plan() {
    constexpr int kMostPieces = 2;  // The copies wait meanwhile.
    const int lane = ptx::lane_index();
    Piece own{};
    DecodeStep::Keys keys{};
    int count = 0;
#pragma unroll 1
    for (int pieces = 0; pieces < kMostPieces && count < kWarpThreads && has_more(); ++pieces) {
      const bool is_new = rest_.rounds == 0;
      if (is_new) {
        rest_ = schedule_.next(p_);
        query_stage_ = (query_stage_ + 1) % Config::kStages;
      }
      if (const int round = lane - count; round >= 0) {
        own = rest_;
        keys = {own.first_key + (round << p_.round_log2()) + member_ * kSide,
                0,
                own.slot,
                uint8_t(query_stage_),
                is_new && round == 0,
                round + 1 == own.rounds};
      }
      const int taken = min(rest_.rounds, kWarpThreads - count);
      rest_.first_key += taken << p_.round_log2();
      rest_.rounds -= taken;
      count += taken;
    }
    keys.count = lane < count ? own.keys - keys.first : 0;
    const Range unmasked = p_.band.over(own.queries, own.keys).keys_of_all({0, own.queries});
    keys.is_masked = keys.first < unmasked.begin || keys.first + kSide > unmasked.end;
    const int key = keys.count > 0 ? keys.first : 0;
    const int k_page = page_of<0>(p_.k, own.batch, key, keys.count > 0);
    const int v_page = page_of<1>(p_.v, own.batch, key, keys.count > 0);
    const DecodeStep::Sources sources{source_of<0, typename Config::K>(p_.k, k_page, own.head, key),
                                      source_of<1, typename Config::V>(p_.v, v_page, own.head, key)};
    const int index = uint32_t(planned_ + lane) % Storage::kPlans;
    shared_.sources().store(index, sources);
    shared_.keys().store(index, keys);
    shared_.tiles().store(index, {own.batch, own.head, own.queries, own.keys});
    planned_ += count;
    ptx::sync_warp();
  }

  /// A tensor without a table has one page for each batch entry.
  template <int kWhich>
  TREADLE_DEVICE int page_of(const KeyTokens& tensor, int batch, int key, bool exists) const {
    if (!tensor.table.data || !exists) return batch;
    return load_element<int>(tensor.table.data, row_of(tensor.table, batch, 0, p_.page_rows[kWhich].quotient(key)));
  }

  template <int kWhich, class T>
  TREADLE_DEVICE const void* source_of(const KeyTokens& tensor, int page, int head, int key) const {
    return static_cast<const T*>(tensor.data) +
           row_of(tensor, page, p_.groups[kWhich].quotient(head), p_.page_rows[kWhich].remainder(key));
  }

  /// Rows that do not exist, and columns beyond the features, become zeros.
  template <class Tile, class Locate>
  static TREADLE_DEVICE void copy_rows(Tile tile, const void* start, int features, Locate locate) {
    using T = typename Tile::Element;
    constexpr int kMostPadding = 64;
    constexpr int kBytes = 16, kLanes = Tile::kSwizzle / kBytes;
    const int column = ptx::lane_index() % kLanes * (kBytes / sizeof(T));
#pragma unroll
    for (int first = 0; first < kSide; first += kWarpThreads / kLanes) {
      const int row = first + ptx::lane_index() / kLanes;
      const Source source = locate(row);
      const T* data = static_cast<const T*>(start) + (source.offset + column);
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int skipped = panel * Tile::kPanelColumns;
        const bool exists = source.exists && (skipped + Tile::kPanelColumns <= Tile::kColumns - kMostPadding ||
                                              column + skipped < features);
        ptx::copy_async<kBytes>(tile.address_of(row, column) + panel * Tile::kPanelBytes, data + skipped,
                                exists ? kBytes : 0, ptx::CacheHint::kEvictFirst);
      }
    }
  }

  const DecodeLaunch& p_;
  const Storage shared_;
  typename Config::Schedule schedule_;
  const int member_;  // Of its team.
  int planned_ = 0;
  Piece rest_{};  // What is not yet planned of the latest piece.
  uint32_t query_stage_ = 0;
};

}  // namespace treadle::kernels::attention::hopper
