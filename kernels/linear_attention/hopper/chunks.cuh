// Sequences in chunks of 64 tokens: where those lie, how their tiles move, and the record that sums up each.
//
// Let c be the log decay summed from the start of a chunk, S the state there, and a row of K, Q, V or W a token's. What
// the tokens write is W times their strengths b, and with G[i, j] = exp(c[i] - c[j]):
//   W  = inverse (V - exp(c) K S^T)    where inverse = (I + below_diagonal(K K^T G b[j]))^-1; without erasing, W = V
//   O  = exp(c) Q S^T + reads W        where reads = up_to_diagonal(Q K^T G b[j])
//   S' = exp(c[63]) S + W^T (exp(c[63] - c) b K)
// Only differences that are not positive are exponentiated, so no decay is too strong.
#pragma once

#include "attention/hopper/loader.cuh"
#include "linear_attention/hopper/params.h"
#include "linear_attention/sequences.cuh"
#include "primitives/mma.cuh"
#include "primitives/packed_runs.cuh"
#include "primitives/wgmma.cuh"

namespace treadle::kernels::linear::hopper {

template <class Config>
inline constexpr Shape kShapeOf{Config::kColumns, Config::kErases, Config::kDecaysColumns};

struct Chunk {
  Span sequence;
  int index, slot;

  TREADLE_DEVICE int first_token() const { return sequence.start + index * kChunkTokens; }
  TREADLE_DEVICE int tokens() const { return min(sequence.length - index * kChunkTokens, kChunkTokens); }
  TREADLE_DEVICE bool exists() const { return index >= 0 && tokens() > 0; }
  TREADLE_DEVICE int64_t entry(const Problem& p, int head) const { return int64_t{slot} * p.heads + head; }
};

TREADLE_DEVICE Chunk chunk_in_slot(const Sequences& sequences, int slot) {
  const auto place = PackedRuns{kChunkTokens}.locate(slot, sequences.count,
                                                     [&](int sequence) { return start_of(sequences, sequence); });
  return {span_of(sequences, place.sequence), place.run, slot};
}

TREADLE_DEVICE attention::hopper::RowRun rows_of(const MappedTokens& tensor, const Chunk& chunk) {
  // To attention's loader, each token is a batch entry at which a sequence may start.
  const attention::Tokens strides{nullptr, tensor.token_stride, 0, tensor.token_stride};
  return {tensor.map, strides, chunk.sequence.start, chunk.sequence.length};
}

/// One thread calls this. Tokens beyond the sequence and features beyond the tensor arrive as zeros.
template <class Tile>
TREADLE_DEVICE void load_chunk(Tile tile, const MappedTokens& tensor, const Chunk& chunk, int head, uint32_t barrier,
                               int first_feature = 0, ptx::CacheHint hint = ptx::CacheHint::kNormal) {
  rows_of(tensor, chunk)
      .load(tile, tensor.sharers.quotient(head), chunk.index * kChunkTokens, barrier, hint, first_feature);
}

template <class Tile>
TREADLE_DEVICE void prefetch_chunk(const MappedTokens& tensor, const Chunk& chunk, int head) {
  rows_of(tensor, chunk).template prefetch<Tile>(tensor.sharers.quotient(head), chunk.index * kChunkTokens);
}

/// A warpgroup copies a finished tile to the chunk's tokens. Eight lanes write each line of 128 bytes.
template <class Tile>
TREADLE_DEVICE void store_chunk(Tile tile, const Tokens& tensor, const Chunk& chunk, int head, int first_feature) {
  using Vector = Vec<typename Tile::Element, 8>;
  constexpr int kLanes = Tile::kColumns / Vector::kCount, kRowsPerPass = kWarpgroupThreads / kLanes;
  const int row = thread_in_warpgroup() / kLanes, column = thread_in_warpgroup() % kLanes * Vector::kCount;
  const int64_t offset = tensor.offset_of(chunk.first_token() + row, head) + first_feature + column;
  const int rows = first_feature + column < tensor.features ? chunk.tokens() : 0;
  Vector vectors[kChunkTokens / kRowsPerPass];
#pragma unroll
  for (int i = 0; i < kChunkTokens; i += kRowsPerPass)
    vectors[i / kRowsPerPass] = ptx::load_shared<Vector>(tile.address_of(row + i, column));
#pragma unroll
  for (int i = 0; i < kChunkTokens; i += kRowsPerPass) {
    auto* place =
        reinterpret_cast<Vector*>(static_cast<typename Tile::Element*>(tensor.data) + offset + i * tensor.token_stride);
    if (row + i < rows) ptx::store_global_streaming(place, vectors[i / kRowsPerPass]);
  }
}

// ---- Fragments ----

using Square = Accumulator<kChunkTokens>;
using Pair = Vec<float, 2>;

/// The first or the second of the thread's rows of a fragment.
TREADLE_DEVICE int own_row(int half) { return Square::row(2 * half); }
/// Whether the row of register i exceeds its column by `least` or more. One number serves all registers.
TREADLE_DEVICE bool is_below_diagonal(int i, int least) {
  return Square::row(0) - Square::column(0) - least >= Square::column_offset(i) - 8 * Square::row_half(i);
}
/// True in one of the lanes that share those rows.
TREADLE_DEVICE bool leads_rows() { return ptx::lane_index() % kLanesPerRow == 0; }
TREADLE_DEVICE float sum_of_row(float part) {
  return reduce_lanes<kLanesPerRow>(part, [](float a, float b) { return a + b; });
}

template <int kColumns = kChunkTokens, class Make>
TREADLE_DEVICE Accumulator<kColumns> make_fragment(Make make) {
  Accumulator<kColumns> result;
#pragma unroll
  for (int i = 0; i < result.kRegisters; ++i) result[i] = make(i);
  return result;
}

/// Registers i and i + 1 from `make(i)`.
template <int kColumns = kChunkTokens, class Make>
TREADLE_DEVICE Accumulator<kColumns> make_fragment_of_pairs(Make make) {
  Accumulator<kColumns> result;
#pragma unroll
  for (int i = 0; i < result.kRegisters; i += 2) {
    const Pair pair = make(i);
    result[i] = pair[0];
    result[i + 1] = pair[1];
  }
  return result;
}

template <class T, int kColumns>
TREADLE_DEVICE Accumulator<kColumns> to_floats(const RegisterOperand<T, kColumns>& operand) {
  return make_fragment_of_pairs<kColumns>(
      [&](int i) { return cast<float>(Vec<T, 2>{{operand.steps[i / 8][i / 2 % 4]}}); });
}

/// The vector in every row.
template <int kColumns = kChunkTokens, class Vector>
TREADLE_DEVICE Accumulator<kColumns> along_rows(Vector vector) {
  Pair pair;
  return make_fragment_of_pairs<kColumns>([&](int i) {
    if (Square::row_half(i) == 0) pair = ptx::load_shared<Pair>(vector.address_of(Square::column(i)));
    return pair;
  });
}

/// A warp's 16 rows of `a` times the same rows of `b`.
template <bool kAreSame = false, class Tile>
TREADLE_DEVICE void add_row_products(Accumulator<16>& sums, Tile a, Tile b) {
#pragma unroll
  for (int step = 0; step < Tile::kColumns / 16; ++step) {
    uint32_t left[4], other[4];
    ptx::load_matrices(left, detail::step_address(a, step));
    if constexpr (!kAreSame) ptx::load_matrices(other, detail::step_address(b, step));
    const auto& right = kAreSame ? left : other;
    mma::add_step<typename Tile::Element>(sums, 0, left, {{right[0], right[2], right[1], right[3]}});
  }
}

/// In the thread's two rows.
TREADLE_DEVICE Pair diagonal_of(const Accumulator<16>& sums) {
  const int row = ptx::lane_index() / kLanesPerRow;
  return make_vec<2>([&](int half) {
    const float even = sums[6 * half], odd = sums[6 * half + 1];
    return ptx::shuffle(row % 2 == 0 ? even : odd, row * kLanesPerRow + row / 2);
  });
}

// ---- Records ----

/// Without a swizzle, one register of a warp's fragment is 128 contiguous bytes. So such a tile goes straight from
/// registers to global memory, and comes back by one plain copy.
template <class T, int kColumns>
using PlainTile = SharedTile<T, kChunkTokens, kColumns, 16>;

/// All that a walk along a sequence needs of a chunk beside its tokens. None of it depends on the state.
template <class Config>
struct Record {
  using T = typename Config::T;
  static constexpr int kBytes = kShapeOf<Config>.record_bytes();
  static constexpr int kAlignment = 128;
  static constexpr int kWeightedBytes = Config::kDecaysColumns ? PlainTile<T, Config::kColumns>::kBytes : 0;
  /// What depends on the queries comes last, so that a walk which only finds the states need not load it.
  static constexpr int kKeyBytes = kBytes - kSquareBytes - kWeightedBytes;

