#include "engines/map/transpose.h"

#include <algorithm>

#include "engines/map/mapping.h"

namespace treadle::map {
namespace {

using kernels::map::kTransposePitch;
using kernels::map::kTransposeTile;

/// Under this extent most of a tile would be empty, and L1 serves the strided loads well enough.
constexpr int kSmallestExtent = 12;

bool wants_transposing(const Operand& operand, const Expression& expression, int across) {
  const Dims& strides = operand.view.strides;
  return operand.role == Operand::Role::kLoad && strides[across] == 1 && std::abs(strides.back()) > 1 &&
         is_major(operand, expression);
}

std::optional<int> axis_across(const Expression& expression) {
  if (expression.dims.back() < kSmallestExtent) return std::nullopt;
  for (int axis = 0; axis < rank_of(expression.dims) - 1; ++axis) {
    const auto wants = [&](const Operand& operand) { return wants_transposing(operand, expression, axis); };
    if (expression.dims[axis] >= kSmallestExtent && std::ranges::any_of(expression.operands, wants)) return axis;
  }
  return std::nullopt;
}

int tile_bytes(Dtype dtype) {
  const int slot_bytes = dtype == Dtype::kBool ? 1 : std::max(bits_of(dtype), 32) / 8;
  return round_up(kTransposeTile * kTransposePitch * slot_bytes, 16);
}

}  // namespace

std::optional<KernelCall> transposing_call(const Expression& expression, const Target& target) {
  const auto found = axis_across(expression);
  if (!found) return std::nullopt;
  AxisList others = row_major_order(rank_of(expression.dims) - 1);
  std::erase(others, *found);
  const Expression body = expression.regroup({others, {*found}, {rank_of(expression.dims) - 1}}).expression;
  const int along = rank_of(body.dims) - 1, across = along - 1;

  Expression direct{body.dims};
  std::vector<const Operand*> staged;
  int shared_bytes = 0;
  for (const Operand& operand : body.operands) {
    const int bytes = tile_bytes(operand.view.dtype);
    if (wants_transposing(operand, body, across) && shared_bytes + bytes <= target.shared_bytes_per_block / 2) {
      staged.push_back(&operand);
      shared_bytes += bytes;
    } else {
      direct.operands.push_back(operand);
    }
  }

  const int width = natural_width(body, 8);
  const bool is_vectorized =
      fits_width(direct, width) && body.dims[across] % width == 0 &&
      std::ranges::all_of(staged, [&](const Operand* operand) { return has_vectors(operand->view, across, width); });
  Mapping mapping{.width = is_vectorized ? width : 1, .run_axes = axis_bit(across)};
  mapping.runs = kTransposeTile * kTransposeTile / kBlockThreads / mapping.width;
  mapping.has_long_offsets = needs_long_offsets(body, 0);
  const ChooseAccess choose = [&](const Operand& operand) {
    if (std::ranges::find(staged, &operand) == staged.end()) return mapping.access(operand);
    return OperandAccess{"map::Access::kTransposed", is_vectorized ? vector_bytes(operand.view.dtype, width) : 1};
  };

  const int64_t tiles_along = ceil_div(body.dims[along], kTransposeTile);
  const int64_t tiles_across = ceil_div(body.dims[across], kTransposeTile);
  KernelCall call{
      kernel_source("transpose", "map/transpose.cuh", mapping.config(4).str() + fusion_source("Body", body, choose),
                    "map::Transpose<Config, Body>"),
      early_launch(volume(body.dims, all_axes(across)) * tiles_along * tiles_across, kBlockThreads)};
  call.launch.shared_bytes = shared_bytes;
  Arguments& arguments = call.launch.arguments;
  arguments.append(kernels::map::TransposeShape{mapping.divisor(tiles_along), mapping.divisor(tiles_across)});
  mapping.append_box(arguments, body.dims);
  append_operands(arguments, body, choose);
  return call;
}

}  // namespace treadle::map
