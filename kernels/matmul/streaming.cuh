// A few tokens times weights of 4 or 8 bits, at the speed of reading the weights. Those go straight to registers, are
// expanded there, and are the tall operand of mma.sync. A lane takes 16 bytes of a line whole: the order of the depths
// does not matter so long as the tokens' is the same. A block's warps share out the depth.
#pragma once

#include "matmul/addressing.cuh"
#include "matmul/expand.cuh"
#include "primitives/fragment.cuh"
#include "ptx/mma.cuh"

namespace treadle::kernels::matmul {

/// Config: Weight, Token, Scale, kScaling, kScaleDepth (for kValues), kTiles, kProducts, kWeightsAreRows.
template <class Config, class Epilogue>
class StreamingMatmul {
 public:
  static constexpr int kWarps = kStreamingTilesByWarps / Config::kTiles;
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kBlocksPerSm = Config::kTiles;

  struct Params {
    StreamingParams product;
    Operands<Epilogue> operands;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    const StreamingParams& p = params.product;
    const int line_tile = p.token_tiles.quotient(ptx::block_index());
    const Place place{p.line_tiles.quotient(line_tile), p.line_tiles.remainder(line_tile) * kLines,
                      p.token_tiles.remainder(ptx::block_index()) * kStreamingTokens};
    ptx::wait_for_prior_grid();
    ptx::launch_dependents();

    Sums sums = {};
    const Reader reader(p, place);
    for (int depth = warp_index() * kStepDepth; depth < p.depth; depth += kWarps * kStepDepth) {
      multiply(reader.read(depth), p.line_count - place.line, sums);
    }
    publish(sums);
    ptx::sync_block();
    finish(params, place);
  }

 private:
  using Weight = typename Config::Weight;
  using Token = typename Config::Token;
  using Scale = typename Config::Scale;
  using Expand = Expansion<Weight, Token>;

  static constexpr int kTiles = Config::kTiles;  ///< Of 16 lines. Tile i belongs to product i % kProducts.
  static constexpr int kProducts = Config::kProducts;
  static constexpr int kLines = 16 * kTiles / kProducts;
  static constexpr int kTokenTiles = kStreamingTokens / 8;
  static constexpr int kPieceDepth = 128 / kBits<Weight>;
  static constexpr int kStepDepth = kLanesPerRow * kPieceDepth;
  static constexpr int kPieceScales = Config::kScaling == Scaling::kValues ? kPieceDepth / Config::kScaleDepth : 1;

  /// The lanes of a row then each read the scales of different lines. 4-bit weights leave no registers for them all.
  static constexpr bool kSharesScales = Config::kScaling == Scaling::kSums && kBits<Weight> == 4 && kTiles > 1;

  using Sums = float[kTiles][kTokenTiles][4];
  using Results = SharedArray<float, 0>;

  struct Place {
    int batch, line, token;
  };

  /// A lane's share of one step. It has two lines of each tile.
  struct Step {
    Vec<Weight, kPieceDepth> weights[2 * kTiles];
    Scale scales[2 * kTiles][kPieceScales];
    Vec<Token, kPieceDepth> tokens[kTokenTiles];
  };

  static TREADLE_DEVICE int quad() { return ptx::lane_index() / kLanesPerRow; }
  static TREADLE_DEVICE int line_of(int i) { return i / 2 / kProducts * 16 + i % 2 * 8 + quad(); }

  /// Lines and tokens beyond the product repeat the last, and their sums are dropped.
  class Reader {
   public:
    TREADLE_DEVICE Reader(const StreamingParams& p, Place place) : p_(p), place_(place) {
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        weights_[product] = byte_of<Weight>(p.weights[product].data, batch_offset(p.weights[product], place.batch));
        scales_[product] = byte_of<Scale>(p.scales[product].data, batch_offset(p.scales[product], place.batch));
      }
      tokens_ = byte_of<Token>(p.tokens.data, batch_offset(p.tokens, place.batch));
    }

