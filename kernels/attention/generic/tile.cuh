// fp32 products of 64 x 64 tiles by a block of 256 threads, from operands of any type and layout.
#pragma once

#include "attention/silu.h"
#include "attention/sparsity.cuh"
#include "primitives/shared.cuh"

namespace treadle::kernels::attention::generic {

/// A thread holds a square of a tile. The threads that share its rows are neighbouring lanes.
inline constexpr int kSide = 4;
inline constexpr int kLanesAcross = kTile / kSide;
inline constexpr int kSliceTiles = kSlice / kTile;
using Square = Vec<float, kSide * kSide>;

TREADLE_DEVICE int row_of_element(int i) { return ptx::thread_index() / kLanesAcross * kSide + i / kSide; }
TREADLE_DEVICE int column_of_element(int i) { return ptx::thread_index() % kLanesAcross * kSide + i % kSide; }

template <class Combine>
TREADLE_DEVICE float reduce_across(float value, Combine combine) {
  return reduce_lanes<kLanesAcross>(value, combine);
}
TREADLE_DEVICE float sum_across(float value) {
  return reduce_across(value, [](float a, float b) { return a + b; });
}

/// Up to kTile consecutive tokens of one head. Whatever lies outside reads as zero.
template <class T, class Tensor>
struct TokenBlock {
  const Tensor& tensor;
  int batch, head, first, length, features;

  TREADLE_DEVICE float operator()(int token, int feature) const {
    if (first + token >= length || feature >= features) return 0;
    if constexpr (kIsSame<Tensor, KeyTokens>)
      return load_feature<T>(tensor, key_row_of(tensor, batch, head, first + token), feature);
    else
      return load_feature<T>(tensor, row_of(tensor, batch, head, first + token), feature);
  }
};

/// The scores of one tile that this thread holds: queries are rows.
struct ScorePoints {
  static constexpr int kCount = Square::kCount;

  int batch, head, first_query, first_key;
  Visibility visible;

  TREADLE_DEVICE int query(int i) const { return first_query + row_of_element(i); }
  TREADLE_DEVICE int key(int i) const { return first_key + column_of_element(i); }
  TREADLE_DEVICE bool is_visible(int i) const {
    return query(i) < visible.queries && visible.keys_of({query(i), query(i) + 1}).contains(key(i));
  }
  TREADLE_DEVICE BlockKind kind(const Problem& p) const {
    static_assert(kSmallestBlock % kTile == 0);
    return kind_of_block(p.block_map, batch, head, first_query, first_key);
  }
  TREADLE_DEVICE Point<4> operator[](int i) const { return {{batch, head, query(i), key(i)}, is_visible(i)}; }
};

class Products {
 public:
  TREADLE_DEVICE Products() : a_(shared_.take<Chunk>()), b_(shared_.take<Chunk>()), weights_(shared_.take<Weights>()) {}

  /// The dot product of each of a's tokens with each of b's.
  template <class A, class B>
  TREADLE_DEVICE Square dots(const A& a, const B& b) const {
    Square sums{};
    for (int first = 0; first < a.features; first += kChunk) {
      ptx::sync_block();
      for (int i = ptx::thread_index(); i < kTile * kChunk; i += kThreads) {
        a_.store(i % kChunk * kPitch + i / kChunk, a(i / kChunk, first + i % kChunk));
        b_.store(i % kChunk * kPitch + i / kChunk, b(i / kChunk, first + i % kChunk));
      }
      ptx::sync_block();
      accumulate(sums, a_.address);
    }
    return sums;
  }

