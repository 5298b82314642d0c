// Tiles for generic::Products whose rows lie anywhere.
#pragma once

#include "attention/generic/tile.cuh"
#include "sparse/lists.cuh"

namespace treadle::kernels::attention::listed {

using namespace generic;

/// Each has a table of its own.
enum Table { kQueryTable, kKeyTable, kValueTable, kGradientTable };

template <class T>
struct GatheredRows {
  const Tokens& tensor;
  SharedArray<int64_t, kTile> offsets;
  int features;

  TREADLE_DEVICE bool has(int row) const { return offsets.load(row) != kAbsent; }
  TREADLE_DEVICE float operator()(int row, int feature) const {
    const int64_t offset = offsets.load(row);
    return offset == kAbsent || feature >= features ? 0.0F : load_feature<T>(tensor, offset, feature);
  }
};

/// The whole block calls this. `locate` gives the offset of a row.
template <class T, class Locate>
TREADLE_DEVICE GatheredRows<T> gather_rows(Table table, const Tokens& tensor, int features, Locate locate) {
  using Offsets = SharedArray<int64_t, kTile>;
  const Offsets offsets{ptx::shared_base() + kSharedBytes + table * Offsets::kBytes};
  ptx::sync_block();
  if (ptx::thread_index() < kTile) offsets.store(ptx::thread_index(), locate(ptx::thread_index()));
  ptx::sync_block();
  return {tensor, offsets, features};
}

template <class T, class Tile>
TREADLE_DEVICE GatheredRows<T> gather_queries(Table table, const Tokens& tensor, int features, const Tile& tile) {
  return gather_rows<T>(table, tensor, features, [&](int row) { return tile.offset_in(tensor, row); });
}

template <class T>
TREADLE_DEVICE GatheredRows<T> gather_keys(Table table, const KeyTokens& tensor, int features, const HeadTile& tile,
                                           const KeyList& list, int first_slot) {
  return gather_rows<T>(table, tensor, features, [&](int row) {
    return row_or_absent(tensor, tile.batch, tile.first_head, list.key_at(first_slot + row));
  });
}

/// Stores kSlice features of the tile's heads, each times `factor(row in the thread's square)`.
template <class T, class Factor>
TREADLE_DEVICE void store_heads(const Tokens& tensor, int features, const HeadTile& tile, int first_feature,
                                const Square (&sums)[kSliceTiles], Factor factor) {
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    const int64_t start = tile.offset_in(tensor, row_of_element(row * kSide));
#pragma unroll
    for (int i = 0; i < kSliceTiles * kSide; ++i) {
      const int feature = first_feature + i / kSide * kTile + column_of_element(i);
      if (start != kAbsent && feature < features)
        store_feature<T>(tensor, start, feature, sums[i / kSide][row * kSide + i % kSide] * factor(row));
    }
  }
}

}  // namespace treadle::kernels::attention::listed
