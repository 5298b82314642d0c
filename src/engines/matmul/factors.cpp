#include "engines/matmul/factors.h"

#include <algorithm>
#include <bit>

namespace treadle::products {
namespace {

constexpr int kTmaAlignment = 16;
constexpr int64_t kLineBytes = 128;
constexpr int64_t kLongRowBytes = 4 * kLineBytes;  ///< Longer rows of a copy are padded to whole cache lines.

int planes_of(Dtype from, Dtype to) {
  if (to != Dtype::kBFloat16) return 1;
  return from == Dtype::kFloat32 ? kMaxPlanes : from == Dtype::kFloat16 ? 2 : 1;
}

/// Whether the scales can be applied to the sums of each stage, so that fp8 data goes to the tensor cores as it is.
bool scales_stages(const Problem& problem) {
  constexpr int64_t kStageDepth = kDepthBytes, kLeastColumns = 128;
  const auto suits = [&](const Factor& factor) {
    if (!factor.scales || !is_fp8(factor.view.dtype)) return false;
    const View& scales = factor.scales->view;
    return scales.dtype == Dtype::kFloat32 && factor.scales->block_columns == kStageDepth &&
           span_of(scales.dims, scales.strides) <= INT32_MAX && batch_steps_of(scales).axes.size() <= kMapBatchRank;
  };
  return suits(problem.a) && suits(problem.b[0]) && problem.b[0].scales->block_rows % kLeastColumns == 0 &&
         problem.grouping() != Grouping::kDepth;
}

std::vector<Format> formats_of(const Problem& problem, bool has_wgmma) {
  if (has_wgmma && scales_stages(problem)) {
    // Two such products are much faster one after the other than together in fp32.
    if (problem.b.size() > 1) return {};
    return {{problem.a.view.dtype, problem.b[0].view.dtype, Summation::kScaled}};
  }
  // Runs of depth need the depth on the outer axis, and only 16-bit operands can have it there.
  return products::formats_of(problem.a.dtype(), problem.b[0].dtype(), problem.sum_dtype,
                              problem.grouping() == Grouping::kDepth, has_wgmma);
}

/// The factor with its contiguous axis last.
Factor outer_by_inner(const Factor& factor, bool is_k_major) { return is_k_major ? factor : factor.transposed(); }

bool suits_tma(const Factor& rows) {
  return !rows.selection && !rows.scales && has_aligned_rows(rows) && (rows.stride(0) > 0 || rows.extent(0) == 1) &&
         batch_steps_of(rows.view).axes.size() <= kMapBatchRank;
}

/// The loader can pick aligned rows of one matrix.
bool suits_gather(const Factor& rows, Dtype dtype) {
  const bool needs_tma = dtype == Dtype::kFloat32;  // For its rounding.
  return rows.selection && !rows.scales && rows.selection->axis == 0 && rows.view.dtype == dtype && !needs_tma &&
         has_aligned_rows(rows) && bytes_of(dtype, rows.extent(1)) % kTmaAlignment == 0 && rows.stride(0) >= 0 &&
         bytes_of(dtype, rows.stride(0)) <= INT32_MAX && batch_steps_of(rows.view).axes.empty();
}

/// 0 for `a` or 1 for `b`.
std::optional<int> side_to_gather(const Problem& problem, const Format& format) {
  const Grouping grouping = problem.grouping();
  if (grouping == Grouping::kNone) return std::nullopt;
  if (suits_gather(outer_by_inner(problem.a, grouping == Grouping::kRows), format.a)) return 0;
  const bool may_gather_b = grouping == Grouping::kDepth && problem.b.size() == 1;
  return may_gather_b && suits_gather(problem.b[0].transposed(), format.b) ? std::optional(1) : std::nullopt;
}

/// One entry for all the batch entries that share a matrix, unless TMA would then have too many axes to follow.
Factor distinct_entries(const Factor& factor) {
  Factor distinct = factor;
  for (int axis = 0; axis < rank_of(factor.view.dims) - 2; ++axis) {
    if (factor.view.strides[axis] != 0 || (factor.scales && factor.scales->view.strides[axis] != 0)) continue;
    distinct.view.dims[axis] = 1;
    if (distinct.scales) distinct.scales->view.dims[axis] = 1;
  }
  View packed = distinct.view;
  packed.strides = row_major_strides(packed.dims);
  return batch_steps_of(packed.broadcast_to(factor.view.dims)).axes.size() <= kMapBatchRank ? distinct : factor;
}

int64_t slabs_of(const Factor& rows) {
  constexpr int64_t kSlabBytes = 8 << 20, kLeastRowBytes = 1024;
  if (!rows.selection || rows.selection->axis != 0 || rows.extent(0) <= rows.selection->limit) return 1;
  const int64_t row_bytes = bytes_of(rows.view.dtype, rows.extent(1));
  const int64_t slabs = std::min(ceil_div(row_bytes * rows.selection->limit, kSlabBytes), row_bytes / kLeastRowBytes);
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(slabs, 1)));
}

