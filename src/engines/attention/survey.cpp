#include "engines/attention/survey.h"

#include <algorithm>

namespace treadle::attention {
namespace {

using hopper::Survey;

bool masks_vary_along(const Attention& anchor, int axis) {
  const auto varies = [&](const View& view) { return view.dims[axis] > 1 && view.strides[axis] != 0; };
  return (anchor.key_intervals && varies(*anchor.key_intervals)) ||
         (anchor.mask && std::ranges::any_of(anchor.mask->operands, varies, &Operand::view));
}

}  // namespace

/// The bits have room for every score of a head, so they are kept only while that is no more than Q and O take.
SurveyPlan::SurveyPlan(const AttentionForward& anchor, const hopper::BlockLists& lists, const ForwardTiling& tiling,
                       Scratch& scratch)
    : lists_(lists),
      rows_(tiling.rows),
      keys_(tiling.keys),
      key_blocks_(static_cast<int>(ceil_div(anchor.keys.capacity, tiling.keys))),
      ranks_(scratch.allocate(
          treadle::bytes_of(Dtype::kInt32, int64_t{lists.batches} * lists.heads * Survey::kSortedTiles))) {
  constexpr int kFewestSharers = 4;
  if (!anchor.mask && !anchor.key_intervals) return;
  if (masks_vary_along(anchor, kHeadAxis) || anchor.heads_per_map() < kFewestSharers) return;
  if (lists.batches > 1 || masks_vary_along(anchor, kBatchAxis)) mask_batches_ = static_cast<int>(anchor.batches());
  const int64_t bytes = anchor.queries.capacity * mask_batches_ * key_blocks_ * Survey::kRowBytes;
  const double room =
      bytes_of(anchor.q, anchor.queries, anchor.batches()) + bytes_of(anchor.o, anchor.queries, anchor.batches());
  if (static_cast<double>(bytes) <= room) mask_bits_ = scratch.allocate(bytes);
}

void SurveyPlan::fill(Binder& binder, Survey& member, int64_t forward_blocks) const {
  member = {.mask_batches = mask_batches_, .key_blocks = key_blocks_, .first_claim = static_cast<int>(forward_blocks)};
  binder.point(member.ranks, ranks_, sizeof(int));
  if (mask_bits_) binder.point(member.mask_bits, *mask_bits_, sizeof(uint32_t));
}

KernelCall SurveyPlan::call(const AttentionForward& anchor, Arguments arguments) const {
  const Functions functions{
      .takes_key_pairs = true, .mask = mask_bits_ && anchor.mask ? &*anchor.mask : nullptr, .shares_reads = true};
  StructWriter config("Config");
  config.constant("kRows", rows_).constant("kKeys", keys_);
  config.constant("kHasIntervals", mask_bits_ && anchor.key_intervals);
  const int64_t bands = mask_bits_ ? ceil_div(anchor.queries.capacity, kWarpgroupRows) * mask_batches_ : 0;
  const int64_t mask_blocks = bands * (Survey::kShares * kWarpgroupThreads / Survey::kThreads);
  return {source_of("attention_survey", "hopper/survey.cuh", "SurveyLists", functions.source(config)),
          {.blocks = (lists_.batches + mask_blocks) * lists_.heads,
           .threads = Survey::kThreads,
           .shared_bytes = Survey::kThreads * sizeof(int),
           .starts_early = true,
           .arguments = functions.appended_to(std::move(arguments))}};
}

}  // namespace treadle::attention