    TREADLE_DEVICE Step read(int first_depth) const {
      const int own_depth = first_depth + ptx::lane_index() % kLanesPerRow * kPieceDepth;
      const bool inside = own_depth < p_.depth;
      const int depth = inside ? own_depth : first_depth;
      Step step{};
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const auto* piece = reinterpret_cast<const Vec<Weight, kPieceDepth>*>(weights_at(i / 2 % kProducts, i, depth));
        // Any 4-bit weights are finite, so past the depth it is enough that the tokens are zero.
        if (inside || kBits<Weight> == 4) step.weights[i] = ptx::load_global_streaming_ahead(piece);
      }
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        const int token = min(place_.token + 8 * i + quad(), p_.token_count - 1);
        if (inside)
          step.tokens[i] = load_vector<Token, kPieceDepth>(tokens_, token * p_.tokens.strides[kLineAxis] + depth);
      }
      if constexpr (kSharesScales) {
#pragma unroll
        for (int i = 0; i < 2 * kTiles; i += kLanesPerRow)
          step.scales[i][0] = scale_at(i + ptx::lane_index() % kLanesPerRow, depth, 0);
      } else if constexpr (Config::kScaling != Scaling::kNone) {
#pragma unroll
        for (int i = 0; i < 2 * kTiles * kPieceScales; ++i) {
          step.scales[i / kPieceScales][i % kPieceScales] = scale_at(i / kPieceScales, depth, i % kPieceScales);
        }
      }
      return step;
    }

   private:
    TREADLE_DEVICE int line(int i) const { return min(place_.line + line_of(i), p_.line_count - 1); }

    TREADLE_DEVICE const uint8_t* weights_at(int product, int i, int depth) const {
      const uint32_t line_bytes = p_.weights[product].strides[kLineAxis] * kBits<Weight> / 8;
      return weights_[product] + (uint64_t{uint32_t(line(i))} * line_bytes + uint32_t(depth) / (8 / kBits<Weight>));
    }

    TREADLE_DEVICE Scale scale_at(int i, int depth, int later_blocks) const {
      const bool is_first = i / 2 % kProducts == 0;
      const int64_t* strides = p_.scales[is_first ? 0 : kProducts - 1].strides;
      const int block = p_.block_depth.quotient(depth) + later_blocks;
      return load_element<Scale>(is_first ? scales_[0] : scales_[kProducts - 1],
                                 line(i) * int(strides[kLineAxis]) + block * int(strides[kDepthAxis]));
    }

    const StreamingParams& p_;
    Place place_;
    const uint8_t *weights_[kProducts], *scales_[kProducts], *tokens_;
  };

  /// Pair `pair` of a piece, of the weights or of the tokens that meet them.
  static TREADLE_DEVICE uint32_t weight_pair(const Step& step, int i, int pair) {
    const uint32_t values =
        Expand::pair(step.weights[i].words[2 * pair / Expand::kValues], pair % (Expand::kValues / 2));
    if constexpr (Config::kScaling != Scaling::kValues) {
      return values;
    } else {
      const float scale = widen(step.scales[i][2 * pair / Config::kScaleDepth]);
      return Expand::times(values, ptx::pack<Token>(scale, scale));
    }
  }

  static TREADLE_DEVICE uint32_t token_pair(const Vec<Token, kPieceDepth>& tokens, int pair) {
    const auto position = [&](int half) {
      return 2 * pair / Expand::kValues * Expand::kValues + Expand::position(pair % (Expand::kValues / 2), half);
    };
    if constexpr (Expand::kIsFp8) return tokens.words[pair];
    return ptx::prmt(tokens.words[position(0) / 2], tokens.words[position(1) / 2],
                     position(0) % 2 == 0 ? 0x5410 : 0x7632);
  }

  static TREADLE_DEVICE float sum_scale(const Step& step, int i) {
    if constexpr (!kSharesScales) return widen(step.scales[i][0]);
    return ptx::shuffle(float(widen(step.scales[i - i % kLanesPerRow][0])), quad() * kLanesPerRow + i % kLanesPerRow);
  }

  static TREADLE_DEVICE void multiply(const Step& step, int lines, Sums& sums) {
    constexpr bool kScalesSums = Config::kScaling == Scaling::kSums;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      // The branch also keeps ptxas from interleaving the tiles, whose unscaled sums would not all fit in registers.
      if (kSharesScales && tile > 0 && tile / kProducts * 16 >= lines) break;
      float unscaled[kTokenTiles][4] = {};
#pragma unroll
      for (int pair = 0; pair < kPieceDepth / 2; pair += 2) {
        const auto a = make_vec<4>([&](int r) { return weight_pair(step, 2 * tile + r % 2, pair + r / 2); });
#pragma unroll
        for (int i = 0; i < kTokenTiles; ++i) {
          const uint32_t b[] = {token_pair(step.tokens[i], pair), token_pair(step.tokens[i], pair + 1)};
          ptx::mma<Token>(kScalesSums ? unscaled[i] : sums[tile][i], a.values, b);
        }
      }
      if constexpr (kScalesSums) {
        const float scales[] = {sum_scale(step, 2 * tile), sum_scale(step, 2 * tile + 1)};
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; ++i) {
          sums[tile][i / 4][i % 4] += scales[i % 4 / 2] * unscaled[i / 4][i % 4];
        }
      }
    }
  }

  static TREADLE_DEVICE int result_index(int warp, int product, int token, int line) {
    return ((warp * kProducts + product) * kStreamingTokens + token) * kLines + line;
  }

  static TREADLE_DEVICE void publish(const Sums& sums) {
    const int warp = warp_index();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i) {
        const int token = i / 4 * 8 + ptx::lane_index() % kLanesPerRow * 2 + i % 2;
        const int index = result_index(warp, tile % kProducts, token, line_of(2 * tile + i % 4 / 2));
        Results{ptx::shared_base()}.store(index, sums[tile][i / 4][i % 4]);
      }
    }
  }

  struct Io : GeneralIo<Epilogue, OnePoint<Point<Epilogue::kRank>>> {
    int token, line;

    template <int kProduct>
    TREADLE_DEVICE auto anchor() const {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum += Results{ptx::shared_base()}.load(result_index(warp, kProduct, token, line));
      return splat(sum);
    }
  };

  static TREADLE_DEVICE void finish(const Params& params, Place place) {
    const StreamingParams& p = params.product;
    const auto origin = matrix_origin<Epilogue::kRank>(p.result, place.batch);
#pragma unroll 1
    for (int i = ptx::thread_index(); i < kStreamingTokens * kLines; i += kThreads) {
      const int token = place.token + i / kLines;
      const int line = place.line + i % kLines;
      if (token >= p.token_count) break;
      const auto point = Config::kWeightsAreRows
                             ? point_in(origin, line < p.line_count ? line : kNowhere, token, p.token_count)
                             : point_in(origin, token, line, p.line_count);
      Io io{{params.operands, {point}}, i / kLines, i % kLines};
      Epilogue::run(io);
    }
  }
};

}  // namespace treadle::kernels::matmul