/// Returns the blocks that the job takes.
int64_t bind_job(Binder& binder, RepackJob& job, const PackedFactor& factor) {
  const Factor from = distinct_entries(outer_by_inner(*factor.source, factor.is_k_major));
  const int64_t piece = kTmaAlignment / bytes_of(factor.view.dtype);
  const int64_t batches = volume(from.view.dims, all_axes(from.view.dims.size() - 2));
  constexpr int kTransposingRows = 16;
  const int strip_rows = from.stride(0) == 1 && from.stride(1) != 1 ? kTransposingRows : 1;
  const int64_t strips = ceil_div(from.extent(0), strip_rows);
  const int64_t slabs = slabs_of(from);
  const int64_t row_threads = ceil_div(from.extent(1), piece * slabs * kRepackPieces);

  job.plane_pieces = factor.plane_stride / piece;
  job.outer_extent = static_cast<int>(from.extent(0));
  job.inner_extent = static_cast<int>(from.extent(1));
  job.row_pieces = static_cast<int>(job.plane_pieces / (batches * from.extent(0)));
  job.reads_vectors =
      has_aligned_rows(from) && from.extent(1) % piece == 0 && !(from.selection && from.selection->axis == 1);
  job.strip_rows = Divisor::of(strip_rows);
  job.row_threads = Divisor::of(row_threads);
  job.strips = Divisor::of(strips);
  job.slabs = Divisor::of(slabs);
  job.thread_count = static_cast<int>(batches * slabs * strips * strip_rows * row_threads);
  binder.bind(job.from, from.view, from.selection, job.reads_vectors ? kTmaAlignment : 1);
  if (from.scales) {
    binder.bind(job.scales, from.scales->view, std::nullopt);
    job.block_extents[0] = Divisor::of(from.scales->block_rows);
    job.block_extents[1] = Divisor::of(from.scales->block_columns);
  }
  binder.bind(job.to, factor.view.address(), kTmaAlignment);
  return ceil_div(job.thread_count, kRepackThreads);
}

std::string repack_config(const PackedFactor& factor) {
  const Factor& source = *factor.source;
  return StructWriter("Config")
      .type("From", source.view.dtype)
      .type("Scale", source.scales ? kernel_type(source.scales->view.dtype) : "void")
      .type("Scaled", source.dtype())
      .type("To", factor.view.dtype)
      .constant("kPlanes", factor.planes)
      .str();
}

KernelCall repack_call(const std::vector<const PackedFactor*>& factors) {
  Launch launch{.blocks = 0, .threads = kRepackThreads, .starts_early = true};
  RepackParams params{};
  Binder binder(launch.arguments, &params);
  for (const PackedFactor* factor : factors) {
    params.first_blocks[params.job_count] = static_cast<int>(launch.blocks);
    launch.blocks += bind_job(binder, params.jobs[params.job_count++], *factor);
  }
  launch.arguments.append(params);
  return {kernel_source("repack_factors", "matmul/repack.cuh", repack_config(*factors[0]), "matmul::Repack<Config>"),
          std::move(launch)};
}

}  // namespace

