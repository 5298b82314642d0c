#include "engines/matmul/factors.h"

#include <algorithm>

namespace treadle::products {
namespace {

constexpr int kTmaAlignment = 16;
constexpr int kLineBytes = 128;

/// What the tensor cores are given in place of each side.
struct Format {
  Dtype a, b;
  Summation summation = Summation::kDirect;
  Notes notes = 0;
};

int planes_of(Dtype from, Dtype to) {
  if (to != Dtype::kBFloat16) return 1;
  return from == Dtype::kFloat32 ? kMaxPlanes : from == Dtype::kFloat16 ? 2 : 1;
}

std::vector<Format> formats_of(const Problem& problem) {
  using enum Dtype;
  const Dtype a = problem.a.view.dtype;
  const Dtype b = problem.b[0].view.dtype;
  const auto both = [&](auto holds) { return holds(a) && holds(b); };
  // Runs of depth need the depth on the outer axis, and only 16-bit operands can have it there.
  const bool needs_16_bits = problem.grouping() == Grouping::kDepth;

  if (problem.a.scales || problem.b[0].scales) return {{a, b, Summation::kScaled}};
  if (problem.sum_dtype == kInt32 && !needs_16_bits && both([](Dtype x) { return x == kInt8 || x == kInt4; })) {
    return {{kInt8, kInt8}};
  }
  if (problem.sum_dtype != kFloat32) return {};
  if (both(is_fp8) && !needs_16_bits) return {{a, b, Summation::kPromoted}};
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

/// The factor with its contiguous axis last.
Factor outer_by_inner(const Factor& factor, bool is_k_major) { return is_k_major ? factor : factor.transposed(); }

bool has_aligned_rows(const Factor& rows) {
  const View& view = rows.view;
  return (rows.stride(1) == 1 || rows.extent(1) == 1) &&
         view.alignment(axis_bit(rank_of(view.dims) - 1)) >= kTmaAlignment;
}

bool suits_tma(const Factor& rows) {
  return !rows.selection && has_aligned_rows(rows) && (rows.stride(0) > 0 || rows.extent(0) == 1) &&
         batch_steps_of(rows.view).axes.size() <= kMapBatchRank;
}

/// The producers can pick aligned rows of one matrix.
bool suits_gather(const Factor& factor, Dtype dtype, bool is_k_major) {
  const Factor rows = outer_by_inner(factor, is_k_major);
  return rows.selection && rows.selection->axis == 0 && rows.view.dtype == dtype && has_aligned_rows(rows) &&
         rows.stride(0) <= INT32_MAX && batch_steps_of(rows.view).axes.empty();
}

/// One entry for all the batch entries that share a matrix, unless TMA would then have too many axes to follow.
View distinct_entries(View view) {
  View distinct = view;
  for (int axis = 0; axis < rank_of(view.dims) - 2; ++axis) {
    if (view.strides[axis] == 0) distinct.dims[axis] = 1;
  }
  View packed = distinct;
  packed.strides = row_major_strides(distinct.dims);
  return batch_steps_of(packed.broadcast_to(view.dims)).axes.size() <= kMapBatchRank ? distinct : view;
}

PackedFactor pack(const Factor& factor, Dtype dtype, bool is_k_major, PackedFactors& all) {
  const Factor rows = outer_by_inner(factor, is_k_major);
  if (factor.view.dtype == dtype && suits_tma(rows)) return {factor.view, is_k_major};

  Dims padded = distinct_entries(rows.view).dims;
  View packed{.dtype = dtype, .offset = all.scratch_bytes / bytes_of(dtype), .dims = padded};
  const int64_t row_bytes = bytes_of(dtype, padded.back());
  padded.back() = round_up(row_bytes, row_bytes > 4 * kLineBytes ? kLineBytes : kTmaAlignment) / bytes_of(dtype);
  packed.strides = row_major_strides(padded);

  const int planes = planes_of(factor.view.dtype, dtype);
  all.scratch_bytes += round_up(planes * bytes_of(dtype, volume(padded)), kLineBytes);
  all.repacked_bytes += bytes_of(factor.view.dtype, volume(padded)) + planes * bytes_of(dtype, volume(padded));
  const Factor result = outer_by_inner({packed.broadcast_to(rows.view.dims)}, is_k_major);
  return {result.view, is_k_major, planes, volume(padded), factor};
}

Divisor divisor(int64_t value) { return Divisor::of(static_cast<int>(value)); }

/// Returns the blocks that the job takes.
int64_t bind_job(Binder& binder, RepackJob& job, const PackedFactor& factor) {
  Factor from = outer_by_inner(*factor.source, factor.is_k_major);
  from.view = distinct_entries(from.view);
  const int64_t piece = kTmaAlignment / bytes_of(factor.view.dtype);
  const int64_t batches = volume(from.view.dims, all_axes(from.view.dims.size() - 2));
  constexpr int kTransposingRows = 16;
  const int strip_rows = from.stride(0) == 1 && from.stride(1) != 1 ? kTransposingRows : 1;
  const int64_t strips = ceil_div(from.extent(0), strip_rows);
  const int64_t pieces = ceil_div(from.extent(1), piece);

  job.plane_pieces = factor.plane_stride / piece;
  job.outer_extent = static_cast<int>(from.extent(0));
  job.inner_extent = static_cast<int>(from.extent(1));
  job.row_pieces = static_cast<int>(job.plane_pieces / (batches * from.extent(0)));
  job.reads_vectors = has_aligned_rows(from);
  job.strip_rows = divisor(strip_rows);
  job.strip_pieces = divisor(pieces);
  job.strips = divisor(strips);
  job.piece_count = static_cast<int>(batches * strips * strip_rows * pieces);
  binder.bind(job.from, from.view, from.selection, job.reads_vectors ? kTmaAlignment : 1);
  binder.bind(job.to, factor.view.address(), kTmaAlignment);
  return ceil_div(job.piece_count, kRepackThreads * kRepackPiecesPerThread);
}

KernelCall repack_call(const std::vector<const PackedFactor*>& factors) {
  Launch launch{.blocks = 0, .threads = kRepackThreads, .starts_early = true};
  RepackParams params{};
  Binder binder(launch.arguments, &params);
  for (const PackedFactor* factor : factors) {
    RepackJob& job = params.jobs[params.job_count++];
    job.first_block = static_cast<int>(launch.blocks);
    launch.blocks += bind_job(binder, job, *factor);
  }
  launch.arguments.append(params);
  const std::string config = StructWriter("Config")
                                 .type("From", factors[0]->source->view.dtype)
                                 .type("To", factors[0]->view.dtype)
                                 .constant("kPlanes", factors[0]->planes)
                                 .str();
  return {kernel_source("repack_factors", "matmul/repack.cuh", config, "matmul::Repack<Config>"), std::move(launch)};
}

}  // namespace

int PackedFactors::plane_pairs() const {
  int pairs = 0;
  for (int plane = 0; plane < a.planes; ++plane) pairs += std::min(b[0].planes, kMaxPlanes - plane);
  return pairs;
}

std::vector<PackedFactors> pack_factors(const Problem& problem) {
  constexpr int64_t kMostScratchBytes = int64_t{1} << 34;  // The repacking kernel counts pieces in 32 bits.
  std::vector<PackedFactors> ways;
  for (const Format& format : formats_of(problem)) {
    const bool a_is_k_major = prefers_k_major(problem.a, format.a, problem.grouping());
    const bool b_is_k_major = prefers_k_major(problem.b[0], format.b, problem.grouping());
    const auto add_way = [&](Gathered gathered) {
      PackedFactors way{.gathered = gathered, .summation = format.summation, .numerical_notes = format.notes};
      way.a = gathered == Gathered::kA ? PackedFactor{problem.a.view, a_is_k_major}
                                       : pack(problem.a, format.a, a_is_k_major, way);
      for (const Factor& b : problem.b) {
        way.b.push_back(gathered == Gathered::kB ? PackedFactor{b.view, b_is_k_major}
                                                 : pack(b, format.b, b_is_k_major, way));
      }
      if (way.scratch_bytes <= kMostScratchBytes) ways.push_back(std::move(way));
    };
    add_way(Gathered::kNeither);
    if (format.notes != 0) continue;  // Only TMA rounds to tf32.
    if (suits_gather(problem.a, format.a, a_is_k_major)) add_way(Gathered::kA);
    if (problem.b.size() == 1 && suits_gather(problem.b[0], format.b, b_is_k_major)) add_way(Gathered::kB);
  }
  return ways;
}

std::vector<Action> repack_actions(const PackedFactors& factors) {
  std::vector<std::vector<const PackedFactor*>> launches;
  const auto add = [&](const PackedFactor& factor) {
    if (!factor.source) return;
    const PackedFactor* last = launches.empty() ? nullptr : launches.back().back();
    if (last == nullptr || last->view.dtype != factor.view.dtype ||
        last->source->view.dtype != factor.source->view.dtype) {
      launches.emplace_back();
    }
    launches.back().push_back(&factor);
  };
  add(factors.a);
  std::ranges::for_each(factors.b, add);

  std::vector<Action> actions;
  for (const auto& jobs : launches) actions.emplace_back(repack_call(jobs));
  return actions;
}

void bind_gather(Binder& binder, GatherParams& params, const Factor& factor) {
  const Factor::Selection& selection = *factor.selection;
  params.row_stride = static_cast<int>(factor.stride(selection.axis));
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
                     .l2_promotion_bytes = 256,
                     .rounds_to_tf32 = dtype == Dtype::kFloat32};
  const auto add_axis = [&](int64_t extent, int64_t stride) {
    spec.dims.push_back(extent);
    spec.strides.push_back(extent == 1 ? kTmaAlignment / bytes_of(dtype) : stride);
  };
  add_axis(rows.extent(0), rows.stride(0));
  if (grouping == Grouping::kDepth) add_axis(rows.extent(0), rows.stride(0));
  const BatchSteps steps = factor.batch_steps();
  for (size_t axis = 0; axis < steps.axes.size(); ++axis) add_axis(steps.axes[axis].extent.value, steps.strides[axis]);
  while (spec.dims.size() < 2 + kMapBatchRank) add_axis(1, 0);
  add_axis(factor.planes, factor.plane_stride);
  return spec;
}

}  // namespace treadle::products
