// Where the forward kernel's keys come from. The schedules deal out blocks of slots; a source turns a slot into a key.
#pragma once

#include "attention/hopper/forward_schedule.cuh"
#include "sparse/hopper/gather.cuh"

namespace treadle::kernels::attention::listed {

using hopper::QueryTile;

/// A tile has one query, so all its rows see the same keys.
template <int kKeys>
class ListedKeys {
 public:
  /// Leaves out the blocks past the list's count.
  static TREADLE_DEVICE void shorten(const GatherLaunch& p, QueryTile& tile) {
    tile.blocks = max(ceil_div(ListedKeys(p, tile).list_.slots(), kKeys), 1);
    tile.top_key = (tile.blocks - 1) * kKeys;
  }

  static TREADLE_DEVICE void mask_rows(const GatherLaunch&, const QueryTile&, int, Accumulator<kKeys>&) {}

  TREADLE_DEVICE ListedKeys(const GatherLaunch& p, const QueryTile& tile)
      : list_(p, p.key_lists, tile.batch, tile.head, tile.first_query) {}

  TREADLE_DEVICE int key_at(int slot) const { return list_.key_at(slot); }

 private:
  KeyList list_;
};

/// The keys of sdpa: all those in a band.
template <int kKeys>
class BandKeys {
 public:
  static TREADLE_DEVICE void shorten(const GatherLaunch&, QueryTile&) {}

  static TREADLE_DEVICE void mask_rows(const GatherLaunch& p, const QueryTile& tile, int first_key,
                                       Accumulator<kKeys>& scores) {
    const Range unmasked =
        tile.visible.keys_of_all({tile.first_query, tile.first_query + (kFragmentRows >> p.packing.log2)});
    if (first_key >= unmasked.begin && first_key + kKeys <= unmasked.end) return;
    const auto kept = [&](int row) {
      const int query = min(tile.first_query + p.packing.query_of(row), tile.visible.queries - 1);
      const Range keys = tile.visible.keys_of({query, query + 1});
      return Range{keys.begin - first_key, keys.end - first_key};
    };
    hopper::Mask<kKeys>(kept(scores.row(0)), kept(scores.row(2))).apply(scores, -float_infinity());
  }

  TREADLE_DEVICE BandKeys(const GatherLaunch&, const QueryTile& tile) : keys_(tile.visible.keys) {}

  TREADLE_DEVICE int key_at(int slot) const { return slot < keys_ ? slot : kAbsent; }

 private:
  int keys_;
};

}  // namespace treadle::kernels::attention::listed
