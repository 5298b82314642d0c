// Log decays summed over a chunk, in base 2.
#pragma once

#include "linear_attention/hopper/chunks.cuh"

namespace treadle::kernels::linear::hopper {

/// Anything less decays to zero as well. The bound keeps infinities out of differences, and the sums small enough for
/// the tokens after a strong decay to keep their precision.
TREADLE_DEVICE float in_base_2(float log_decay) { return ptx::max_nan(log_decay * attention::kLog2E, -64.0F); }

/// Of a tensor with one feature. Zero beyond the chunk.
TREADLE_DEVICE float gate_at(const Tokens& tensor, const Chunk& chunk, int head, int token) {
  const int64_t offset = (chunk.first_token() + token) * tensor.token_stride + head * tensor.head_stride;
  return token < chunk.tokens() ? load_element<float>(tensor.data, offset) : 0;
}

/// Each lane of a warp has two neighbouring tokens. Returns the sums up to and with each.
TREADLE_DEVICE Pair running_sums(Pair values) {
  const float through_second = sum_through_lane(values[0] + values[1]);
  const float before = ptx::shuffle_up(through_second, 1);
  return {{(ptx::lane_index() == 0 ? 0 : before) + values[0], through_second}};
}

/// A decay for each column does not factor out of the product of two tokens. But cut the chunk into halves, those into
/// halves, and so on: every two tokens lie in the two halves of exactly one piece, and their decay is that from the
/// earlier to the middle of the piece times that from there to the later. So each level of pieces has one factor for
/// each token and column, none above 1, and one product finds all the level's pairs.
///
/// Where the decay within pieces is mild enough, factors may exceed 1. Then one `is_whole` level finds all pairs within
/// its pieces, and those below it are not needed.
struct Level {
  static constexpr int kCount = 6;

  int bit;
  bool is_whole;

  /// Whether the highest bit in which the row and the column of register i differ is this level's, or one it replaces.
  TREADLE_DEVICE bool has_pair(int i) const {
    const int of_thread = Square::row(0) ^ Square::column(0),
              of_register = 8 * Square::row_half(i) ^ Square::column_offset(i);
    const uint32_t least = is_whole ? 1 : 1 << bit;
    return (of_thread ^ of_register) - least < (2 << bit) - least;
  }
  /// A token's factor as the earlier of a pair, from that as the later.
  TREADLE_DEVICE float as_writer(float factor) const { return is_whole ? ptx::rcp_approx(factor) : factor; }
  /// The last token of the earlier half.
  TREADLE_DEVICE int middle(int token) const { return ((token >> bit | 1) << bit) - 1; }
};

/// [tokens, columns] floats in shared memory.
template <int kColumns>
struct ColumnLogs {
  static constexpr int kStride = kColumns + Shape::kLogPadding;
  static constexpr int kBytes = kColumns == 0 ? 0 : 4 * kChunkTokens * kStride;
  static constexpr int kAlignment = 16;

  uint32_t address;

  TREADLE_DEVICE uint32_t address_of(int token, int column) const { return address + 4 * (token * kStride + column); }

  /// A whole warp calls this.
  static TREADLE_DEVICE void prefetch(const Tokens& log_decay, const Chunk& chunk, int head) {
    constexpr int kLineColumns = 32;
    const auto* logs = static_cast<const float*>(log_decay.data);
#pragma unroll 1
    for (int token = ptx::lane_index(); token < chunk.tokens(); token += kWarpThreads) {
      for (int column = 0; column < log_decay.features; column += kLineColumns)
        ptx::prefetch_l2(logs + log_decay.offset_of(chunk.first_token() + token, head) +
                         column * log_decay.feature_stride);
    }
  }

  /// One thread does this for each column, in whole warps. T is the type that the factors of levels are rounded to.
  template <class T>
  TREADLE_DEVICE void sum_column(const Tokens& log_decay, const Chunk& chunk, int head, int column) const {
    const int tokens = column < log_decay.features ? chunk.tokens() : 0;
    const float* next = static_cast<const float*>(log_decay.data) + log_decay.offset_of(chunk.first_token(), head) +
                        column * log_decay.feature_stride;
    auto values = make_vec<kChunkTokens>([&](int token) {
      const float value = token < tokens ? ptx::load_global(next) : 0;
      next += log_decay.token_stride;
      return value;
    });
    float sum = 0;
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token)
      ptx::store_shared(address_of(token, column), values[token] = sum += in_base_2(values[token]));
    const int lowest = kIsSame<T, BFloat16> ? ptx::redux_min(widest_mild_level(values)) : 0;
    if (ptx::lane_index() == 0) ptx::store_shared(lowest_level_of(column), lowest);
  }

  /// Calls `visit` with the levels that kCount columns from `first` need.
  template <int kCount, class Visit>
  TREADLE_DEVICE void for_each_level(int first, Visit visit) const {
    const int own = ptx::load_shared<int>(lowest_level_of(first + ptx::lane_index() * kWarpThreads % kCount));
    const int lowest = ptx::redux_min(own);
#pragma unroll 1
    for (int bit = lowest; bit < Level::kCount; ++bit) visit(Level{bit, bit == lowest && bit > 0});
  }

  // Fragments of decays, for the kSlice columns from `first`.

  TREADLE_DEVICE Square from_start(int first) const {
    return exponentiated([&](int i) { return at(Square::row(i), first, i); });
  }

  TREADLE_DEVICE Square to_end(int first) const {
    return exponentiated([&](int i) { return difference(kChunkTokens - 1, Square::row(i), first, i); });
  }

  /// Each token's factor as the later of a pair.
  TREADLE_DEVICE Square across_middle(Level level, int first) const {
    return exponentiated([&](int i) {
      const int token = Square::row(i), middle = level.middle(token);
      const bool is_reversed = token < middle && !level.is_whole;
      return difference(is_reversed ? middle : token, is_reversed ? token : middle, first, i);
    });
  }

 private:
  /// In the padding of a row.
  TREADLE_DEVICE uint32_t lowest_level_of(int column) const { return address_of(0, kColumns + column / kWarpThreads); }

  /// bf16 has the range for two such factors. They cover pieces of 16 tokens under KDA's usual bound on the gates.
  static TREADLE_DEVICE int widest_mild_level(const Vec<float, kChunkTokens>& sums) {
    constexpr float kLargestLog = 58;
    int widest = 0;
#pragma unroll
    for (int bit = 2; bit < Level::kCount; ++bit) {
      bool is_mild = true;
#pragma unroll
      for (int middle = (1 << bit) - 1; middle < kChunkTokens; middle += 2 << bit) {
        is_mild &= ptx::abs(sums[middle + 1 - (1 << bit)] - sums[middle]) < kLargestLog;
        is_mild &= ptx::abs(sums[middle + (1 << bit)] - sums[middle]) < kLargestLog;
      }
      if (is_mild) widest = bit;
    }
    return widest;
  }

  TREADLE_DEVICE Pair at(int token, int first, int i) const {
    return ptx::load_shared<Pair>(address_of(token, first + Square::column(i)));
  }

  TREADLE_DEVICE Pair difference(int later, int earlier, int first, int i) const {
    const Pair a = at(later, first, i), b = at(earlier, first, i);
    return {{a[0] - b[0], a[1] - b[1]}};
  }

  template <class Logs>
  static TREADLE_DEVICE Square exponentiated(Logs logs) {
    return make_fragment_of_pairs([&](int i) {
      const Pair pair = logs(i);
      return Pair{{ptx::exp2_approx(pair[0]), ptx::exp2_approx(pair[1])}};
    });
  }
};

}  // namespace treadle::kernels::linear::hopper
