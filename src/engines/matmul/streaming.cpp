// The engine of kernels/matmul/streaming.cuh.
#include <algorithm>

#include "engines/fusion.h"
#include "engines/matmul/problem.h"

namespace treadle::products {
namespace {

constexpr int kPieceBytes = 16;

struct Stream {
  Problem problem;
  bool weights_are_rows;
  Scaling scaling = Scaling::kNone;

  const Factor& tokens() const { return weights_are_rows ? problem.b[0] : problem.a; }
  const Factor& weights(size_t product = 0) const { return weights_are_rows ? problem.a : problem.b[product]; }
  int products() const { return static_cast<int>(problem.b.size()); }
  int piece_depth() const { return 8 * kPieceBytes / bits_of(weights().view.dtype); }
  int64_t token_tiles() const { return ceil_div(tokens().extent(kLineAxis), kStreamingTokens); }
  int64_t line_tiles(int tiles) const { return ceil_div(weights().extent(kLineAxis), 16 * tiles / products()); }
  int64_t blocks(int tiles) const { return problem.batches() * line_tiles(tiles) * token_tiles(); }
};

bool is_narrow(const Factor& factor) {
  const Dtype dtype = factor.view.dtype;
  return is_fp8(dtype) || dtype == Dtype::kInt8 || dtype == Dtype::kInt4 || dtype == Dtype::kE2M1;
}

bool has_aligned_lines(const Factor& factor) {
  return !factor.selection && factor.stride(kDepthAxis) == 1 && factor.stride(kLineAxis) <= INT32_MAX &&
         factor.view.alignment(axis_bit(rank_of(factor.view.dims) - 1)) >= kPieceBytes;
}

/// Scaling the sums of a step is exact. Shorter blocks are scaled in the tokens' type, if that is the declared one.
std::optional<Scaling> scaling_of(const Stream& stream, const Factor& weights) {
  if (!weights.scales) return Scaling::kNone;
  const Factor::Scales& scales = *weights.scales;
  if (scales.block_rows != 1 || span_of(scales.view.dims, scales.view.strides) > INT32_MAX) return std::nullopt;
  if (scales.block_columns % (4 * stream.piece_depth()) == 0) return Scaling::kSums;
  const Dtype dtype = stream.tokens().view.dtype;
  const bool holds_scales = scales.view.dtype == dtype || is_fp8(scales.view.dtype) ||
                            (scales.view.dtype == Dtype::kE8M0 && dtype == Dtype::kBFloat16);
  const bool fits_pieces = scales.block_columns % stream.piece_depth() == 0 || scales.block_columns == 16;
  return scales.result == dtype && holds_scales && fits_pieces ? std::optional(Scaling::kValues) : std::nullopt;
}

bool are_alike(const Factor& one, const Factor& other) {
  const auto format = [](const Factor& factor) {
    const Factor::Scales scales = factor.scales.value_or(Factor::Scales{});
    return std::tuple(factor.view.dtype, scales.view.dtype, scales.block_columns);
  };
  return format(one) == format(other);
}

int shared_bytes() {
  return static_cast<int>(bytes_of(Dtype::kFloat32, kStreamingTilesByWarps * 16 * kStreamingTokens));
}

KernelSource source_of(const Stream& stream, int tiles) {
  constexpr std::string_view kScalings[] = {"None", "Sums", "Values"};
  const auto& scales = stream.weights().scales;
  const int64_t scale_depth = std::min<int64_t>(scales ? scales->block_columns : INT32_MAX, stream.piece_depth());
  const std::string config =
      StructWriter("Config")
          .type("Weight", stream.weights().view.dtype)
          .type("Token", stream.tokens().view.dtype)
          .type("Scale", scales ? scales->view.dtype : Dtype::kFloat32)
          .expression("kScaling", format("matmul::Scaling::k{}", kScalings[static_cast<int>(stream.scaling)]))
          .constant("kScaleDepth", static_cast<int>(scale_depth))
          .constant("kTiles", tiles)
          .constant("kProducts", stream.products())
          .constant("kWeightsAreRows", stream.weights_are_rows)
          .str();
  return kernel_source("streaming_matmul", "matmul/streaming.cuh", config + fusion_source("Body", stream.problem.body),
                       "matmul::StreamingMatmul<Config, Body>");
}

KernelCall call_of(const Stream& stream, int tiles) {
  Launch launch{.blocks = stream.blocks(tiles),
                .threads = 32 * kStreamingTilesByWarps / tiles,
                .shared_bytes = shared_bytes(),
                .starts_early = true};
  StreamingParams params{.token_count = static_cast<int>(stream.tokens().extent(kLineAxis)),
                         .line_count = static_cast<int>(stream.weights().extent(kLineAxis)),
                         .depth = static_cast<int>(stream.problem.depth()),
                         .token_tiles = Divisor::of(stream.token_tiles()),
                         .line_tiles = Divisor::of(stream.line_tiles(tiles))};
  Binder binder(launch.arguments, &params);
  binder.bind(params.tokens, stream.tokens().view, std::nullopt, kPieceBytes);
  for (int product = 0; product < stream.products(); ++product) {
    const Factor& weights = stream.weights(product);
    binder.bind(params.weights[product], weights.view, std::nullopt, kPieceBytes);
    if (!weights.scales) continue;
    binder.bind(params.scales[product], weights.scales->view, std::nullopt);
    params.block_depth = Divisor::of(weights.scales->block_columns);
  }
  binder.bind(params.result, stream.problem);
  launch.arguments.append(params);
  append_operands(launch.arguments, stream.problem.body);
  return {source_of(stream, tiles), std::move(launch)};
}

/// Beside the memory, the limit is the rate at which an SM's L1 cache delivers the weights and the tokens.
double microseconds(const Stream& stream, int tiles, const Target& target) {
  constexpr double kLaunch = 7.5, kMemoryBytes = 2.7e6, kRoundTrip = 1.3, kPerWeight = 1.7e-5,
                   kPerTokenAndPiece = 1.6e-6;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const int64_t depth = stream.problem.depth();
  const int64_t lines = stream.problem.batches() * stream.weights().extent(kLineAxis) * stream.products();
  const int64_t tokens = std::min<int64_t>(stream.tokens().extent(kLineAxis), kStreamingTokens);
  const double block =
      real(depth) * (16 * tiles * kPerWeight + real(tokens * stream.piece_depth()) * kPerTokenAndPiece);
  const int64_t steps = ceil_div(depth, 4 * stream.piece_depth() * kStreamingTilesByWarps / tiles);
  return kLaunch + std::max({real(bytes_of(stream.weights().view.dtype, lines * depth)) / kMemoryBytes,
                             real(ceil_div(stream.blocks(tiles), target.sm_count)) * block, real(steps) * kRoundTrip});
}

Offer offer(const Step& step, const Target& target) {
  if (step.anchor<Matmul>() == nullptr) return {};
  std::optional<Problem> problem = problem_of(step);
  if (!problem || problem->sum_dtype != Dtype::kFloat32 || is_narrow(problem->a) == is_narrow(problem->b[0])) return {};
  const bool weights_are_rows = is_narrow(problem->a);
  const auto stream = std::make_shared<Stream>(std::move(*problem), weights_are_rows);
  const Factor& tokens = stream->tokens();
  if (!is_16_bit_float(tokens.view.dtype) || tokens.scales) return {};
  if (stream->problem.groups || !step.is_pointwise_after_anchor() || stream->products() > (weights_are_rows ? 1 : 2) ||
      !stream->problem.is_addressable() || stream->blocks(stream->products()) > INT32_MAX) {
    return decline("it takes dense products of the same tokens, with a pointwise epilogue");
  }
  const Factor& last = stream->weights(stream->products() - 1);
  const int64_t depth = stream->problem.depth();
  if (!has_aligned_lines(tokens) || !has_aligned_lines(stream->weights()) || !has_aligned_lines(last) || depth == 0 ||
      depth % stream->piece_depth() != 0) {
    return decline("it needs the depth of '{}' and '{}' to be contiguous, aligned to {} bytes and a multiple of {}",
                   tokens.view.name, last.view.name, kPieceBytes, stream->piece_depth());
  }
  const std::optional<Scaling> scaling = scaling_of(*stream, stream->weights());
  if (!scaling || scaling != scaling_of(*stream, last) || !are_alike(stream->weights(), last)) {
    return decline("it cannot apply the scales of '{}' exactly", last.view.name);
  }
  stream->scaling = *scaling;

  Offer result;
  for (int tiles = 4; tiles >= stream->products(); tiles /= 2) {
    result.candidates.push_back({.name = format("{}_lines", 16 * tiles / stream->products()),
                                 .microseconds = microseconds(*stream, tiles, target),
                                 .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE),
                                 .shared_bytes = shared_bytes(),
                                 .emit = [=] { return std::vector<Action>{call_of(*stream, tiles)}; }});
  }
  return result;
}

}  // namespace
}  // namespace treadle::products

namespace treadle {

extern const Engine kStreamingMatmul{"streaming_matmul", Engine::Family::kTuned, products::offer};

}  // namespace treadle
