#include "engines/sparse/tile_union.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace treadle::attention::listed {
namespace {

constexpr int kWarpRows = 16;
constexpr int kWarpThreads = 32;

int warps_per_query(const Attention& attention) {
  return static_cast<int>(ceil_div(attention.heads_per_group(), kWarpRows));
}

}  // namespace

bool TileUnion::suits(const Attention& attention, const KeyLists& lists) {
  constexpr int kMostFeatures = 192;
  return lists.block_size % kWarpgroupRows == 0 && lists.slots() <= int64_t{gpu::kMostUnitedTiles} * kWarpgroupRows &&
         warps_per_query(attention) <= 2 && !attention.k.page_table && !attention.v.page_table &&
         std::max(attention.k.features(), attention.v.features()) <= kMostFeatures &&
         query_runs(attention, lists, 1) <= std::numeric_limits<int>::max() / 2;
}

TileUnion::TileUnion(Task task, const Attention& attention, const KeyLists& lists, const Operands& operands,
                     const Target& target)
    : task_(task), attention_(attention), lists_(lists), operands_(operands), sm_count_(target.sm_count) {
  constexpr int kMostStages = 8;
  constexpr int kOtherRegisters = 64;
  constexpr int kRegistersPerLane = 2048;  // Of an SM.
  // For O, or for dQ and Q.
  const int registers =
      kOtherRegisters + (task == Task::kForward ? operands.value_features / 2 : 3 * operands.features / 4);
  warps_ = std::min(kRegistersPerLane / registers / 4 * 4, 16);
  stages_ = std::min((target.shared_bytes_per_block - resident_bytes()) / stage_bytes(), kMostStages);
}

int TileUnion::resident_bytes() const {
  return Operands::tile_bytes(warps_ * kWarpRows, row_columns()) + warps_ * 4 * gpu::kMostUnitedTiles +
         hopper::kSmallSharedBytes;
}

int TileUnion::run_queries() const { return (warps_ - 1) / warps_per_query(attention_); }

double TileUnion::microseconds() const {
  // For each byte of a tile: to load it, and to multiply with it when all warps do, or one alone.
  constexpr double kLoad = 1.8e-5, kSharedStep = 0.7e-5, kLoneStep = 3e-5;
  constexpr double kRunStart = 3;
  const double queries = static_cast<double>(
      std::min<int64_t>(run_queries(), ceil_div(query_runs(attention_, lists_, 1), std::max<int64_t>(runs(), 1))));
  const double own = static_cast<double>(std::min(lists_.slots(), attention_.keys.capacity)) / kWarpgroupRows;
  const double all = std::max(static_cast<double>(attention_.keys.capacity) / kWarpgroupRows, own);
  const double united = all * (1 - std::pow(1 - own / all, queries));  // If the lists are independent.
  const double products = task_ == Task::kForward ? 1 : 1.5;
  const double steps = products * own * std::max(queries * warps_per_query(attention_) * kSharedStep, kLoneStep);
  return static_cast<double>(ceil_div(runs(), sm_count_)) *
         (kRunStart + stage_bytes() * std::max(united * kLoad, steps));
}

StructWriter TileUnion::config() const {
  StructWriter config = operands_.config();
  return config.constant("kWarps", warps_).constant("kStages", stages_).constant("kRowColumns", row_columns());
}

Launch TileUnion::launch() const {
  return {.blocks = std::min<int64_t>(runs(), sm_count_),
          .threads = warps_ * kWarpThreads,
          .shared_bytes = shared_bytes(),
          .starts_early = true};
}

}  // namespace treadle::attention::listed