  /// Adds weights * tokens to `sums`, for kSlice features. With `transposes`, the weights' rows are the tokens.
  template <class Block>
  TREADLE_DEVICE void add_weighted(Square (&sums)[kSliceTiles], const Square& weights, bool transposes,
                                   const Block& tokens, int first_feature) const {
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      const int row = row_of_element(i);
      const int column = column_of_element(i);
      weights_.store(transposes ? row * kPitch + column : column * kPitch + row, weights[i]);
    }
#pragma unroll
    for (int tile = 0; tile < kSliceTiles; ++tile) {
      const int feature = first_feature + tile * kTile;
      for (int first = 0; first < kTile && feature < tokens.features; first += kChunk) {
        ptx::sync_block();
        for (int i = ptx::thread_index(); i < kTile * kChunk; i += kThreads)
          b_.store(i / kTile * kPitch + i % kTile, tokens(first + i / kTile, feature + i % kTile));
        ptx::sync_block();
        accumulate(sums[tile], weights_.address_of(first * kPitch));
      }
    }
  }

 private:
  using Chunk = SharedArray<float, kChunk * kPitch>;
  using Weights = SharedArray<float, kTile * kPitch>;
  using Side = Vec<float, kSide>;

  TREADLE_DEVICE void accumulate(Square& sums, uint32_t a) const {
#pragma unroll 4
    for (int k = 0; k < kChunk; ++k) {
      const Side rows = ptx::load_shared<Side>(a + (k * kPitch + row_of_element(0)) * int(sizeof(float)));
      const Side columns = ptx::load_shared<Side>(b_.address_of(k * kPitch + column_of_element(0)));
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) sums[i] = ptx::fma(rows[i / kSide], columns[i % kSide], sums[i]);
    }
  }

  SharedAllocator shared_;
  Chunk a_, b_;
  Weights weights_;
};

/// A block's part of a result [batch, heads, tokens, features]: kTile tokens by kSlice features.
struct Part {
  int batch, head, first_token, first_feature;
  int features;

  TREADLE_DEVICE Part(int heads, int tokens, int features) : features(features) {
    int index = ptx::block_index();
    const auto take = [&](int count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    first_feature = take(ceil_div(features, kSlice)) * kSlice;
    first_token = take(ceil_div(tokens, kTile)) * kTile;
    head = take(heads);
    batch = index;
  }

  /// Stores `finish(row in the thread's square, sum)` for the tokens below `length`, and zeros up to `stored`.
  template <class T, class Finish>
  TREADLE_DEVICE void store(const Tokens& tensor, int length, int stored, const Square (&sums)[kSliceTiles],
                            Finish finish) const {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const int token = first_token + row_of_element(row * kSide);
      if (token >= stored) continue;
      const int64_t start = row_of(tensor, batch, head, token);
#pragma unroll
      for (int i = 0; i < kSliceTiles * kSide; ++i) {
        const int feature = first_feature + i / kSide * kTile + column_of_element(i);
        if (feature >= features) continue;
        const float sum = sums[i / kSide][row * kSide + i % kSide];
        store_feature<T>(tensor, start, feature, token < length ? finish(row, sum) : 0.0F);
      }
    }
  }
};

/// From scaled products to scores, with -inf for those that are not visible.
template <class Config, class Params>
TREADLE_DEVICE Square scores_of(const Params& params, const ScorePoints& points, Square products) {
  if constexpr (kIsGiven<typename Config::Score>) products = evaluate(params.score, points, products);
  if (points.kind(params.fixed) == BlockKind::kPartial) products = masked<Config>(params, points, products);
  return make_vec<Square::kCount>([&](int i) { return points.is_visible(i) ? products[i] : -float_infinity(); });
}

TREADLE_DEVICE Silu silu(float score) { return Silu::of(score, ptx::exp(-score)); }

/// What each probability is multiplied by after the softmax.
template <class Config, class Params>
TREADLE_DEVICE Square weights_of(const Params& params, const Scalars& scalars, const ScorePoints& points) {
  Square weights = make_vec<Square::kCount>([&](int i) {
    const bool is_kept = !Config::kHasDropout ||
                         params.fixed.dropout.keeps(scalars, points.batch, points.head, points.query(i), points.key(i));
    return is_kept ? scalars.kept_scale : 0.0F;
  });
  if constexpr (kIsGiven<typename Config::Weight>)
    weights = apply<function::Mul>(weights, evaluate(params.weight, points));
  return weights;
}

}  // namespace treadle::kernels::attention::generic
