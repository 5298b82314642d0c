#include "engines/map/row_call.h"

#include <algorithm>

namespace treadle::map {
namespace {

using kernels::map::exchange_offset;

/// See kernels/map/row_stage.cuh.
struct Staging {
  int operands = 0;  ///< A bit for each.
  int bytes = 0;     ///< For each thread and row.
  int depth = 1;
};

/// Long copies bypass L1, so an operand that many threads share must not be staged: it would swamp one slice of L2.
bool can_stage(const Operand& operand, const TeamKernel& kernel) {
  const Mapping& mapping = kernel.mapping;
  const Dtype dtype = operand.view.dtype;
  const std::string_view access = mapping.access(operand).name;
  if (operand.role != Operand::Role::kLoad || is_complex(dtype)) return false;
  if (access == kScalarAccess) return bits_of(dtype) >= 32;
  return access == kVectorAccess && is_major(operand, kernel.body) && mapping.width > 1 &&
         vector_bytes(dtype, mapping.width) >= 4;
}

/// As many as fit of the reads that the body starts with. The rest of shared memory is left to the L1 cache.
Staging choose_staging(const TeamKernel& kernel, RowForm form, const Target& target) {
  const Mapping& mapping = kernel.mapping;
  const int room = target.shared_bytes_per_block * 3 / 4;
  Staging staging;
  for (const Term& term : kernel.body.terms) {
    if (term.kind != Term::Kind::kRead) break;
    const Operand& operand = kernel.body.operands[term.index];
    const int elements = mapping.access(operand).name == kScalarAccess ? 1 : mapping.width * mapping.runs;
    const int bytes = kernels::map::staged_bytes(elements, bits_of(term.dtype));
    if (term.index < 31 && can_stage(operand, kernel) && (staging.bytes + bytes) * form.threads <= room) {
      staging.operands |= 1 << term.index;
      staging.bytes += bytes;
    }
  }
  // One row ahead measures faster than two, unless much of the SM is empty or idle, or waits for the edges of rows.
  const int resident = form.threads / kernel.threads() * kernel.threads();
  const int64_t busy = resident * kernel.reduced() / (kernel.splits * kernel.members * mapping.runs);
  const bool is_slack = (kernel.fastest == Fastest::kKept ? resident : busy) * 4 <= int64_t{form.threads} * 3 ||
                        (mapping.lead && !kernel.inputs.empty());
  if (is_slack && mapping.width > 1 && 2 * staging.bytes * resident <= room) staging.depth = 2;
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
  return kernel.teams == 1 ? 0 : lanes * kernel.mapping.points() * state;
}

}  // namespace

KernelCall row_call(TeamKernel kernel, RowForm form, Stacks stacks, int block_size, const Target& target) {
  const int64_t blocks = stacks.count * stacks.slices * kernel.splits;
  const int64_t overshoot = (form.walks ? 3 * stacks.slices : 1) * kBlockThreads;
  kernel.mapping.has_long_offsets = needs_long_offsets(kernel.body, std::max(kernel.kept() + overshoot, blocks)) ||
                                    needs_long_offsets(kernel.tail, 0);

  StructWriter config = kernel.config(1, form.walks && target.arch >= 90);
  config.constant("kThreads", form.threads).constant("kBlockSize", block_size);
  const int buffer_bytes = row_buffer_bytes(kernel), sums_bytes = sums_buffer_bytes(kernel);
  const int stage_offset = round_up(exchange_offset(kernel.splits > 1 ? 4 : 2, buffer_bytes), 128);
  Launch launch = early_launch(blocks, kernel.threads());
  launch.cluster = static_cast<int>(kernel.splits);
  launch.shared_bytes = stage_offset;
  const Staging staging = form.walks ? choose_staging(kernel, form, target) : Staging{};
  if (form.walks) {
    config.constant("kStaged", staging.operands);
    launch.shared_bytes =
        std::max(stage_offset + kernel.threads() * staging.depth * staging.bytes, exchange_offset(2, sums_bytes));
  }

  kernel.append_shape(launch.arguments, buffer_bytes);
  launch.arguments.append(kernels::map::StackShape{stacks.height, kernel.mapping.divisor(stacks.slices), staging.depth,
                                                   stage_offset, sums_bytes});
  kernel.append_box_and_operands(launch.arguments);
  return {kernel_source("rows", "map/rows.cuh", kernel.definitions(config),
                        form.walks ? "map::WalkingRows<Config, Body, Tail>" : "map::Rows<Config, Body, Tail>"),
          std::move(launch)};
}

}  // namespace treadle::map
