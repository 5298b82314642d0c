#include "engines/matmul/problem.h"

#include <algorithm>

namespace treadle::products {
namespace {

/// Leaves room for the overhang of the last tiles.
constexpr int64_t kLargestPosition = (int64_t{1} << 31) - (1 << 12);

bool stores_by_columns(const Expression& body) {
  if (body.dims.back() == 1) return false;
  int by_rows = 0;
  int by_columns = 0;
  for (const Operand& operand : body.operands) {
    if (operand.role != Operand::Role::kStore) continue;
    if (operand.view.strides.back() == 1) by_rows += bits_of(operand.view.dtype);
    if (operand.view.strides.end()[-2] == 1) by_columns += bits_of(operand.view.dtype);
  }
  return by_columns > by_rows;
}

/// A band of rows reads all of `b`. If that stays in L2 the bands can be thin, which keeps each wave's stores together;
/// otherwise they are as tall as stays in L2, and at least make a wave square.
int64_t band_rows(const Problem& problem, const Partition& partition, const Target& target) {
  const int64_t resident_bytes = target.l2_bytes / 4;
  const int64_t line_bytes = std::max<int64_t>(bytes_of(problem.a.view.dtype, problem.depth()), 1);
  if (problem.columns() * std::ssize(problem.b) * line_bytes <= resident_bytes) return 1;
  constexpr int64_t kSquareWaveRows = 2048;
  const int64_t rows = std::max(resident_bytes / line_bytes, kSquareWaveRows);
  const int64_t row_tiles = partition.row_tiles(problem);
  const int64_t tallest = std::max<int64_t>(rows / (partition.tile_rows * partition.cluster_rows), 1);
  return ceil_div(row_tiles, ceil_div(row_tiles, tallest));
}

}  // namespace

Grouping Problem::grouping() const {
  if (!groups) return Grouping::kNone;
  return groups->axis == Groups::Axis::kRows ? Grouping::kRows : Grouping::kDepth;
}

bool Problem::is_addressable() const {
  const Partition finest{.tile_rows = 32, .tile_columns = kWidthStep};
  const int64_t group_count = groups ? groups->count : 0;
  return std::max({rows(), columns(), depth(), group_count, body.dims.end()[-2], finest.tiles(*this)}) <=
         kLargestPosition;
}

std::optional<Problem> problem_of(const Step& step) {
  const Matmul& first = *step.anchor<Matmul>();
  std::vector<const Matmul*> products;
  products.reserve(step.anchors.size());
  for (const auto& anchor : step.anchors) products.push_back(&dynamic_cast<const Matmul&>(*anchor));
  const bool shares_a = std::ranges::all_of(products, [&](const Matmul* other) { return other->a == first.a; });
  const bool shares_b = std::ranges::all_of(products, [&](const Matmul* other) { return other->b == first.b; });
  const bool may_transpose = shares_b && !first.has_groups(Groups::Axis::kRows) && !first.result_rows;
  if (!shares_a && !may_transpose) return std::nullopt;

  const int rank = rank_of(step.body.dims);
  const bool has_row_blocks = step.block && step.block.axis == rank - 2;
  const bool transposes = !shares_a || (may_transpose && (step.block ? has_row_blocks : stores_by_columns(step.body)));
  Problem problem{.a = transposes ? first.b.transposed() : first.a,
                  .sum_dtype = first.sum_dtype,
                  .groups = first.groups,
                  .result_rows = first.result_rows,
                  .is_transposed = transposes};
  for (const Matmul* product : products) problem.b.push_back(transposes ? product->a : product->b.transposed());
  const int row_axis = rank - (transposes ? 1 : 2);
  const int column_axis = rank - (transposes ? 2 : 1);
  problem.body = step.body.regroup({row_major_order(rank - 2), {row_axis}, {column_axis}}).expression;
  return problem;
}

std::string_view source_of(Grouping grouping) {
  constexpr std::string_view kNames[] = {"matmul::Grouping::kNone", "matmul::Grouping::kRows",
                                         "matmul::Grouping::kDepth"};
  return kNames[static_cast<int>(grouping)];
}

BatchSteps batch_steps_of(const View& view) {
  BatchSteps steps;
  int64_t inner_entries = 1;
  for (int axis = rank_of(view.dims) - 3; axis >= 0; inner_entries *= view.dims[axis--]) {
    if (view.dims[axis] == 1 || view.strides[axis] == 0) continue;
    if (!steps.axes.empty()) {
      BatchAxis& inner = steps.axes.back();
      const int64_t extent = inner.extent.value;
      if (inner.inner_entries.value * extent == inner_entries && steps.strides.back() * extent == view.strides[axis]) {
        inner.extent = Divisor::of(extent * view.dims[axis]);
        continue;
      }
    }
    steps.axes.push_back({Divisor::of(inner_entries), Divisor::of(view.dims[axis])});
    steps.strides.push_back(view.strides[axis]);
  }
  return steps;
}

void give_unit_axes_strides(TensorMapSpec& spec) {
  for (size_t axis = 1; axis < spec.dims.size(); ++axis) {
    if (spec.dims[axis] == 1) spec.strides[axis] = 16 / bytes_of(spec.dtype);
  }
}

int64_t Partition::tiles(const Problem& problem) const {
  const int64_t short_tiles = problem.grouping() == Grouping::kRows ? problem.groups->count - 1 : 0;
  return problem.batches() * std::min(row_tiles(problem) + short_tiles, problem.rows()) * column_tiles(problem);
}

void Binder::bind(IndexParams& params, const View& indices, int64_t limit) {
  params.stride = indices.strides[0];
  params.limit = static_cast<int>(std::min(limit, kLargestPosition));
  bind(params.indices, indices.address(), sizeof(int32_t));
}

void Binder::bind(StridedParams& params, const View& view, const std::optional<Factor::Selection>& selection,
                  int alignment) {
  bind(params.data, view.address(), std::max(alignment, element_alignment(view.dtype)));
  std::copy(view.strides.end() - 2, view.strides.end(), params.strides);
  if (selection) bind(params.selections[selection->axis], selection->indices, selection->limit);
  const BatchSteps steps = batch_steps_of(view);
  params.batch_rank = rank_of(steps.strides);
  std::ranges::copy(steps.axes, params.batch_axes);
  std::ranges::copy(steps.strides, params.batch_strides);
}

void Binder::bind(ResultParams& params, const Problem& problem) {
  const Dims& dims = problem.body.dims;
  int64_t inner_entries = 1;
  for (int axis = rank_of(dims) - 3; axis >= 0; inner_entries *= dims[axis--]) {
    params.batch_axes[axis] = {Divisor::of(inner_entries), Divisor::of(dims[axis])};
  }
  params.rows.limit = static_cast<int>(dims.end()[-2]);
  if (problem.result_rows) bind(params.rows, *problem.result_rows, dims.end()[-2]);
}

void Binder::bind(ScheduleParams& params, const Problem& problem, const Partition& partition, const Target& target) {
  const int64_t row_tiles = partition.row_tiles(problem);
  const int64_t column_tiles = partition.column_tiles(problem);
  const int64_t band = band_rows(problem, partition, target);
  params = {.rows = static_cast<int>(problem.rows()),
            .columns = static_cast<int>(problem.columns()),
            .depth = static_cast<int>(problem.depth()),
            .tile_columns = partition.tile_columns,
            .cluster_rows = partition.cluster_rows,
            .cluster_columns = partition.cluster_columns,
            .stacks_pairs = partition.stacks_pairs,
            .batches = static_cast<int>(problem.batches()),
            .row_tiles = static_cast<int>(row_tiles),
            .column_tiles = static_cast<int>(column_tiles),
            .batch_tiles = Divisor::of(row_tiles * column_tiles),
            .band_rows = Divisor::of(band),
            .band_tiles = Divisor::of(band * column_tiles),
            .whole_tiles = static_cast<int>(partition.tiles(problem) - partition.split_tiles),
            .parts = Divisor::of(partition.parts)};
  if (!problem.groups) return;
  const View& offsets = problem.groups->offsets;
  params.groups = {.stride = offsets.strides[0],
                   .offset_count = static_cast<int>(offsets.dims[0]),
                   .count = static_cast<int>(problem.groups->count),
                   .is_int64 = offsets.dtype == Dtype::kInt64};
  bind(params.groups.offsets, offsets.address(), static_cast<int>(bytes_of(offsets.dtype)));
}

}  // namespace treadle::products
