// Which Philox output decides each score's dropout. Every engine and both passes share it.
#pragma once

#include "attention/visibility.h"
#include "numeric/philox.h"

namespace treadle::kernels::attention {

/// One call decides a cell of eight scores: queries q and q + 8 with keys k, k + 1, k + 8 and k + 9. That is what one
/// thread holds of a 16 x 16 tensor-core tile.
struct Dropout {
  static constexpr int kTile = 16;
  static constexpr int kLevels = 1 << 16;

  uint32_t threshold;  ///< A score is kept if its 16 bits are at least this.
  int heads;
  int query_cells, key_cells;

  static TREADLE_HOST_DEVICE Dropout with(double probability, int heads, int queries, int keys) {
    return {uint32_t(probability * kLevels), heads, ceil_div(queries, kTile) * 8, ceil_div(keys, kTile) * 4};
  }

  /// Bit `place(query, key)` tells whether that score of the cell is kept.
  TREADLE_HOST_DEVICE uint32_t cell(const Scalars& scalars, int batch, int head, uint32_t query, uint32_t key) const {
    const RandomWords random = words(scalars, batch, head, query, key);
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) kept |= uint32_t(is_kept(random, i)) << i;
    return kept;
  }

  TREADLE_HOST_DEVICE RandomWords words(const Scalars& scalars, int batch, int head, uint32_t query,
                                        uint32_t key) const {
    const uint64_t row = (uint64_t(batch) * heads + head) * query_cells + (query / kTile * 8 + query % 8);
    return philox<7>(scalars.seed, scalars.offset, row * key_cells + (key / kTile * 4 + key % 8 / 2));
  }

  TREADLE_HOST_DEVICE bool is_kept(const RandomWords& random, int place) const {
    return random.word[place / 2] << (place % 2 * 16) >= threshold << 16;
  }

  static TREADLE_HOST_DEVICE constexpr int place(int query, int key) {
    return key / 8 % 2 * 4 + query / 8 % 2 * 2 + key % 2;
  }

  TREADLE_HOST_DEVICE bool keeps(const Scalars& scalars, int batch, int head, int query, int key) const {
    return cell(scalars, batch, head, query, key) >> place(query, key) & 1;
  }
};

}  // namespace treadle::kernels::attention
