// Fills tiles with rows that lie anywhere, by cp.async: Hopper's TMA cannot gather.
#pragma once

#include "attention/hopper/scores.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/wgmma.cuh"
#include "sparse/hopper/params.h"
#include "sparse/lists.cuh"

namespace treadle::kernels::attention::listed {

/// Each warp of a warpgroup copies a quarter of a tile's rows, and each lane looks up one of those.
template <int kRows>
TREADLE_DEVICE int looked_up_row() {
  constexpr int kWarpRows = kRows / kWarpgroupWarps;
  static_assert(kWarpRows <= kWarpThreads);
  return warp_in_warpgroup() * kWarpRows + ptx::lane_index() % kWarpRows;
}

/// A warpgroup calls this, each thread with the offset of its looked_up_row. Absent rows and features become zeros.
/// With Config::kFillsTiles no feature is absent, which saves a test for each copy.
template <class Config, class Tile>
TREADLE_DEVICE void gather(Tile tile, const Tokens& tensor, int features, int64_t own_offset) {
  constexpr int kWidth = 8;
  constexpr int kLanes = kPanelColumns / kWidth;
  constexpr int kWarpRows = Tile::kRows / kWarpgroupWarps;
  static_assert(Tile::kPanelColumns == kPanelColumns && kWarpRows % (kWarpThreads / kLanes) == 0);
  const int column = ptx::lane_index() % kLanes * kWidth;
  // What depends only on the row is worked out before the shuffles, and so once.
  using Element = typename Tile::Element;
  const auto own_start = bit_cast<uint64_t>(static_cast<const Element*>(tensor.data) + max<int64_t>(own_offset, 0));
  const uint32_t are_present = ptx::ballot(own_offset >= 0) >> ptx::lane_index() / kLanes;
#pragma unroll
  for (int first = 0; first < kWarpRows; first += kWarpThreads / kLanes) {
    const int row = first + ptx::lane_index() / kLanes;
    const bool is_present = are_present >> first & 1;
    const Element* source = bit_cast<const Element*>(ptx::shuffle(own_start, row)) + column;
    const uint32_t address = tile.address_of(warp_in_warpgroup() * kWarpRows + row, column);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const bool exists = is_present && (Config::kFillsTiles || panel * kPanelColumns + column < features);
      ptx::copy_async<16>(address + panel * Tile::kPanelBytes, source + panel * kPanelColumns, exists ? 16 : 0);
    }
  }
}

/// The rows of one head of one sequence. Its start is looked up once, since producers have little time for each block.
class HeadRows {
 public:
  TREADLE_DEVICE HeadRows(const Tokens& tensor, int batch, int head)
      : start_(row_of(tensor, batch, head, 0)), stride_(tensor.token_stride) {}

  TREADLE_DEVICE int64_t operator[](int token) const { return token == kAbsent ? kAbsent : start_ + token * stride_; }

 private:
  int64_t start_, stride_;
};

/// The same for K or V, which may be paged. `head` is a query head.
class KeyRows {
 public:
  TREADLE_DEVICE KeyRows(const KeyTokens& tensor, int batch, int head)
      : tensor_(tensor),
        batch_(batch),
        head_(head),
        rows_(tensor, tensor.table.data ? 0 : batch, head / tensor.group) {}

  TREADLE_DEVICE int64_t operator[](int key) const {
    return tensor_.table.data ? row_or_absent(tensor_, batch_, head_, key) : rows_[key];
  }

 private:
  const KeyTokens& tensor_;
  int batch_, head_;
  HeadRows rows_;
};

struct KeyAndValueRows {
  KeyRows keys, values;

  TREADLE_DEVICE KeyAndValueRows(const Problem& p, int batch, int head)
      : keys(p.k, batch, head), values(p.v, batch, head) {}
};

/// Which columns of a block of scores have a key.
template <int kKeys>
class KeyMask {
 public:
  TREADLE_DEVICE explicit KeyMask(SharedArray<int, kKeys> keys) {
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      bits_[word] = ptx::ballot(keys.load(word * kWarpThreads + ptx::lane_index()) != kAbsent);
  }

