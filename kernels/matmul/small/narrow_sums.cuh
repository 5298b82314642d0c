// A warp's sums over a few 16-bit tokens and weights of 4 or 8 bits. The weights are expanded in registers, and are the
// tall operand of mma.sync. The order of the depths does not matter so long as the tokens' is the same.
#pragma once

#include "matmul/small/expand.cuh"
#include "matmul/small/shares.cuh"

namespace treadle::kernels::matmul::small {

/// A lane has two lines of each fragment of the weights. Fragment j belongs to product j % kProducts.
template <class Config>
struct WeightLines {
  static constexpr int kFragments = Config::kProducts * Config::kWarpColumns / kFragmentLines;
  static constexpr int kCount = 2 * kFragments;

  static TREADLE_DEVICE constexpr int product(int i) { return i / 2 % Config::kProducts; }
  static TREADLE_DEVICE constexpr int first(int i) { return i / 2 / Config::kProducts * kFragmentLines + i % 2 * 8; }
  static TREADLE_DEVICE int own(int i) { return first(i) + ptx::lane_index() / kLanesPerRow; }
};

/// A group is Config::kScaleDepth depths, which have one scale. The four lanes of a line each hold that of one of the
/// warp's next four groups, and have asked for one of the four after those.
template <class Config>
class ScaleQueue {
  using Lines = WeightLines<Config>;
  using Scale = typename Config::Scale;
  using Bits = Conditional<sizeof(Scale) == 4, uint32_t, Piece<sizeof(Scale)>>;

 public:
  static constexpr int kGroups = kNarrowStep / Config::kScaleDepth;  ///< In a step.

  TREADLE_DEVICE ScaleQueue(const TileParams& tiles, const RareParams& p, const Tile& tile, const Share& share)
      : tiles_(tiles), p_(p), first_depth_(tile.depth + share.slice * kNarrowStep) {
#pragma unroll
    for (int product = 0; product < Config::kProducts; ++product) {
      const StridedParams& scales = p.scales[product];
      const uint32_t batch = batch_offset(scales, tile.batch), stride = scales.strides[kLineAxis];
#pragma unroll
      for (int i = 0; i < Lines::kCount; ++i) {
        const int line = tile.column + min(share.column + Lines::own(i), tile.columns - 1);
        if (Lines::product(i) == product) offsets_[i] = pinned(batch + line * stride);
      }
    }
    request();
  }

  /// Moves on to the next few groups, at most four.
  template <int kCount>
  TREADLE_DEVICE void advance() {
    holder_ = kCount == kLanesPerRow ? 0 : next_holder_;
    next_holder_ = (holder_ + kCount) % kLanesPerRow;
    if (holder_ != 0) return;
#pragma unroll
    for (int i = 0; i < Lines::kCount; ++i) held_[i] = widen(bit_cast<Scale>(Bits(requested_[i])));
    request();
  }

  TREADLE_DEVICE float of_line(int i, int group) const {
    return ptx::shuffle(held_[i], (ptx::lane_index() & -kLanesPerRow) + holder_ + group);
  }

 private:
  TREADLE_DEVICE void request() {
    const uint32_t depth =
        first_depth_ + next_ / kGroups * tiles_.depth_warps * kNarrowStep + next_ % kGroups * Config::kScaleDepth;
    const int block = p_.scale_depth.quotient(min<uint32_t>(depth, tiles_.depth - 1));
#pragma unroll
    for (int i = 0; i < Lines::kCount; ++i) {
      const StridedParams& scales = p_.scales[Lines::product(i)];
      requested_[i] = ptx::load_global(static_cast<const Bits*>(scales.data) +
                                       (offsets_[i] + block * uint32_t(scales.strides[kDepthAxis])));
    }
    next_ += kLanesPerRow;
  }

  const TileParams& tiles_;
  const RareParams& p_;
  int first_depth_;
  uint32_t next_ = ptx::lane_index() % kLanesPerRow, holder_ = 0, next_holder_ = 0;
  uint32_t offsets_[Lines::kCount];
  /// A whole register, since packing the bits with others would wait for the load.
  uint32_t requested_[Lines::kCount];
  float held_[Lines::kCount] = {};
};

struct NoScales {
  TREADLE_DEVICE NoScales(const TileParams&, const RareParams&, const Tile&, const Share&) {}
};

/// Config also has Scale, or void, and kScaleDepth, which divides kNarrowStep.
template <class Config, class Feed>
class NarrowSums {
  using Token = typename Config::ElementA;
  using Weight = typename Config::ElementB;
  using Lines = WeightLines<Config>;

 public:
  TREADLE_DEVICE NarrowSums(const TileParams& p, const RareParams& rare, const Tile& tile, const Share& share,
                            const Feed& feed)
      : share_(share), feed_(feed), scales_(p, rare, tile, share) {
    const int token = share.row + token_of(ptx::lane_index() / kLanesPerRow);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      tokens_[i] = feed.a.line_offset(token + 8 * i, ptx::lane_index() % kLanesPerRow * int{sizeof(Tokens)});
#pragma unroll
    for (int j = 0; j < Lines::kFragments; ++j)
      weights_[j] =
          feed.b[Lines::product(2 * j)].fragment_offset(share.column + Lines::first(2 * j), Quarter::of_left());
  }

