// Writes results from accumulators, and the padding of dense ones. Each warp works alone.
#pragma once

#include "attention/rows.cuh"
#include "primitives/fragment.cuh"

namespace treadle::kernels::attention::hopper {

inline constexpr int kWarpRows = kFragmentRows / kWarpgroupWarps;

/// A tile through which a warpgroup's results pass. A warp touches only its own rows.
using StagingTile = SharedTile<uint16_t, kFragmentRows, 64>;

struct StoredRow {
  int64_t offset;
  bool exists;
};

// Three ways to store. `locate` maps a row of the accumulator to a StoredRow.

/// For any type and layout.
template <class T>
struct ElementStore {
  using Element = T;

  template <int kColumns, class Locate>
  static TREADLE_DEVICE void store(const Tokens& tensor, int features, const Accumulator<kColumns>& values, StagingTile,
                                   Locate locate) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const StoredRow row = locate(values.row(2 * half));
      if (!row.exists) continue;
#pragma unroll
      for (int i = 0; i < values.kRegisters; ++i) {
        if (values.row_half(i) == half && values.column(i) < features)
          store_feature<T>(tensor, row.offset, values.column(i), values[i]);
      }
    }
  }
};

/// For rows that are made of aligned pairs.
template <class T>
struct PairStore {
  using Element = T;

  template <int kColumns, class Locate>
  static TREADLE_DEVICE void store(const Tokens& tensor, int features, const Accumulator<kColumns>& values, StagingTile,
                                   Locate locate) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const StoredRow row = locate(values.row(2 * half));
      if (!row.exists) continue;
#pragma unroll
      for (int i = 2 * half; i < values.kRegisters; i += 4) {
        if (values.column(i) < features)
          store_vector(tensor.data, row.offset + values.column(i), cast<T>(Vec<float, 2>{{values[i], values[i + 1]}}));
      }
    }
  }
};

/// For 16-bit rows that are made of aligned 16-byte vectors. Eight lanes write each line of 128 bytes.
template <class T>
struct VectorStore {
  using Element = T;

  template <int kColumns, class Locate>
  static TREADLE_DEVICE void store(const Tokens& tensor, int features, const Accumulator<kColumns>& values,
                                   StagingTile staging, Locate locate) {
    constexpr int kWidth = 8;
    constexpr int kLanes = StagingTile::kColumns / kWidth;
    constexpr int kPasses = kWarpRows * kLanes / kWarpThreads;
    const int first_row = kWarpRows * warp_in_warpgroup() + ptx::lane_index() / kLanes;
    const int column = ptx::lane_index() % kLanes * kWidth;
    StoredRow rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = locate(first_row + pass * kWarpRows / kPasses);

    const auto rounded = to_operand<T>(values);
    for_each_index<ceil_div(kColumns, StagingTile::kColumns)>([&](auto index) {
      constexpr int kFirst = decltype(index)::kValue * StagingTile::kColumns;
#pragma unroll
      for (int step = 0; step < min(StagingTile::kColumns, kColumns - kFirst) / 16; ++step)
        ptx::store_matrices(kernels::detail::step_address(staging, step), rounded.steps[kFirst / 16 + step]);
      ptx::sync_warp();
      Vec<T, kWidth> vectors[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        vectors[pass] =
            ptx::load_shared<Vec<T, kWidth>>(staging.address_of(first_row + pass * kWarpRows / kPasses, column));
      ptx::sync_warp();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (rows[pass].exists && kFirst + column < min(features, kColumns))
          store_vector(tensor.data, rows[pass].offset + column + kFirst, vectors[pass]);
      }
    });
  }
};

/// Stores a warpgroup's rows as consecutive tokens of one head, those below `end` only.
template <class Store, int kColumns>
TREADLE_DEVICE void store_tokens(const Tokens& tensor, int features, const Accumulator<kColumns>& values,
                                 StagingTile staging, int64_t head_start, int first, int end) {
  Store::store(tensor, features, values, staging,
               [&](int row) { return StoredRow{head_start + (first + row) * tensor.token_stride, first + row < end}; });
  ptx::sync_warp();
}

/// Calls `fill(batch, head, token)` for each row beyond its sequence's length, with kLanes lanes to a row. One warp of
/// every block calls this.
template <int kLanes, class Fill>
TREADLE_DEVICE void for_each_padding_row(const Lengths& lengths, int batches, int heads, Fill fill) {
  if (!lengths.values) return;
  const int sequences = batches * heads;
  const int sharers = max(ptx::block_count() / sequences, 1);
  constexpr int kRows = kWarpThreads / kLanes;
  for (int index = ptx::block_index(); index < sequences * sharers; index += ptx::block_count()) {
    const int batch = index / sharers / heads;
    const int head = index / sharers % heads;
    const int first = length_of(lengths, batch) + index % sharers * kRows + ptx::lane_index() / kLanes;
#pragma unroll 1
    for (int token = first; token < lengths.capacity; token += sharers * kRows) fill(batch, head, token);
  }
}

template <class Store>
TREADLE_DEVICE void zero_padding(const Tokens& tensor, const Lengths& lengths, int batches, int heads, int features) {
  using T = typename Store::Element;
  constexpr int kLanes = 8;
  constexpr int kWidth = kIsSame<Store, VectorStore<T>> ? 8 : kIsSame<Store, PairStore<T>> ? 2 : 1;
  if (tensor.offsets) return;
  for_each_padding_row<kLanes>(lengths, batches, heads, [&](int batch, int head, int token) {
    const int64_t row = row_of(tensor, batch, head, token);
#pragma unroll 1
    for (int feature = ptx::lane_index() % kLanes * kWidth; feature < features; feature += kLanes * kWidth) {
      if constexpr (kWidth == 1)
        store_feature<T>(tensor, row, feature, 0);
      else
        store_vector(tensor.data, row + feature, Vec<T, kWidth>{});
    }
  });
}

/// Of all the forward pass's outputs.
template <class Store>
TREADLE_DEVICE void write_padding(const ForwardProblem& p) {
  zero_padding<Store>(p.o, p.queries, p.batches, p.heads, p.value_features);
  const auto is_padded = [](const Tokens& tensor) { return tensor.data && !tensor.offsets; };
  if (!is_padded(p.stats) && !is_padded(p.score_max) && !is_padded(p.score_sum_exp)) return;
  for_each_padding_row<1>(p.queries, p.batches, p.heads, [&](int batch, int head, int query) {
    store_statistics(p, {batch, head, query}, {-float_infinity(), 0}, false);
  });
}

}  // namespace treadle::kernels::attention::hopper