  TREADLE_DEVICE bool keeps_all() const { return (bits_[0] & bits_[kWords - 1]) == ~0U; }
  TREADLE_DEVICE bool keeps(int i) const {
    const int offset = Accumulator<kKeys>::column_offset(i);
    return bits_[offset / 32] >> hopper::lane_column() & 1U << offset % 32;
  }

  TREADLE_DEVICE void apply(Accumulator<kKeys>& values, float fill) const {
    if (keeps_all()) return;
#pragma unroll
    for (int i = 0; i < values.kRegisters; ++i) values[i] = keeps(i) ? values[i] : fill;
  }

 private:
  static constexpr int kWords = kKeys / 32;
  static_assert(kWords == 1 || kWords == 2);

  uint32_t bits_[kWords];
};

/// A ring of blocks of keys, which a producer warpgroup gathers. With Config::kSharesValues, V is the start of K.
template <class Config, int kConsumers>
class KeyRing {
  using T = typename Config::Element;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kStages = Config::kStages;
  using KeyTiles = Staged<SharedTile<T, kKeys, Config::kFeatures>, kStages>;
  using ValueTiles = Staged<SharedTile<T, kKeys, Config::kValueFeatures>, Config::kSharesValues ? 0 : kStages>;
  using Numbers = Staged<SharedArray<int, kKeys>, kStages>;
  using Pipe = ThreadPipeline<kStages, kConsumers * kWarpgroupWarps>;

 public:
  /// It ends with things that are small, so take every other tile first.
  TREADLE_DEVICE explicit KeyRing(SharedAllocator& allocator)
      : keys_(allocator.take<KeyTiles>()),
        values_(allocator.take<ValueTiles>()),
        numbers_(allocator.take<Numbers>()),
        pipe_(allocator.take<Pipe>()) {}

  TREADLE_DEVICE void initialize() const { pipe_.initialize(2 * kWarpgroupThreads); }

  /// Each thread gives the key of its looked_up_row.
  TREADLE_DEVICE void fill(const Problem& p, const KeyAndValueRows& rows, int key) {
    const int64_t key_row = rows.keys[key];
    const int64_t value_row = Config::kSharesValues ? 0 : rows.values[key];
    fill(key, [&](int stage) {
      gather<Config>(keys_[stage], p.k, p.features, key_row);
      if constexpr (!Config::kSharesValues) gather<Config>(values_[stage], p.v, p.value_features, value_row);
    });
  }

  /// With other rows of the same shape, which `copy(stage)` brings, and any number for each.
  template <class Copy>
  TREADLE_DEVICE void fill(int number, Copy copy) {
    const Stage stage = pipe_.acquire();
    copy(stage);
    ptx::copy_async_arrive(stage.full);
    // That arrival does not publish ordinary stores.
    if (ptx::lane_index() < kKeys / kWarpgroupWarps) numbers_[stage].store(looked_up_row<kKeys>(), number);
    pipe_.commit(stage);
  }

  /// The producer must not exit while its copies are in flight.
  TREADLE_DEVICE void drain() { pipe_.drain(); }

  /// The fence also covers whatever else the caller has waited for.
  TREADLE_DEVICE int wait() {
    const int stage = pipe_.wait();
    ptx::fence_proxy_async();
    return stage;
  }
  TREADLE_DEVICE void release(int stage) const { pipe_.release(stage); }

  TREADLE_DEVICE auto keys(int stage) const { return keys_[stage]; }
  TREADLE_DEVICE auto values(int stage) const {
    if constexpr (Config::kSharesValues)
      return keys_[stage].template columns<Config::kValueFeatures>(0);
    else
      return values_[stage];
  }
  /// The key in each row, or kAbsent.
  TREADLE_DEVICE auto numbers(int stage) const { return numbers_[stage]; }

 private:
  KeyTiles keys_;
  ValueTiles values_;
  Numbers numbers_;
  Pipe pipe_;
};

}  // namespace treadle::kernels::attention::listed