std::vector<Format> formats_of(Dtype a, Dtype b, Dtype sum_dtype, bool needs_16_bits, bool has_wgmma) {
  using enum Dtype;
  const auto both = [&](auto holds) { return holds(a) && holds(b); };
  if (sum_dtype == kInt32 && !needs_16_bits && both(is_small_integer) && (has_wgmma || (a != kUint8 && b != kUint8)))
    return {{a == kInt4 ? kInt8 : a, b == kInt4 ? kInt8 : b}};
  if (sum_dtype != kFloat32) return {};
  if (has_wgmma && both(is_fp8) && !needs_16_bits) return {{a, b, Summation::kPromoted}};
  if ((a == kFloat16 || b == kFloat16) &&
      both([](Dtype x) { return x == kFloat16 || (bits_of(x) <= 8 && x != kE8M0); })) {
    return {{kFloat16, kFloat16}};
  }
  if (both([](Dtype x) { return planes_of(x, kBFloat16) == 1; })) return {{kBFloat16, kBFloat16}};

  std::vector<Format> formats{{kBFloat16, kBFloat16, Summation::kPlane}};
  if ((a == kFloat32 || b == kFloat32) && !needs_16_bits) {
    formats.push_back({kFloat32, kFloat32, Summation::kDirect, notes_of(NumericalNote_t::DOWN_CONVERT_INPUTS)});
  }
  return formats;
}

bool prefers_k_major(const Factor& factor, Dtype dtype, Grouping grouping) {
  if (grouping == Grouping::kDepth) return false;
  return !is_16_bit_float(dtype) || factor.stride(kLineAxis) != 1 || factor.stride(kDepthAxis) == 1 ||
         factor.extent(kDepthAxis) == 1;
}

bool has_aligned_rows(const Factor& rows) {
  View view = rows.view;
  if (rows.selection) view.dims.end()[rows.selection->axis - 2] = rows.selection->limit;
  return (rows.stride(1) == 1 || rows.extent(1) == 1) &&
         view.alignment(axis_bit(rank_of(view.dims) - 1)) >= kTmaAlignment;
}

PackedFactor pack(Factor factor, Dtype dtype, bool is_k_major, PackedFactors& all) {
  if (all.summation == Summation::kScaled) factor.scales.reset();
  if (factor.view.dtype == dtype && suits_tma(outer_by_inner(factor, is_k_major))) return {factor.view, is_k_major};
  return repack(factor, dtype, is_k_major, all);
}

PackedFactor repack(const Factor& factor, Dtype dtype, bool is_k_major, PackedFactors& all) {
  const Factor rows = outer_by_inner(factor, is_k_major);
  Dims padded = distinct_entries(rows).view.dims;
  View packed{.dtype = dtype, .offset = all.scratch_bytes / bytes_of(dtype), .dims = padded};
  const int64_t row_bytes = bytes_of(dtype, padded.back());
  padded.back() = round_up(row_bytes, row_bytes > kLongRowBytes ? kLineBytes : kTmaAlignment) / bytes_of(dtype);
  packed.strides = row_major_strides(padded);

  const int planes = planes_of(factor.dtype(), dtype);
  all.scratch_bytes += round_up(planes * bytes_of(dtype, volume(padded)), kLineBytes);
  all.repacked_bytes += bytes_of(factor.view.dtype, volume(padded)) + planes * bytes_of(dtype, volume(padded));
  const Factor result = outer_by_inner({packed.broadcast_to(rows.view.dims)}, is_k_major);
  return {result.view, is_k_major, planes, volume(padded), factor};
}

int PackedFactors::plane_pairs() const {
  int pairs = 0;
  for (int plane = 0; plane < a.planes; ++plane) pairs += std::min(b[0].planes, kMaxPlanes - plane);
  return pairs;
}

