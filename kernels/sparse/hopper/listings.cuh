// Inverts lists of whole tiles of keys: which queries list each tile.
#pragma once

#include "attention/functions.cuh"
#include "primitives/fragment.cuh"
#include "sparse/hopper/params.h"
#include "sparse/lists.cuh"

namespace treadle::kernels::attention::listed {

/// Sets the bits of Listings, which start as zeros. A thread takes 64 slots of one list.
template <class Config>
struct MarkListings {
  using Params = WithFunctions<KeyMajorLaunch, Config>;
  static constexpr int kThreads = KeyMajorLaunch::kMarkingThreads;
  static constexpr int kBlocksPerSm = 1;

  static TREADLE_DEVICE void run(const Params& params) {
    const KeyMajorLaunch& p = params.fixed;
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int tiles = p.lists.entries * p.lists.block.value / kFragmentRows;
    BlockDigits digits;
    const int blocks = int(ceil_div(int64_t{p.queries.capacity} * tiles, kThreads));
    const int64_t index = int64_t{digits.take(blocks)} * kThreads + ptx::thread_index();
    const int head = digits.take(p.heads / p.k.group) * p.k.group;
    const int query = int(index / tiles);
    const int key = KeyList(p, p.lists, digits.rest(), head, query).key_at(int(index % tiles) * kFragmentRows);
    if (key == kAbsent) return;
    uint32_t* row = p.listings.row(p, digits.rest(), head, key / kFragmentRows);
    const uint32_t bit = 1U << query % 32;
    if (ptx::atomic_or(row + 1 + query / 32, bit) & bit) ptx::atomic_or(row, 1U);
  }
};

/// Goes through the queries in a run that list a tile. Whole warps call everything here.
class ListingWalk {
 public:
  /// `queries` begins at a multiple of 32.
  TREADLE_DEVICE ListingWalk(const uint32_t* row, Range queries)
      : row_(row), first_word_(queries.begin / 32 - kWarpThreads), end_word_(ceil_div(queries.end, 32)) {}

  TREADLE_DEVICE bool has_repeats() const { return ptx::load_global(row_) != 0; }

  /// Before the first `next`.
  TREADLE_DEVICE int count() const {
    int count = 0;
    for (int first = first_word_ + kWarpThreads; first < end_word_; first += kWarpThreads)
      count += ptx::popc(own_word(first));
    return ptx::redux_add(count);
  }

  /// At most `count` times.
  TREADLE_DEVICE int next() {
    while (!ptx::vote_any(word_ != 0)) word_ = own_word(first_word_ += kWarpThreads);
    constexpr int kNone = kMaxLength;
    const int own = (first_word_ + ptx::lane_index()) * 32 + ptx::popc(~word_ & (word_ - 1));
    const int query = ptx::redux_min(word_ != 0 ? own : kNone);
    if (word_ != 0 && own == query) word_ &= word_ - 1;
    return query;
  }

 private:
  TREADLE_DEVICE uint32_t own_word(int first) const {
    const int word = first + ptx::lane_index();
    return word < end_word_ ? ptx::load_global(row_ + 1 + word) : 0;
  }

  const uint32_t* row_;
  int first_word_, end_word_;
  uint32_t word_ = 0;  // This lane's queries that have yet to come.
};

}  // namespace treadle::kernels::attention::listed
