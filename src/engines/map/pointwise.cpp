// The engine for steps that are a pointwise body alone, perhaps with blocks along the fastest axis.
#include <algorithm>

#include "engines/map/mapping.h"
#include "engines/map/repack.h"
#include "engines/map/terms.h"
#include "engines/map/transpose.h"

namespace treadle {
namespace map {
namespace {

/// The outputs' order: scattered reads cost less than scattered writes.
AxisList store_order(const Expression& expression) {
  Expression stores{expression.dims};
  for (const Operand& operand : expression.operands) {
    if (operand.is_written() && is_major(operand, expression)) stores.operands.push_back(operand);
  }
  return (stores.operands.empty() ? expression : stores).memory_order();
}

Expression arranged(const Expression& expression) {
  Expression body = expression.regroup({store_order(expression)}).expression;
  hoist_reads(body);
  return body;
}

Mapping choose_mapping(const Expression& body, Block block) {
  const int rank = rank_of(body.dims);
  const int width = natural_width(body, 16, block);
  const bool is_flat =
      (rank == 1 || body.dims.back() >= width) && std::ranges::all_of(body.operands, [&](auto& operand) {
        return !is_major(operand, body) || has_flat_vectors(operand.view, width);
      });
  Mapping mapping{.run_axes = all_axes(rank)};
  if (fits_width(body, width)) {
    mapping.width = width;
  } else if (is_flat && width > 1) {
    mapping.width = width;
    mapping.straddles = rank > 1;
  } else if (auto lead = find_lead(body, width); lead && !block) {
    const Mapping skewed{.width = width, .runs = 2, .run_axes = axis_bit(rank - 1), .lead = std::move(lead)};
    if (skewed.runs_in(body.dims.back()) >= skewed.runs * least_skewed_members(width)) return skewed;
  }

  // Runs that lie whole rows apart share what varies along the row alone, such as a bias.
  const bool shares_rows = rank > 1 && std::ranges::any_of(body.operands, [&](const Operand& operand) {
                             return operand.role == Operand::Role::kLoad && moves_along(operand, axis_bit(rank - 1)) &&
                                    !moves_along(operand, all_axes(rank - 1));
                           });
  if (shares_rows) mapping.run_axes = all_axes(rank - 1);

  const auto streams = std::ranges::count_if(body.operands, [&](auto& operand) { return is_major(operand, body); });
  // What a run loads beside those, such as a table of rotations, takes registers too, unless the runs share it.
  const auto is_loaded_vector = [&](const Operand& operand) {
    return operand.role == Operand::Role::kLoad && moves_along(operand, axis_bit(rank - 1));
  };
  const bool is_small = streams <= 4 && body.terms.size() <= 64 &&
                        (mapping.width == 1 || body.count(Term::Kind::kGather) < 2) &&
                        (shares_rows || std::ranges::count_if(body.operands, is_loaded_vector) <= 3);
  if (mapping.width == 1) {
    mapping.runs = !is_small ? 2 : streams <= 2 && major_bits(body) <= 16 ? 12 : 8;
  } else {
    mapping.runs = !is_small ? 1 : shares_rows && mapping.width <= 8 ? 4 : 2;
  }
  return mapping;
}

KernelCall streaming_call(const Expression& body, Mapping mapping, int block_size) {
  const int64_t points = volume(body.dims), runs = points / mapping.width;
  int64_t step = kBlockThreads;
  if (!contains(mapping.run_axes, rank_of(body.dims) - 1)) {
    step = round_up(step, std::max<int64_t>(body.dims.back() / (mapping.straddles ? 1 : mapping.width), 1));
  }
  if (mapping.lead) step = ceil_div(mapping.runs_in(body.dims.back()), mapping.runs);
  const int64_t chunk = step * mapping.runs, rows = volume(body.dims, all_axes(rank_of(body.dims) - 1));
  const int64_t threads = mapping.lead ? rows * step : runs / chunk * step + std::min(runs % chunk, step);
  mapping.has_long_offsets = needs_long_offsets(body, runs + 2 * chunk);

  // The many factors of a batch norm's gradient would spill otherwise.
  const bool is_heavy = mapping.runs > 2 && std::ranges::count(body.operands, Operand::Role::kLoad, &Operand::role) > 6;
  const std::string config = mapping.config(is_heavy ? 2 : 3)
                                 .constant("kStraddles", mapping.straddles)
                                 .constant("kBlockSize", block_size)
                                 .str();
  KernelCall call{
      kernel_source("pointwise", "map/pointwise.cuh", config + fusion_source("Body", body, mapping.chooser()),
                    "map::Pointwise<Config, Body>"),
      early_launch(std::max<int64_t>(ceil_div(threads, kBlockThreads), points > 0), kBlockThreads)};
  Arguments& arguments = call.launch.arguments;
  arguments.append(
      kernels::map::PointwiseShape{runs, rows, mapping.divisor(step), static_cast<int>(points % mapping.width)});
  mapping.append_box(arguments, body.dims);
  append_operands(arguments, body, mapping.chooser());
  return call;
}

Offer offer(const Step& step, const Target& target) {
  if (!step.anchors.empty() || step.row_axes != 0 || !step.reductions.empty()) return {};
  if (!step.block) {
    KernelCall call = pointwise_call(step.body, target);
    const char* name = call.launch.shared_bytes > 0 ? "transposed" : "direct";
    return Launches{{std::move(call)}}.offer(step, name);
  }

  if (store_order(step.body).back() != step.block.axis) return decline("its blocks do not lie along the fastest axis");
  const Expression body = arranged(step.body);
  const Mapping mapping = choose_mapping(body, step.block);
  if (!lanes_hold_block(step.block.size, mapping.width)) {
    return decline("blocks of {} do not fit a warp whose lanes take {} elements each", step.block.size, mapping.width);
  }
  return Launches{{streaming_call(body, mapping, step.block.size)}}.offer(step, "blocks");
}

}  // namespace
}  // namespace map

KernelCall pointwise_call(const Expression& expression, const Target& target) {
  const Expression body = map::arranged(expression);
  if (auto call = map::transposing_call(body, target)) return std::move(*call);
  return map::streaming_call(body, map::choose_mapping(body, {}), 0);
}

KernelCall repack_call(const View& from, const View& to, const Target& target) {
  return pointwise_call(map::copy_of(from, to), target);
}

extern const Engine kPointwise{"pointwise", Engine::Family::kGeneric, map::offer};

}  // namespace treadle
