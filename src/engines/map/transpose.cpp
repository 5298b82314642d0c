#include "engines/map/transpose.h"

#include <algorithm>

#include "engines/map/mapping.h"

namespace treadle::map {
namespace {

using kernels::map::kTransposePoints;
using kernels::map::kTransposeSlots;

constexpr int kSquareSide = 64, kLongestWholeLine = 128;
/// A side that is only part of its axis is a multiple of this, so that tiles share no sectors.
constexpr int kSideStep = 16;
/// Under this extent, single loads are served well enough by L1.
constexpr int kSmallestExtent = 12;

/// A tile's extent along one axis, and how the threads go along that.
struct Side {
  int width = 1;
  bool crosses = false;  ///< The runs pass from one whole line to the next.
  int length = kSquareSide;
};

struct Tile {
  Side along, across;
  std::optional<Lead> lead;  ///< Of tiles that overlap by one of its sectors.

  bool has_singles() const { return along.width == 1 || across.width == 1; }
};

bool wants_transposing(const Operand& operand, const Expression& expression, int across) {
  const Dims& strides = operand.view.strides;
  return operand.role == Operand::Role::kLoad && strides[across] == 1 && std::abs(strides.back()) > 1 &&
         is_major(operand, expression);
}

/// The longest of those that inputs are contiguous along.
std::optional<int> axis_across(const Expression& expression) {
  std::optional<int> found;
  for (int axis = 0; axis < rank_of(expression.dims) - 1; ++axis) {
    const auto wants = [&](const Operand& operand) { return wants_transposing(operand, expression, axis); };
    if ((!found || expression.dims[axis] > expression.dims[*found]) && std::ranges::any_of(expression.operands, wants))
      found = axis;
  }
  return found;
}

/// For views that should have vectors along `axis`, whose lines follow one another along `other`.
Side choose_side(const std::vector<View>& views, const Dims& dims, int axis, int other, int width) {
  const auto has_lines = [&](int length) {
    return dims[axis] % length == 0 &&
           std::ranges::all_of(views, [&](const View& view) { return has_vectors(view, axis, length); });
  };
  const auto crosses = [&](const View& view) { return has_crossing_vectors(view, axis, other, width); };
  if (has_lines(width)) return {width};
  if (dims[axis] <= kLongestWholeLine && !views.empty() && std::ranges::all_of(views, crosses)) return {width, true};
  return {width >= 8 && has_lines(width / 2) ? width / 2 : 1};
}

/// Narrower elements take too many instructions for tiles to overlap.
std::optional<Lead> wide_result(const Expression& body) {
  for (int index = 0; index < std::ssize(body.operands); ++index) {
    const Operand& operand = body.operands[index];
    const View& view = operand.view;
    if (operand.is_written() && is_major(operand, body) && view.strides.back() == 1 && bits_of(view.dtype) >= 32 &&
        !is_complex(view.dtype))
      return Lead{index, view};
  }
  return std::nullopt;
}

/// Nothing if most of it would be empty.
std::optional<Tile> choose_tile(const Expression& body, const std::vector<View>& sources,
                                const std::vector<View>& results) {
  const int last = rank_of(body.dims) - 1, width = natural_width(body, 8);
  const int64_t along = body.dims[last], across = body.dims[last - 1];
  Tile tile{choose_side(results, body.dims, last, last - 1, width),
            choose_side(sources, body.dims, last - 1, last, width)};
  const bool is_whole = along * across <= kTransposePoints;
  if (tile.along.crosses && (tile.across.width == 1 || (tile.across.crosses && !is_whole))) tile.along = {};
  if (tile.across.crosses && tile.along.width == 1) tile.across = {};
  if ((across < kSmallestExtent && (tile.across.width == 1 || along < kSquareSide)) ||
      (along < kSmallestExtent && (tile.along.width == 1 || across < kSquareSide))) {
    return std::nullopt;
  }

  // A sector that two blocks write costs a read. Either tiles overlap so that none is, or longer lines make them fewer.
  const bool splits_sectors = tile.along.width < width && along > kSquareSide;
  if (splits_sectors && tile.along.width == 1) tile.lead = wide_result(body);
  const auto take_whole = [](Side& side, int64_t extent, Side& other) {
    side.length = static_cast<int>(extent);
    other.length = kTransposePoints / side.length / kSideStep * kSideStep;
  };
  if (!tile.has_singles() && is_whole) {
    tile.along.length = static_cast<int>(along);
    tile.across.length = static_cast<int>(across);
  } else if (!tile.has_singles() && (tile.across.crosses || (!tile.along.crosses && across < kSquareSide))) {
    take_whole(tile.across, across, tile.along);
  } else if (!tile.has_singles() && (tile.along.crosses || along < kSquareSide)) {
    take_whole(tile.along, along, tile.across);
  } else if (splits_sectors && !tile.lead) {
    take_whole(tile.along, along > 2 * kSquareSide && along <= 4 * kSquareSide ? 4 * kSquareSide : 2 * kSquareSide,
               tile.across);
  }
  return tile;
}

/// A block has little in flight, so a mere move, which needs few registers, wants many.
int blocks_per_sm(const Expression& body, const Tile& tile, const Mapping& mapping) {
  const bool is_move = body.operands.size() <= 2 && body.terms.size() <= 4 && major_bits(body) <= 32;
  if (!is_move || tile.has_singles() || mapping.has_long_offsets) return 4;
  return major_bits(body) > 16 ? 6 : 8;
}

int slot_bytes(Dtype dtype) { return dtype == Dtype::kBool ? 1 : std::max(bits_of(dtype), 32) / 8; }

}  // namespace

std::optional<KernelCall> transposing_call(const Expression& expression, const Target& target) {
  const auto found = axis_across(expression);
  if (!found || volume(expression.dims) == 0) return std::nullopt;
  AxisList others = row_major_order(rank_of(expression.dims) - 1);
  std::erase(others, *found);
  const Expression body = expression.regroup({others, {*found}, {rank_of(expression.dims) - 1}}).expression;
  const Dims& dims = body.dims;
  const int along = rank_of(dims) - 1, across = along - 1;

  std::vector<const Operand*> staged;
  std::vector<View> sources, direct;
  int shared_bytes = 0;
  for (const Operand& operand : body.operands) {
    const int bytes = kTransposeSlots * slot_bytes(operand.view.dtype);
    if (wants_transposing(operand, body, across) && shared_bytes + bytes <= target.shared_bytes_per_block / 2) {
      staged.push_back(&operand);
      sources.push_back(operand.view);
      shared_bytes += bytes;
    } else if (is_major(operand, body) && operand.view.strides[along] != 0) {
      direct.push_back(operand.view);
    }
  }

  const std::optional<Tile> tile = choose_tile(body, sources, direct);
  if (!tile || staged.empty()) return std::nullopt;
  const Mapping mapping{.width = tile->along.width,
                        .runs = kTransposePoints / kBlockThreads / tile->along.width,
                        .run_axes = axis_bit(across) | axis_bit(along),
                        .has_long_offsets = needs_long_offsets(body, 0)};
  const ChooseAccess choose = [&](const Operand& operand) -> OperandAccess {
    const View& view = operand.view;
    if (std::ranges::find(staged, &operand) != staged.end())
      return {"map::Access::kTransposed", vector_bytes(view.dtype, tile->across.width)};
    if (!tile->along.crosses || !moves_along(operand, mapping.run_axes)) return mapping.access(operand);
    const bool is_vector = is_major(operand, body) && view.strides[along] != 0;
    return is_vector ? OperandAccess{kVectorAccess, vector_bytes(view.dtype, mapping.width)} : general_access(operand);
  };
  StructWriter config = mapping.config(blocks_per_sm(body, *tile, mapping));
  config.constant("kCrosses", tile->along.crosses)
      .constant("kSourceWidth", tile->across.width)
      .constant("kSourceCrosses", tile->across.crosses)
      .constant("kFixedAlong", tile->has_singles() ? tile->along.length : kSquareSide)
      .constant("kSectorLead", tile->lead ? tile->lead->index : -1);

  const int overlap = tile->lead ? kernels::map::kSectorBits / bits_of(tile->lead->view.dtype) : 0;
  const int step_along = tile->along.length - overlap, pitch = kernels::map::transpose_pitch(tile->along.length);
  const int64_t tiles_along = ceil_div(dims[along] - overlap, step_along);
  const int64_t tiles_across = ceil_div(dims[across], tile->across.length);
  KernelCall call{kernel_source("transpose", "map/transpose.cuh", config.str() + fusion_source("Body", body, choose),
                                "map::Transpose<Config, Body>"),
                  early_launch(volume(dims, all_axes(across)) * tiles_along * tiles_across, kBlockThreads)};
  const int slots = kernels::map::transpose_slot(tile->along.length - 1, tile->across.length - 1, pitch) + 1;
  call.launch.shared_bytes = shared_bytes - (kTransposeSlots - slots) * slot_bytes(sources.back().dtype);
  Arguments& arguments = call.launch.arguments;
  arguments.append(kernels::map::TransposeShape{mapping.divisor(tile->along.length),
                                                mapping.divisor(tile->across.length), mapping.divisor(tiles_along),
                                                mapping.divisor(tiles_across), step_along, pitch});
  mapping.append_box(arguments, dims);
  append_operands(arguments, body, choose);
  return call;
}

}  // namespace treadle::map
