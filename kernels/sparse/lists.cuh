// Reads a query's list of keys.
#pragma once

#include "attention/problem.cuh"
#include "primitives/packed_runs.cuh"
#include "sparse/params.h"

namespace treadle::kernels::attention::listed {

/// For a key, and for the offset of a row.
inline constexpr int kAbsent = -1;

class KeyList {
 public:
  /// `head` is a query head.
  TREADLE_DEVICE KeyList(const Problem& p, const Lists& lists, int batch, int head, int query) : lists_(lists) {
    head /= p.k.group;
    const Visibility visible = lists.band.over(length_of(p.queries, batch), length_of(lists.keys, batch));
    limit_ = visible.keys_of({query, query + 1}).size();
    entries_ = query < visible.queries ? lists.entries : 0;
    if (entries_ == 0) return;
    if (lists.counts.data)
      entries_ = min(max(load_element<int>(lists.counts.data, row_of(lists.counts, batch, head, query)), 0), entries_);
    if (lists.indices.data)
      indices_ = static_cast<const int*>(lists.indices.data) + row_of(lists.indices, batch, head, query);
    else
      entries_ = min(entries_, limit_);
  }

  TREADLE_DEVICE int entries() const { return entries_; }
  TREADLE_DEVICE int slots() const { return entries_ * lists_.block.value; }

  /// Empty for an entry that is masked.
  TREADLE_DEVICE Range keys_of(int entry) const {
    if (entry >= entries_) return {};
    const int index = indices_ ? ptx::load_global(indices_ + entry * lists_.indices.feature_stride) : entry;
    const int64_t first = int64_t{index} * lists_.block.value;
    if (first < 0 || first >= limit_) return {};
    return {int(first), min(int(first) + lists_.block.value, limit_)};
  }

  /// Of `count` slots that belong to one entry.
  TREADLE_DEVICE Range keys_from(int slot, int count) const {
    const Range keys = keys_of(lists_.block.quotient(slot));
    const int key = keys.begin + lists_.block.remainder(slot);
    return {key, min(key + count, keys.end)};
  }

  TREADLE_DEVICE int key_at(int slot) const {
    const Range keys = keys_from(slot, 1);
    return keys.size() > 0 ? keys.begin : kAbsent;
  }

 private:
  const Lists& lists_;
  const int* indices_ = nullptr;
  int entries_, limit_;
};

TREADLE_DEVICE int64_t row_or_absent(const KeyTokens& tensor, int batch, int head, int key) {
  return key == kAbsent ? kAbsent : key_row_of(tensor, batch, head, key);
}

/// Takes the digits of this block's index, the fastest first.
class BlockDigits {
 public:
  TREADLE_DEVICE explicit BlockDigits(int index = ptx::block_index()) : rest_(index) {}

  TREADLE_DEVICE int take(int base) {
    const int digit = rest_ % base;
    rest_ /= base;
    return digit;
  }
  TREADLE_DEVICE int rest() const { return rest_; }

 private:
  int rest_;
};

/// Consecutive queries of one sequence, for one head of K. The host's query_runs counts them.
struct QueryRun {
  int batch, first_query, key_head;

  /// Later queries tend to have longer lists, so they come first. Whole warps call this.
  static TREADLE_DEVICE QueryRun of(const Problem& p, const Lists& lists, BlockDigits& digits, int size) {
    const bool is_packed = lists.packed_queries > 0;
    const int slots = is_packed ? p.batches + lists.packed_queries / size : ceil_div(p.queries.capacity, size);
    const int slot = slots - 1 - digits.take(slots);
    const int key_head = digits.take(p.heads / p.k.group);
    if (!is_packed) return {digits.take(p.batches), slot * size, key_head};
    const auto place = PackedRuns{size}.locate(
        slot, p.batches, [&](int batch) { return ptx::load_global(p.queries.values + batch * p.queries.stride); });
    const bool is_empty = place.run < 0 || place.run > p.queries.capacity / size;
    return {place.sequence, is_empty ? p.queries.capacity : place.run * size, key_head};
  }
};

/// Query heads of one query that share a list. They are the rows of a tile.
struct HeadTile {
  int batch, query;
  int first_head, heads;

  static TREADLE_DEVICE HeadTile of(const Problem& p, const Lists& lists, BlockDigits& digits, int rows) {
    const int first = digits.take(ceil_div(p.k.group, rows)) * rows;
    const QueryRun run = QueryRun::of(p, lists, digits, 1);
    return {run.batch, run.first_query, run.key_head * p.k.group + first, min(rows, p.k.group - first)};
  }

  TREADLE_DEVICE bool exists(const Problem& p) const { return query < length_of(p.queries, batch); }
  TREADLE_DEVICE KeyList list(const Problem& p, const Lists& lists) const {
    return {p, lists, batch, first_head, query};
  }
  TREADLE_DEVICE int64_t offset_in(const Tokens& tensor, int row) const {
    return row < heads ? row_of(tensor, batch, first_head + row, query) : kAbsent;
  }
};

TREADLE_DEVICE float load_or_zero(const Tokens& tensor, int64_t row) {
  return row == kAbsent ? 0.0F : load_element<float>(tensor.data, row);
}

/// `product` is scaled.
template <Weighting kWeighting>
TREADLE_DEVICE float weighted_product(float product, float term) {
  if constexpr (kWeighting == Weighting::kIndexer)
    return term * ptx::max_nan(product, 0.0F);
  else
    return term == -float_infinity() ? 0.0F : ptx::exp2_approx((product - term) * kLog2E);
}

/// The score of a slot that is masked.
template <Weighting kWeighting>
TREADLE_DEVICE float masked_score() {
  return kWeighting == Weighting::kIndexer ? -float_infinity() : 0.0F;
}

}  // namespace treadle::kernels::attention::listed
