// Launches the kernels of kernels/ladder/reduce.
#include "engines/ladder/rungs.h"
#include "ladder/params.h"

namespace treadle::ladder {
namespace {

using kernels::ladder::kSumThreads;
using kernels::ladder::SumParams;

constexpr int kVectorBytes = 16;

int64_t blocks_for(int64_t count, const SumRung& rung, int sm_count) {
  constexpr int kBlocksPerSm = 24;  // Whole waves, whether an SM holds six blocks or eight.
  const int64_t blocks = std::max<int64_t>(ceil_div(count, kSumThreads * rung.thread_values), 1);
  return rung.strides_by_grid ? std::min<int64_t>(blocks, kBlocksPerSm * sm_count) : blocks;
}

int64_t bytes_of_sums(int64_t blocks) { return round_up(bytes_of(Dtype::kFloat32, blocks), kVectorBytes); }

/// Each pass but the last leaves its sums in the scratch memory, after those of the passes before it.
int64_t scratch_bytes(int64_t count, const SumRung& rung, int sm_count) {
  const int64_t blocks = blocks_for(count, rung, sm_count);
  return blocks == 1 ? 0 : bytes_of_sums(blocks) + scratch_bytes(blocks, rung, sm_count);
}

std::vector<Action> passes(const Step& step, const SumRung& rung, int sm_count) {
  const KernelSource source = kernel_source(format("ladder_{}", rung.name), format("ladder/reduce/{}.cuh", rung.name),
                                            "", format("ladder::{}", rung.kernel));
  const View& input = step.body.operands[0].view;
  Address values = input.address();
  Address sums{kScratch, 0};
  bool is_aligned = input.alignment() >= kVectorBytes;
  int64_t count = volume(step.body.dims);
  std::vector<Action> actions;
  do {
    Launch launch{.blocks = blocks_for(count, rung, sm_count),
                  .threads = kSumThreads,
                  .shared_bytes = kSumThreads * sizeof(float)};
    if (launch.blocks == 1) sums = step.reductions[0].tail.operands[0].view.address();
    launch.arguments.append(SumParams{.count = count, .quads = is_aligned ? count / 4 : 0, .threads = kSumThreads});
    launch.arguments.bind_pointer(offsetof(SumParams, values), values, is_aligned ? kVectorBytes : sizeof(float));
    launch.arguments.bind_pointer(offsetof(SumParams, sums), sums, sizeof(float));
    count = launch.blocks;
    values = sums;
    is_aligned = true;
    sums.offset += bytes_of_sums(count);
    actions.emplace_back(KernelCall{source, std::move(launch)});
  } while (count > 1);
  return actions;
}

/// Whether the expression only passes one fp32 operand on, to or from the reduction.
bool only_moves(const Expression& expression, Operand::Role role) {
  return expression.terms.size() == 2 && expression.operands.size() == 1 && expression.operands[0].role == role &&
         expression.operands[0].view.dtype == Dtype::kFloat32;
}

bool is_contiguous(const Expression& body) {
  const Expression flat = body.regroup({body.memory_order()}).expression;
  return volume(flat.dims) <= 1 || flat.operands[0].view.strides == Dims{1};
}

}  // namespace

Offer offer_sum(const Step& step, const Target& target) {
  if (!step.anchors.empty() || step.reductions.size() != 1 || !only_moves(step.body, Operand::Role::kLoad)) return {};
  const Reduction& reduction = step.reductions[0];
  if (reduction.inputs.size() != 1 || reduction.inputs[0].reducer != Reducer::kSum ||
      !only_moves(reduction.tail, Operand::Role::kStore) || volume(reduction.tail.dims) != 1 ||
      !is_contiguous(step.body)) {
    return {};
  }
  Offer offer;
  for (const SumRung& rung : kSumRungs) {
    if (blocks_for(volume(step.body.dims), rung, target.sm_count) > INT32_MAX) continue;
    offer.candidates.push_back({.name = std::string(rung.name),
                                .scratch_bytes = scratch_bytes(volume(step.body.dims), rung, target.sm_count),
                                .shared_bytes = kSumThreads * sizeof(float),
                                .emit = [&step, &rung, sms = target.sm_count] { return passes(step, rung, sms); },
                                .is_only_by_name = true});
  }
  return offer;
}

}  // namespace treadle::ladder
