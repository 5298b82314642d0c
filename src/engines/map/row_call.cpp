#include "engines/map/row_call.h"

#include <algorithm>

namespace treadle::map {
namespace {

using kernels::map::exchange_offset;

constexpr int kMostStages = 2;

/// See kernels/map/row_stages.cuh.
struct Staging {
  int operands = 0;  ///< A bit for each.
  int stage_bytes = 0;
  int stages = 1;
};

/// Of the reads that the body starts with, those that change from row to row and that cp.async can copy.
Staging choose_staging(const TeamKernel& kernel, RowForm form, const Target& target) {
  const Expression& body = kernel.body;
  const Mapping& mapping = kernel.mapping;
  const int bytes_per_thread = target.shared_bytes_per_block * 3 / 4 / form.threads;
  Staging staging;
  for (const Term& term : body.terms) {
    if (term.kind != Term::Kind::kRead) break;
    const Operand& operand = body.operands[term.index];
    if (operand.role != Operand::Role::kLoad || is_complex(term.dtype) || term.index >= 31) continue;
    const std::string_view access = mapping.access(operand).name;
    const bool is_scalar = access == kScalarAccess;
    if (!is_scalar && (access != kVectorAccess || mapping.width == 1 || !is_major(operand, body))) continue;
    const int bytes = kernels::map::staged_bytes(is_scalar ? 1 : mapping.width * mapping.runs, bits_of(term.dtype));
    if (vector_bytes(term.dtype, is_scalar ? 1 : mapping.width) < 4 || staging.stage_bytes + bytes > bytes_per_thread)
      continue;
    staging.operands |= 1 << term.index;
    staging.stage_bytes += bytes;
  }
  if (staging.operands != 0) staging.stages = std::min(bytes_per_thread / staging.stage_bytes, kMostStages);
  return staging;
}

int row_buffer_bytes(const TeamKernel& kernel) {
  int state = 0;
  for (const Term& term : kernel.body.terms) {
    if (term.kind == Term::Kind::kRowReduce) state = std::max(state, bits_of(term.dtype) / 8);
  }
  const int entries = std::max(kernel.threads() / kWarpThreads, static_cast<int>(kernel.splits));
  return round_up(entries * (kernel.fastest == Fastest::kKept ? kWarpThreads : 1) * state, 16);
}

int sums_buffer_bytes(const TeamKernel& kernel) {
  int state = 0;
  for (const Reduction::Input& input : kernel.inputs) state = std::max(state, state_bytes(input));
  const int lanes = kernel.threads() / kWarpThreads * std::min(kernel.members, kWarpThreads);
  return kernel.teams == 1 ? 0 : lanes * kernel.mapping.width * kernel.mapping.runs * state;
}

}  // namespace

KernelCall row_call(TeamKernel kernel, RowForm form, Stacks stacks, int block_size, const Target& target) {
  const int64_t blocks = stacks.count * stacks.slices * kernel.splits;
  const int64_t overshoot = (form.walks ? (kMostStages + 1) * stacks.slices : 1) * kBlockThreads;
  kernel.mapping.has_long_offsets = needs_long_offsets(kernel.body, std::max(kernel.kept() + overshoot, blocks)) ||
                                    needs_long_offsets(kernel.tail, 0);

  StructWriter config = kernel.config(1, form.walks && target.arch >= 90);
  config.constant("kThreads", form.threads).constant("kBlockSize", block_size);
  const int buffer_bytes = row_buffer_bytes(kernel), sums_bytes = sums_buffer_bytes(kernel);
  const int stages_offset = round_up(exchange_offset(kernel.splits > 1 ? 4 : 2, buffer_bytes), 128);
  Launch launch = early_launch(target, blocks, kernel.threads());
  launch.cluster = static_cast<int>(kernel.splits);
  launch.shared_bytes = stages_offset;
  if (form.walks) {
    const Staging staging = choose_staging(kernel, form, target);
    config.constant("kStaged", staging.operands).constant("kStages", staging.stages);
    launch.shared_bytes = std::max(stages_offset + kernel.threads() * staging.stages * staging.stage_bytes,
                                   exchange_offset(2, sums_bytes));
  }

  kernel.append_shape(launch.arguments, buffer_bytes);
  launch.arguments.append(
      kernels::map::StackShape{stacks.height, kernel.mapping.divisor(stacks.slices), stages_offset, sums_bytes});
  kernel.append_box_and_operands(launch.arguments);
  return {kernel_source("rows", "map/rows.cuh", kernel.definitions(config),
                        form.walks ? "map::WalkingRows<Config, Body, Tail>" : "map::Rows<Config, Body, Tail>"),
          std::move(launch)};
}

}  // namespace treadle::map
