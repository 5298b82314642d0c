// The engine of kernels/matmul/small: one candidate for each of its kernels that suits, with the best tile for that.
#include "engines/matmul/small.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engines/matmul/hopper.h"

namespace treadle::products::thin {
namespace {

/// Both heavy ones are the same kernel, and the light one has both feeds.
constexpr Variant kLight{{16, 16}, 1, 4}, kHeavy{{64, 32}, 1, 2}, kHeavyWithRuns{{64, 32}, kRunPoints, 2};
constexpr Variant kFewTokens4Bits{{16, 64}, 1, 2}, kFewTokens8Bits{{16, 32}, 1, 2}, kManyTokens{{32, 64}, 1, 1};

constexpr int kLeastBoxDepth = 128;  ///< Less does not pay for fetching the tensor maps.

uint8_t log_of(int least) { return std::bit_width<unsigned>(least - 1); }

bool is_narrow(const Factor& factor) {
  const Dtype dtype = factor.view.dtype;
  return is_fp8(dtype) || dtype == Dtype::kInt8 || dtype == Dtype::kInt4 || dtype == Dtype::kE2M1;
}

bool is_contiguous(const Factor& factor, int axis) { return factor.stride(axis) == 1 || factor.extent(axis) == 1; }

/// Where both axes are contiguous, the longer makes the rows.
bool is_k_major(const Factor& factor) {
  return is_contiguous(factor, kDepthAxis) &&
         (!is_contiguous(factor, kLineAxis) || factor.extent(kDepthAxis) >= factor.extent(kLineAxis));
}

Factor rows_of(const Factor& factor) { return is_k_major(factor) ? factor : factor.transposed(); }

/// The kernel steps through a factor in 32 bits.
bool has_rows(const Factor& factor) {
  const Factor rows = rows_of(factor);
  return !factor.selection && is_contiguous(rows, 1) && rows.stride(0) >= 0 &&
         bytes_of(factor.view.dtype, rows.stride(0)) <= UINT32_MAX / kBlockThreads;
}

bool is_tidy(const Factor& factor) { return is_k_major(factor) && has_aligned_rows(factor); }

bool suits_tma(const Factor& factor) {
  return is_tidy(factor) && (factor.stride(kLineAxis) > 0 || factor.extent(kLineAxis) == 1) &&
         batch_steps_of(factor.view).axes.size() <= 1;
}

/// The depths that have one scale, as far as the kernel knows.
int scale_depth(const Factor& weights) {
  return static_cast<int>(std::gcd<int64_t>(weights.scales ? weights.scales->block_columns : 0, kNarrowStep));
}

/// Sums are scaled in fp32. Blocks that are too short for that are scaled in the tokens' type, if that is declared.
bool can_scale(const Factor& weights, Dtype token) {
  if (!weights.scales) return true;
  const Factor::Scales& scales = *weights.scales;
  if (scales.block_rows != 1 || bits_of(scales.view.dtype) < 8 || bits_of(scales.view.dtype) > 32 ||
      span_of(scales.view.dims, scales.view.strides) > INT32_MAX)
    return false;
  if (bytes_of(weights.view.dtype, scale_depth(weights)) >= kPieceBytes) return true;
  const Dtype dtype = scales.view.dtype;
  const bool holds_scales = dtype == token || is_fp8(dtype) || (dtype == Dtype::kE8M0 && token == Dtype::kBFloat16);
  return scale_depth(weights) == kPlainStep && scales.result == token && holds_scales;
}

bool are_alike(const Factor& one, const Factor& other) {
  const auto format = [](const Factor& factor) {
    const Factor::Scales scales = factor.scales.value_or(Factor::Scales{});
    return std::tuple(factor.view.dtype, scales.view.dtype, scales.block_columns, is_k_major(factor));
  };
  return format(one) == format(other);
}

bool stores_each_point_apart(const Expression& body) {
  return std::ranges::none_of(body.operands, [](const Operand& operand) {
    const View& view = operand.view;
    bool is_broadcast = false;
    for (size_t axis = 0; axis < view.dims.size(); ++axis)
      is_broadcast |= view.dims[axis] > 1 && view.strides[axis] == 0;
    return operand.role == Operand::Role::kStore && is_broadcast;
  });
}

/// As far as the kernel could do anything about it.
bool has_aligned_result(const Expression& body) {
  const auto first = std::ranges::find(body.operands, Operand::Role::kStore, &Operand::role);
  return first == body.operands.end() || first->view.strides.back() != 1 || has_aligned_rows({first->view});
}

/// The kernel has narrow weights on the right.
void transpose(Problem& problem) {
  const int rank = rank_of(problem.body.dims);
  std::swap(problem.a, problem.b[0]);
  problem.body = problem.body.regroup({row_major_order(rank - 2), {rank - 1}, {rank - 2}}).expression;
}

/// Why the kernel cannot do the problem; empty if it can.
std::string obstacle_in(const Problem& problem) {
  const Factor &a = problem.a, &b = problem.b[0];
  if (!is_16_bit_float(a.view.dtype) || a.scales || !(is_narrow(b) || (b.view.dtype == a.view.dtype && !b.scales)) ||
      !are_alike(b, problem.b.back())) {
    return "it multiplies 16-bit floats by their like, or by weights of 4 or 8 bits";
  }
  for (const Factor* factor : {&a, &b, &problem.b.back()}) {
    if (!has_rows(*factor))
      return format("'{}' has no contiguous axis, or its rows are too far apart", factor->view.name);
    if (is_narrow(b) && !is_tidy(*factor))
      return format("it needs the depth of '{}' to be contiguous and aligned to {} bytes", factor->view.name,
                    kPieceBytes);
    if (!can_scale(*factor, a.view.dtype))
      return format("it cannot apply the scales of '{}' exactly", factor->view.name);
  }
  const size_t params_bytes = sizeof(TileParams) + kMaxFactors * sizeof(FactorParams) + sizeof(RareParams);
  if (!problem.is_addressable() || !fits_arguments(problem, params_bytes))
    return "the product or its epilogue is too large";
  return stores_each_point_apart(problem.body) ? "" : "a result of its epilogue is broadcast";
}

Outline outline_of(const Problem& problem) {
  const auto written_bytes = static_cast<double>(problem.body.bytes_moved());
  const auto is_aligned = [](const Factor& factor) { return has_aligned_rows(rows_of(factor)); };
  return {.batches = problem.batches(),
          .lines = {static_cast<int>(problem.rows()), static_cast<int>(problem.columns())},
          .depth = static_cast<int>(problem.depth()),
          .products = static_cast<int>(problem.b.size()),
          .weight_bits = bits_of(problem.b[0].view.dtype),
          .is_k_major = {is_k_major(problem.a), is_k_major(problem.b[0])},
          .is_aligned = {is_aligned(problem.a), std::ranges::all_of(problem.b, is_aligned)},
          .has_aligned_result = has_aligned_result(problem.body),
          .read_bytes = memory_bytes_of(problem) - kLeavesL2 * written_bytes,
          .written_bytes = written_bytes,
          .instructions = EpiloguePlan(problem).instructions()};
}

KernelSource source_of(const Problem& problem, const Variant& variant) {
  const Factor& b = problem.b[0];
  const bool is_light = variant.warp_lines[0] == kLight.warp_lines[0];
  const std::string config = StructWriter("Config")
                                 .type("ElementA", problem.a.view.dtype)
                                 .type("ElementB", b.view.dtype)
                                 .type("Scale", b.scales ? kernel_type(b.scales->view.dtype) : "void")
                                 .constant("kScaleDepth", scale_depth(b))
                                 .constant("kProducts", static_cast<int>(problem.b.size()))
                                 .constant("kWarpRows", variant.warp_lines[0])
                                 .constant("kWarpColumns", variant.warp_lines[1])
                                 .constant("kStepDepth", is_narrow(b) ? kNarrowStep : kPlainStep)
                                 .constant("kHasBoxes", is_narrow(b) ? variant.uses_tma : is_light)
                                 .constant("kHasCopies", !is_narrow(b) || !variant.uses_tma)
                                 .constant("kHasRuns", !is_narrow(b) && !is_light)
                                 .constant("kBlocksPerSm", variant.blocks_per_sm)
                                 .str();
  return kernel_source("small_matmul", "matmul/small/matmul.cuh", config + fusion_source("Body", problem.body),
                       "matmul::small::Matmul<Config, Body>");
}

/// `position` is 0 for `a`, and counts on through each `b`.
void append_side(Arguments& arguments, const Factor& factor, const Layout& layout, int position) {
  const int side = std::min(position, 1);
  const Dtype dtype = factor.view.dtype;
  const Factor rows = rows_of(factor);
  const auto row_bytes = static_cast<uint32_t>(bytes_of(dtype, rows.stride(0)));
  const int pass_rows = kBlockThreads / layout.row_pieces[side];
  const bool tiles_are_aligned = layout.tiles[side] == 1 || bytes_of(dtype, layout.tile_lines[side]) % kPieceBytes == 0;
  FactorParams params{.row_bytes = row_bytes,
                      .pass_bytes = pass_rows * row_bytes,
                      .block_bytes = is_k_major(factor) ? static_cast<uint32_t>(bytes_of(dtype, layout.block_depth))
                                                        : layout.block_depth * row_bytes,
                      .lines = static_cast<int>(factor.extent(kLineAxis)),
                      .tile_lines = layout.tile_lines[side],
                      .warp_lines = layout.warp_lines[side],
                      .stage_offset = side * (layout.side_bytes[0] + (position - 1) * layout.side_bytes[1]),
                      .pitch = layout.pitches[side],
                      .pass_pitch = pass_rows * layout.pitches[side],
                      .depth_pitch = is_k_major(factor) ? static_cast<int>(bytes_of(dtype)) : layout.pitches[side],
                      .log_row_pieces = log_of(layout.row_pieces[side]),
                      .log_warps = log_of(layout.warps[side]),
                      .is_k_major = is_k_major(factor),
                      .is_aligned = has_aligned_rows(rows) && (is_k_major(factor) || tiles_are_aligned)};
  const size_t at = arguments.append(params);
  arguments.bind_pointer(at + offsetof(FactorParams, data), factor.view.address(),
                         params.is_aligned ? kPieceBytes : element_alignment(dtype));
}

TensorMapSpec map_of(const Factor& factor, int tile_lines) {
  const Dtype dtype = factor.view.dtype;
  const BatchSteps steps = batch_steps_of(factor.view);
  TensorMapSpec spec{.base = factor.view.address(),
                     .dtype = Dtype::kUint8,
                     .dims = {bytes_of(dtype, factor.extent(kDepthAxis)), factor.extent(kLineAxis),
                              steps.axes.empty() ? 1 : steps.axes[0].extent.value},
                     .strides = {1, bytes_of(dtype, factor.stride(kLineAxis)),
                                 steps.axes.empty() ? 0 : bytes_of(dtype, steps.strides[0])},
                     .box = {kPanelBytes, tile_lines, 1},
                     .l2_promotion_bytes = 2 * kPanelBytes};
  give_unit_axes_strides(spec);
  return spec;
}

void append_rare_params(Arguments& arguments, const Problem& problem, const Variant& variant, const Layout& layout) {
  while (arguments.bytes().size() % alignof(RareParams) != 0) arguments.append(int64_t{0});
  RareParams params{};
  Binder binder(arguments, &params);
  if (variant.uses_tma) binder.bind(params.maps[0], map_of(problem.a, layout.tile_lines[0]));
  binder.bind(params.batches[0], problem.a.view, std::nullopt);
  for (size_t product = 0; product < problem.b.size(); ++product) {
    const Factor& b = problem.b[product];
    binder.bind(params.batches[1 + product], b.view, std::nullopt);
    if (variant.uses_tma) binder.bind(params.maps[1 + product], map_of(b, layout.tile_lines[1]));
    if (!b.scales) continue;
    binder.bind(params.scales[product], b.scales->view, std::nullopt);
    params.scale_depth = Divisor::of(std::min<int64_t>(b.scales->block_columns, INT32_MAX));
  }
  binder.bind(params.result, problem);
  arguments.append(params);
}

KernelCall call_of(const Problem& problem, const Outline& outline, const Variant& variant, const Layout& layout) {
  Launch launch{.blocks = layout.blocks,
                .threads = kBlockThreads,
                .cluster = layout.parts,
                .shared_bytes = layout.shared_bytes,
                .starts_early = true};
  launch.arguments.append(TileParams{.parts = Divisor::of(layout.parts),
                                     .column_tiles = Divisor::of(layout.tiles[1]),
                                     .row_tiles = Divisor::of(layout.tiles[0]),
                                     .depth = static_cast<int>(problem.depth()),
                                     .part_depth = layout.part_depth,
                                     .block_depth = layout.block_depth,
                                     .part_rows = ceil_div(layout.tile_lines[0], layout.parts),
                                     .blocks_ahead = layout.blocks_ahead,
                                     .stage_bytes = layout.stage_bytes,
                                     .depth_warps = layout.depth_warps,
                                     .sum_pitch = layout.sum_pitch,
                                     .product_pitch = layout.product_pitch,
                                     .log_row_threads = log_of(layout.row_threads),
                                     .column_step = layout.column_step,
                                     .shift_mask = outline.has_aligned_result ? 0 : kRunPoints - 1,
                                     .barrier_offset = layout.barrier_offset,
                                     .bypasses_l1 = outline.is_stream(),
                                     .uses_tma = variant.uses_tma,
                                     .has_runs = variant.points > 1});
  append_side(launch.arguments, problem.a, layout, 0);
  for (int product = 0; product < std::ssize(problem.b); ++product)
    append_side(launch.arguments, problem.b[product], layout, 1 + product);
  append_operands(launch.arguments, problem.body);
  append_rare_params(launch.arguments, problem, variant, layout);
  return {source_of(problem, variant), std::move(launch)};
}

std::vector<Variant> variants_for(const Problem& problem, const Outline& outline, const Target& target) {
  const bool has_maps = target.is_hopper() && suits_tma(problem.a) && std::ranges::all_of(problem.b, suits_tma);
  std::vector variants{kLight, kHeavy, kHeavyWithRuns};
  if (outline.is_narrow()) {
    const Variant few = outline.weight_bits == 4 ? kFewTokens4Bits : kFewTokens8Bits;
    variants = {outline.lines[0] <= few.warp_lines[0] ? few : kManyTokens};
  }
  variants[0].uses_tma = has_maps && (outline.is_narrow() || outline.depth >= kLeastBoxDepth);
  for (Variant& variant : variants)
    variant.warp_lines[1] = std::max(variant.warp_lines[1] / outline.products, kFragmentLines);
  return variants;
}

std::string name_of(const Variant& variant, const Layout& layout) {
  const std::string name = format("{}x{}_warp{}x{}{}", layout.tile_lines[0], layout.tile_lines[1],
                                  variant.warp_lines[0], variant.warp_lines[1], variant.points > 1 ? "_runs" : "");
  return layout.parts > 1 ? format("{}_split{}", name, layout.parts) : name;
}

Offer offer(const Step& step, const Target& target) {
  if (step.anchor<Matmul>() == nullptr) return {};
  std::optional<Problem> found = problem_of(step);
  if (!found || found->sum_dtype != Dtype::kFloat32 || found->groups || found->result_rows || found->depth() == 0)
    return {};
  if (is_narrow(found->a) && found->b.size() == 1) transpose(*found);
  if (!is_16_bit_float(found->a.view.dtype) || !(target.is_hopper() || is_narrow(found->b[0]))) return {};
  if (found->b.size() > 2 || !step.is_pointwise_after_anchor())
    return decline("it takes one product or two, with a pointwise epilogue");
  if (std::string obstacle = obstacle_in(*found); !obstacle.empty()) return {.reason = std::move(obstacle)};

  const auto problem = std::make_shared<const Problem>(std::move(*found));
  const Outline outline = outline_of(*problem);
  Offer result;
  for (const Variant& variant : variants_for(*problem, outline, target)) {
    const std::optional<Choice> choice = choose_layout(outline, variant, target);
    if (!choice) continue;
    result.candidates.push_back(
        {.name = name_of(variant, choice->layout),
         .microseconds = choice->microseconds,
         .numerical_notes = notes_of(NumericalNote_t::TENSOR_CORE),
         .shared_bytes = choice->layout.shared_bytes,
         .emit = [=] { return std::vector<Action>{call_of(*problem, outline, variant, choice->layout)}; }});
  }
  return result;
}

}  // namespace
}  // namespace treadle::products::thin

namespace treadle {

extern const Engine kSmallMatmul{"small_matmul", Engine::Family::kTuned, products::thin::offer};

}  // namespace treadle