std::vector<PackedFactors> pack_factors(const Problem& problem, bool has_wgmma) {
  std::vector<PackedFactors> ways;
  for (const Format& format : formats_of(problem, has_wgmma)) {
    // A group starts on any row, but a TMA box must start on 16 bytes of its inner axis.
    const bool a_is_k_major =
        problem.grouping() == Grouping::kRows || prefers_k_major(problem.a, format.a, problem.grouping());
    const bool b_is_k_major = prefers_k_major(problem.b[0], format.b, problem.grouping());
    const std::optional<int> side = side_to_gather(problem, format);
    for (const bool gathers : {false, true}) {
      if (gathers && !side) continue;
      PackedFactors way{.gathers = gathers,
                        .gathered = side.value_or(0),
                        .summation = format.summation,
                        .numerical_notes = format.notes};
      way.a = gathers && side == 0 ? PackedFactor{problem.a.view, problem.grouping() != Grouping::kDepth}
                                   : pack(problem.a, format.a, a_is_k_major, way);
      for (const Factor& b : problem.b)
        way.b.push_back(gathers && side == 1 ? PackedFactor{b.view, false} : pack(b, format.b, b_is_k_major, way));
      if (way.scratch_bytes <= kMostScratchBytes) ways.push_back(std::move(way));
    }
  }
  return ways;
}

std::vector<Action> repack_actions(const PackedFactors& factors) {
  std::vector<std::vector<const PackedFactor*>> launches;
  const auto add = [&](const PackedFactor& factor) {
    if (!factor.source) return;
    if (launches.empty() || repack_config(*launches.back().back()) != repack_config(factor)) launches.emplace_back();
    launches.back().push_back(&factor);
  };
  add(factors.a);
  std::ranges::for_each(factors.b, add);

  std::vector<Action> actions;
  actions.reserve(launches.size());
  for (const auto& jobs : launches) actions.emplace_back(repack_call(jobs));
  return actions;
}

void bind_gather(Binder& binder, GatherParams& params, const Factor& factor) {
  const Factor::Selection& selection = *factor.selection;
  params.row_bytes = static_cast<uint32_t>(bytes_of(factor.view.dtype, factor.stride(selection.axis)));
  params.columns = static_cast<int>(factor.extent(1 - selection.axis));
  binder.bind(params.data, factor.view.address(), kTmaAlignment);
  binder.bind(params.rows, selection.indices, selection.limit);
}

TensorMapSpec tensor_map_of(const PackedFactor& factor, Grouping grouping, int tile_lines, int sharers) {
  const Factor rows = outer_by_inner({factor.view}, factor.is_k_major);
  const Dtype dtype = factor.view.dtype;
  const int64_t panel = kDepthBytes / bytes_of(dtype);
  TensorMapSpec spec{.base = factor.view.address(),
                     .dtype = dtype,
                     .dims = {rows.extent(1)},
                     .strides = {1},
                     .box = {panel, (factor.is_k_major ? tile_lines : panel) / sharers, 1, 1, 1},

                     .rounds_to_tf32 = dtype == Dtype::kFloat32};
  const auto add_axis = [&](int64_t extent, int64_t stride) {
    spec.dims.push_back(extent);
    spec.strides.push_back(stride);
  };
  add_axis(rows.extent(0), rows.stride(0));
  if (grouping == Grouping::kDepth) add_axis(rows.extent(0), rows.stride(0));
  const BatchSteps steps = factor.batch_steps();
  for (size_t axis = 0; axis < steps.axes.size(); ++axis) add_axis(steps.axes[axis].extent.value, steps.strides[axis]);
  while (spec.dims.size() < 2 + kMapBatchRank) add_axis(1, 0);
  // Fetching more than a row of the box pays only if that does not then straddle the larger unit.
  // It delays the first stage, which a small factor cannot make up for.
  constexpr int64_t kLargeBytes = 4 << 20;
  if (factor.is_k_major && bytes_of(dtype, rows.stride(0)) % (2 * kLineBytes) == 0 &&
      bytes_of(dtype, volume(factor.view.dims)) > kLargeBytes)
    spec.l2_promotion_bytes = 2 * kLineBytes;
  add_axis(factor.planes, factor.plane_stride);
  give_unit_axes_strides(spec);
  return spec;
}

}  // namespace treadle::products