  uint32_t address;

  TREADLE_DEVICE SharedArray<float, kChunkTokens> operator[](Factor factor) const {
    return {address + 4 * kChunkTokens * int(factor)};
  }
  TREADLE_DEVICE PlainTile<T, kChunkTokens> reads() const { return {address + kKeyBytes}; }
  TREADLE_DEVICE PlainTile<T, kChunkTokens> inverse() const { return {address + Shape::kFactorBytes}; }
  /// With a decay for each column, kRecall, kRead and kWrite are matrices. These are K, Q and K times them.
  TREADLE_DEVICE PlainTile<T, Config::kColumns> weighted(Factor factor) const {
    if (factor == Factor::kRead) return {reads().address + kSquareBytes};
    return {reads().address - (factor == Factor::kRecall ? 2 : 1) * kWeightedBytes};
  }
};

// Where the views of a record point: into shared memory, or, from address 0, into a copy in global memory.

struct ToShared {
  template <class T>
  TREADLE_DEVICE void operator()(uint32_t address, T value, int further = 0) const {
    ptx::store_shared(address + further, value);
  }
};

struct ToGlobal {
  uint8_t* base;

  /// A constant `further` goes into the instruction, as it could not if it were added in 32 bits.
  template <class T>
  TREADLE_DEVICE void operator()(uint32_t address, T value, int further = 0) const {
    ptx::store_global_streaming(reinterpret_cast<T*>(base + address + further), value);
  }
};

template <class Store, class T, int kColumns>
TREADLE_DEVICE void store_plain(Store store, PlainTile<T, kColumns> tile, const RegisterOperand<T, kColumns>& operand) {
  const uint32_t own = tile.address_of(Square::row(0), Square::column(0));
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i)
    store(own, operand.steps[i / 4][i % 4], i / 2 * tile.kPanelBytes + i % 2 * 8 * tile.kSwizzle);
}

}  // namespace treadle::kernels::linear::hopper