  /// The tokens of a stretch of depth are put in order once, for all the fragments of the weights.
  TREADLE_DEVICE void add_step(uint32_t stage, int depth) {
#pragma unroll
    for (int first = 0; first < kNarrowStep; first += kStretchDepth) {
      if constexpr (kHasScales) scales_.template advance<kStretchDepth / kScaleDepth>();
      const auto tokens = make_vec<kStretchPieces * kTokenTiles>([&](int i) {
        const int later = first + i / kTokenTiles * kPieceDepth;
        return in_pairs(ptx::load_shared<Tokens>(feed_.a.address(stage + tokens_[i % kTokenTiles], depth, later)));
      });
      const auto weights_of = [&](int j) {
        return make_vec<kStretchPieces / 2>([&](int i) {
          return feed_.b[Lines::product(2 * j)].fragment(stage + weights_[j], depth, first + 2 * i * kPieceDepth);
        });
      };
      auto next = weights_of(0);
#pragma unroll
      for (int j = 0; j < Lines::kFragments; ++j) {
        if (Lines::first(2 * j) > 0 && Lines::first(2 * j) >= share_.columns) break;
        const auto weights = next;
        if (j + 1 < Lines::kFragments) next = weights_of(j + 1);
        add_fragment(j, weights, tokens);
      }
    }
  }

  TREADLE_DEVICE void publish(const TileParams& p, uint32_t first) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = i / 2 * 8 + token_of(ptx::lane_index() % kLanesPerRow * 2 + i % 2);
#pragma unroll
      for (int line = 0; line < Lines::kCount; ++line) {
        const int index = token * p.sum_pitch + Lines::product(line) * p.product_pitch + Lines::own(line);
        if (token < share_.rows && Lines::first(line) < share_.columns)
          ptx::store_shared(first + index * kSumBytes, sums_[line / 2].values[i / 2][line % 2 * 2 + i % 2]);
      }
    }
  }

 private:
  using Expand = Expansion<Weight, Token>;
  using Tokens = Vec<Token, Expand::kValues>;  ///< Those that meet a word of weights.
  static constexpr int kTokenTiles = Config::kWarpRows / 8;
  static constexpr int kPieceDepth = kLanesPerRow * Expand::kValues, kScaleDepth = Config::kScaleDepth;
  static constexpr bool kHasScales = !kIsSame<typename Config::Scale, void>;
  /// Scaling sums is exact, but one mma.sync mixes the depths of a whole piece.
  static constexpr bool kScalesSums = kHasScales && kScaleDepth >= kPieceDepth;

  static constexpr int kStretchDepth = min(kNarrowStep, kLanesPerRow* kScaleDepth);
  static constexpr int kStretchPieces = kStretchDepth / kPieceDepth;

  using Pairs = Vec<uint32_t, Expand::kValues / 2>;
  struct Sums {
    float values[kTokenTiles][4];
  };

  /// For a column of mma.sync. Reversing the bits puts the lanes that read together on different banks.
  static TREADLE_DEVICE int token_of(int column) { return (column & 1) << 2 | (column & 2) | column >> 2; }

  static TREADLE_DEVICE Pairs in_pairs(const Tokens& tokens) {
    return make_vec<Pairs::kCount>([&](int pair) {
      if constexpr (Expand::kIsFp8) return tokens.words[pair];
      const int low = Expand::position(pair, 0), high = Expand::position(pair, 1);
      return pinned(ptx::prmt(tokens.words[low / 2], tokens.words[high / 2], low % 2 == 0 ? 0x5410 : 0x7632));
    });
  }

  TREADLE_DEVICE Pairs expanded(uint32_t word, int line, int piece) const {
    const Pairs values = make_vec<Pairs::kCount>([&](int pair) { return Expand::pair(word, pair); });
    if constexpr (kHasScales && !kScalesSums) {
      const int depth = piece * kPieceDepth + ptx::lane_index() % kLanesPerRow * Expand::kValues;
      const float scale = scales_.of_line(line, depth / kScaleDepth);
      return make_vec<Pairs::kCount>(
          [&](int pair) { return Expand::times(values[pair], ptx::pack<Token>(scale, scale)); });
    }
    return values;
  }

  TREADLE_DEVICE void add_fragment(int j, const Vec<mma::Fragment, kStretchPieces / 2>& weights,
                                   const Vec<Pairs, kStretchPieces * kTokenTiles>& tokens) {
    Sums unscaled = {};
#pragma unroll
    for (int piece = 0; piece < kStretchPieces; ++piece) {
      const auto lines = make_vec<2>(
          [&](int i) { return expanded(weights[piece / 2].registers[piece % 2 * 2 + i], 2 * j + i, piece); });
#pragma unroll
      for (int pair = 0; pair < Pairs::kCount; pair += 2) {
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          const Pairs own = tokens[piece * kTokenTiles + i];
          ptx::mma<Token>((kScalesSums ? unscaled : sums_[j]).values[i],
                          {lines[0][pair], lines[1][pair], lines[0][pair + 1], lines[1][pair + 1]},
                          {own[pair], own[pair + 1]});
        }
      }
      if constexpr (kScalesSums) {
        if ((piece + 1) * kPieceDepth % kScaleDepth != 0) continue;
        const auto scales =
            make_vec<2>([&](int i) { return scales_.of_line(2 * j + i, piece * kPieceDepth / kScaleDepth); });
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; ++i)
          sums_[j].values[i / 4][i % 4] += scales[i % 4 / 2] * unscaled.values[i / 4][i % 4];
        unscaled = {};
      }
    }
  }

  const Share& share_;
  const Feed& feed_;
  Conditional<kHasScales, ScaleQueue<Config>, NoScales> scales_;
  uint32_t tokens_[kTokenTiles], weights_[Lines::kFragments];  ///< In a stage.
  Sums sums_[Lines::kFragments] = {};
};

}  // namespace treadle::kernels::matmul::small
