#include "engines/attention/block_lists.h"

#include <bit>
#include <limits>

namespace treadle::attention {
namespace {

using hopper::BlockLists;

BlockLists sizes_of(const Attention& anchor, const BlockListPlan::Shape& shape) {
  const Dims& map = anchor.block_map.value().view.dims;
  const auto query_tiles = static_cast<int>(ceil_div(anchor.queries.capacity, shape.queries));
  const auto key_tiles = static_cast<int>(ceil_div(anchor.keys.capacity, shape.keys));
  return {.batches = static_cast<int>(anchor.has_lengths() ? anchor.batches() : map[kBatchAxis]),
          .heads = static_cast<int>(map[kHeadAxis]),
          .tiles = shape.is_for_keys ? key_tiles : query_tiles,
          .tile_log2 = std::countr_zero(static_cast<unsigned>(shape.is_for_keys ? shape.keys : shape.queries)),
          .pitch = 1 + (shape.is_for_keys ? query_tiles : key_tiles) + BlockLists::kOverrun};
}

int64_t entries_of(const BlockLists& sizes) { return int64_t{sizes.batches} * sizes.heads * sizes.tiles * sizes.pitch; }

}  // namespace

bool BlockListPlan::fits(const Attention& anchor) {
  constexpr int kSide = device::kSmallestBlock;
  constexpr int kMostBlocks = 1 << 23;  // That a ListedStep can name.
  if (std::max(anchor.queries.capacity, anchor.keys.capacity) / kSide >= kMostBlocks) return false;
  return std::max(entries_of(sizes_of(anchor, {kSide, kSide})), entries_of(sizes_of(anchor, {kSide, kSide, true}))) <
         std::numeric_limits<int>::max();
}

BlockListPlan::BlockListPlan(const Attention& anchor, Shape shape, Scratch& scratch)
    : shape_(shape), sizes_(sizes_of(anchor, shape)) {
  const int64_t bytes = treadle::bytes_of(Dtype::kInt32, entries_of(sizes_));
  entries_ = scratch.allocate(bytes);
  if (!shape.has_turns) return;
  turns_ = scratch.allocate(bytes);
  meetings_ = scratch.allocate(bytes / std::max(sizes_.tiles, 1));
}

void BlockListPlan::fill(Binder& binder, BlockLists& member) const {
  member = sizes_;
  binder.point(member.entries, entries_, sizeof(int));
  if (!shape_.has_turns) return;
  binder.point(member.turns, turns_, sizeof(int));
  binder.point(member.meetings, meetings_, sizeof(int));
}

KernelCall BlockListPlan::call(const Attention& anchor) const {
  constexpr int kWarps = hopper::ListProblem::kThreads / 32;
  hopper::ListProblem params{};
  Binder binder(params);
  binder.fill(static_cast<device::Problem&>(params), anchor);
  fill(binder, params.lists);
  int64_t warps = sizes_.count();
  if (shape_.has_turns) warps += sizes_.batches * (sizes_.heads * ceil_div(anchor.queries.capacity, shape_.queries));
  StructWriter config("Config");
  config.constant("kQueries", shape_.queries).constant("kKeys", shape_.keys).constant("kIsForKeys", shape_.is_for_keys);
  return {source_of("attention_list_blocks", "hopper/list_blocks.cuh", "ListBlocks", config.str()),
          {.blocks = ceil_div(warps, kWarps),
           .threads = hopper::ListProblem::kThreads,
           .starts_early = true,
           .arguments = binder.arguments()}};
}

}  // namespace treadle::attention
