// How the kernel for small and thin products cuts one. Times are microseconds, fitted to an H100 SXM with cold caches.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "engines/matmul/small.h"
#include "engines/portable.h"

namespace treadle::products::thin {
namespace {

int power_of_two_above(int least) { return static_cast<int>(std::bit_ceil<unsigned>(least)); }
int power_of_two_below(int most) { return static_cast<int>(std::bit_floor<unsigned>(std::max(most, 1))); }

constexpr int kMostTileLines = 256;
constexpr int kWarpRowPieces = 32;  ///< Rows up to this long are copied by one warp.

constexpr double kLaunch = 5;
/// What something adds to a block's time from start to end, and what it takes of an SM that blocks share.
struct Cost {
  double latency, occupancy;
};
constexpr Cost kPerBlock{0.39, 0.41}, kPerHeavyBlock{0.22, 0.15}, kBoxStart{0.36, 0};
constexpr Cost kPerCopiedStage{0.2, 0.11}, kPerBoxStage{0.2, 0.009}, kPerNarrowStage{0.18, 0.2};
constexpr Cost kPerCopy{0.015, 7.2e-6}, kPerShift{0.097, 1.6e-5}, kPerBox{0, 2.8e-6};  ///< For a pass, and for a byte.
constexpr Cost kPerCopiedRow{0, 3.2e-4}, kPerStep{0.031, 0.0022}, kPerNarrowStep{0.094, 0.011};
constexpr Cost kPerFold{0.086, 0}, kSplit{0.43, 0}, kPerPart{0.07, 0}, kPerPartPass{0.034, 0.18};
constexpr Cost kPerPoint{0.043, 0.024}, kPerRun{0.18, 0.057}, kPerRaggedRun{0.11, 0.18}, kPerRaggedRow{0, 6e-4};
constexpr double kPerInstruction = 0.06;  ///< Of a body, as a share of kPerPoint or kPerRun.
constexpr double kPerReadByte = 3.1e-7, kPerWrittenByte = 1.2e-7;

/// A cluster lies within one group of SMs, and those of more than two blocks leave some unused.
constexpr int kGroupSms = 16;
int usable_sms(int parts, const Target& target) {
  return parts > 2 ? std::max(target.sm_count * 10 / 11, 1) : target.sm_count;
}

int64_t waves_of(const Variant& variant, const Layout& layout, const Target& target) {
  int sharers = variant.blocks_per_sm;
  while (sharers > 1 && layout.shared_bytes > shared_bytes_for_each(sharers, target)) --sharers;
  const int clusters = usable_sms(layout.parts, target) * (kGroupSms * sharers / layout.parts) / kGroupSms;
  return ceil_div(layout.blocks / layout.parts, std::max(clusters, 1));
}

Cost block_cost(const Outline& outline, const Variant& variant, const Layout& layout) {
  Cost total = kPerBlock;
  const auto add = [&](Cost cost, double in_a_row, double in_all) {
    total.latency += cost.latency * in_a_row;
    total.occupancy += cost.occupancy * in_all;
  };
  const double stages = layout.depth_blocks;
  if (variant.blocks_per_sm <= 2) add(kPerHeavyBlock, 1, 1);
  if (variant.uses_tma) add(kBoxStart, 1, 1);
  add(outline.is_narrow() ? kPerNarrowStage : variant.uses_tma ? kPerBoxStage : kPerCopiedStage, stages, stages);
  for (int side = 0; side < 2; ++side) {
    const double count = side == 0 ? 1 : outline.products;
    const double bytes = count * layout.tile_lines[side] * layout.part_depth * outline.depth_bytes(side, 2) / 2;
    const int rows = outline.is_k_major[side] ? layout.tile_lines[side] : layout.block_depth;
    const double passes = stages * count * ceil_div(rows * layout.row_pieces[side], kBlockThreads);
    add(variant.uses_tma ? kPerBox : kPerCopy, passes, outline.is_narrow() ? bytes / 4 : bytes);
    if (!variant.uses_tma) add(kPerCopiedRow, 0, stages * count * rows);
    if (!outline.is_aligned[side]) add(kPerShift, passes, bytes);
  }

  const int steps = layout.part_depth / outline.step_depth();
  const int busy_warps =
      ceil_div(layout.tile_lines[0], layout.warp_lines[0]) * ceil_div(layout.tile_lines[1], layout.warp_lines[1]);
  const double token_tiles = variant.warp_lines[0] / 8.0,
               columns = 1.0 * outline.products * layout.warp_lines[1] / kFragmentLines;
  const double step_size =
      outline.is_narrow() ? 0.7 * token_tiles + columns * (1 + 0.5 * token_tiles)
                          : 1.0 * (layout.warp_lines[0] + outline.products * variant.warp_lines[1]) / kFragmentLines;
  add(outline.is_narrow() ? kPerNarrowStep : kPerStep, ceil_div(steps, layout.depth_warps) * step_size,
      step_size * steps * busy_warps);

  const double sum_passes = layout.tile_lines[0] * layout.sum_pitch / (4.0 * kBlockThreads);
  if (layout.depth_warps > 1) add(kPerFold, std::ceil(sum_passes) * layout.depth_warps, 0);
  if (layout.parts > 1) {
    add(kSplit, 1, 1);
    add(kPerPart, layout.parts, 0);
    add(kPerPartPass, sum_passes, sum_passes);
  }
  const int rows = ceil_div(layout.tile_lines[0], layout.parts);
  const double passes = 1.0 * rows * layout.row_threads / kBlockThreads;
  const double body = 1 + kPerInstruction * std::max(outline.instructions - 2, 0);
  add(variant.points > 1 ? kPerRun : kPerPoint, body * std::ceil(passes), body * passes);
  const bool is_ragged = !outline.has_aligned_result;
  if (is_ragged && variant.points > 1)
    add(kPerRaggedRun, std::ceil(passes), passes * std::min(2.0 / layout.tiles[1], 1.0));
  if (layout.tiles[1] > 1 && (outline.lines[1] % 16 != 0 || layout.tile_lines[1] % 16 != 0))
    add(kPerRaggedRow, 0, rows);
  return total;
}

/// Limits that are close to each other all show.
double microseconds(const Outline& outline, const Variant& variant, const Layout& layout, const Target& target) {
  const Cost block = block_cost(outline, variant, layout);
  const int sms = usable_sms(layout.parts, target);
  const int64_t on_sm = ceil_div(layout.blocks, layout.parts == 6 ? ceil_div(sms * 4, 5) : sms);  // Two in a group.
  return kLaunch + std::hypot(kPerReadByte * outline.read_bytes + kPerWrittenByte * outline.written_bytes,
                              static_cast<double>(on_sm) * block.occupancy,
                              static_cast<double>(waves_of(variant, layout, target)) * block.latency);
}

/// What the kernel's ways of copying and of finishing rely on.
bool is_valid(const Outline& outline, const Variant& variant, const Layout& layout) {
  for (int side = 0; side < 2 && !variant.uses_tma; ++side) {
    const int pieces = layout.row_pieces[side];
    if (pieces > kBlockThreads || (!outline.is_k_major[side] && layout.block_depth > kBlockThreads)) return false;
    if (!outline.is_aligned[side] && pieces > kWarpRowPieces && layout.tile_lines[side] * pieces > kBlockThreads)
      return false;
  }
  return layout.row_threads * variant.points <= kMostTileLines && layout.blocks <= INT32_MAX;
}

/// The shortest tiles of which `count` cover a side; at most `limit` lines.
int lines_for(const Outline& outline, const Variant& variant, int side, int64_t count, int limit) {
  const int lines = outline.lines[side];
  if (count == 1 && lines <= limit) return lines;
  const bool has_runs = side == 1 && variant.points > 1;
  const int overlap = has_runs && !outline.has_aligned_result ? kRunPoints : 0;
  const int grain = side == 1 && outline.is_narrow()        ? kFragmentLines
                    : has_runs || !outline.is_k_major[side] ? kRunPoints
                                                            : 1;
  if (limit < grain + overlap) return 0;
  count = std::max<int64_t>(count, ceil_div(lines - overlap, limit - overlap));
  return std::min(static_cast<int>(round_up(ceil_div(lines - overlap, count), grain)) + overlap, lines);
}

/// Stages of each depth, down to those that leave room for several, and as many as fit beside the SM's other blocks.
/// `visit` returns whether the cut is worth further rings.
template <class Visit>
void for_each_ring(const Outline& outline, const Variant& variant, Cut cut, const Target& target, Visit visit) {
  constexpr int kDeepest = 2048;
  const int step = outline.step_depth();
  const int shallowest = variant.uses_tma ? kPanelBytes * 8 / outline.weight_bits : step;
  const int part_depth = ceil_div(outline.depth, cut.parts);
  const int deepest = std::max(power_of_two_above(std::min(part_depth, kDeepest)), shallowest);
  // Memory is slow to deliver shorter rows.
  const int least = std::min((outline.is_narrow() ? 2 : 1) * kPanelBytes * 8 / outline.weight_bits, deepest);
  for (cut.block_depth = deepest; cut.block_depth >= least; cut.block_depth /= 2) {
    cut.blocks_ahead = 1;
    const Layout shortest(outline, variant, cut);
    if (!is_valid(outline, variant, shortest)) continue;
    const int64_t on_sm = ceil_div(shortest.blocks, usable_sms(shortest.parts, target));
    int last_ahead = 0;
    for (int sharers = static_cast<int>(std::min<int64_t>(on_sm, variant.blocks_per_sm)); sharers > 0; --sharers) {
      const int room = shared_bytes_for_each(sharers, target);
      if (shortest.shared_bytes > room) continue;
      const int stages = (room - kMostStages * int{sizeof(uint64_t)}) / shortest.stage_bytes;
      // Blocks of narrow weights that share an SM ran no faster with more in flight, and often slower.
      const int most = outline.is_narrow() && sharers > 1 ? 1 : kMostStages - 1;
      const int ahead = std::min(stages >= shortest.depth_blocks ? shortest.depth_blocks : stages - 1, most);
      if (ahead < 1) continue;
      // cp.async waits for only some numbers of groups.
      cut.blocks_ahead =
          variant.uses_tma || ahead == shortest.depth_blocks || ahead == kMostStages - 1 ? ahead : std::min(ahead, 3);
      const bool is_new = std::exchange(last_ahead, cut.blocks_ahead) != cut.blocks_ahead;
      if (is_new && !visit(cut.blocks_ahead == 1 ? shortest : Layout(outline, variant, cut))) return;
      if (cut.blocks_ahead >= std::min(2, shortest.depth_blocks)) break;
    }
    if (last_ahead >= 3 && last_ahead < shortest.depth_blocks) break;
  }
}

/// `may_win(lines, blocks)` spares it the tiles that are hopeless.
template <class MayWin, class Visit>
void for_each_layout(const Outline& outline, const Variant& variant, const Target& target, MayWin may_win,
                     Visit visit) {
  const auto highest = [&](int side) {
    return std::min({power_of_two_above(std::min(outline.lines[side] + kRunPoints * (side == 1 && variant.points > 1),
                                                 kMostTileLines)),
                     kWarps * variant.warp_lines[side], kMostTileLines});
  };
  const int longer = outline.lines[1] >= outline.lines[0] ? 1 : 0;
  const int most_parts = target.is_hopper() ? std::min(kMostParts, target.sm_count) : 1;
  for (Sides<int> limits{highest(0)}; limits[0] > 0; limits[0] /= 2) {
    for (limits[1] = highest(1); limits[1] > 0; limits[1] /= 2) {
      if (ceil_div(limits[0], variant.warp_lines[0]) * ceil_div(limits[1], variant.warp_lines[1]) > kWarps) continue;
      const Sides<int> lines{lines_for(outline, variant, 0, 1, limits[0]),
                             lines_for(outline, variant, 1, 1, limits[1])};
      if (lines[0] == 0 || lines[1] == 0) continue;
      const int64_t along = ceil_div(outline.lines[longer], lines[longer]);
      const int64_t across = outline.batches * ceil_div(outline.lines[1 - longer], lines[1 - longer]);
      for (const int parts : {1, 2, 3, 4, 6, 8}) {
        const int64_t blocks = along * across * parts;
        const bool may_split = parts <= most_parts && outline.depth >= parts * std::max(outline.step_depth(), 64) &&
                               blocks <= 2 * variant.blocks_per_sm * target.sm_count;
        if (parts > 1 && !may_split) break;
        // More and shorter tiles may give every SM the same number.
        const int64_t filling = round_up(blocks, usable_sms(parts, target)) / (across * parts);
        Cut cut{lines, parts};
        if (filling > along && filling < 2 * along)
          cut.tile_lines[longer] = lines_for(outline, variant, longer, filling, limits[longer]);
        if (may_win(cut, blocks)) for_each_ring(outline, variant, cut, target, visit);
      }
    }
  }
}

}  // namespace

Layout::Layout(const Outline& outline, const Variant& variant, const Cut& cut) : Cut(cut) {
  const int step = outline.step_depth();
  part_depth = round_up(ceil_div(outline.depth, parts), step);
  parts = ceil_div(outline.depth, part_depth);
  depth_blocks = ceil_div(part_depth, block_depth);
  blocks_ahead = std::min(blocks_ahead, depth_blocks);
  for (int side = 0; side < 2; ++side) {
    const bool is_k_major = outline.is_k_major[side];
    tiles[side] = ceil_div(outline.lines[side], tile_lines[side]);
    warps[side] = power_of_two_above(ceil_div(tile_lines[side], variant.warp_lines[side]));
    row_pieces[side] = power_of_two_above(
        ceil_div(outline.depth_bytes(side, is_k_major ? block_depth : tile_lines[side]), kPieceBytes));
    if (variant.uses_tma) {
      pitches[side] = round_up(tile_lines[side], 8) * kPanelBytes;
      side_bytes[side] = outline.depth_bytes(side, block_depth) / kPanelBytes * pitches[side];
    } else {
      const int whole_rows = outline.is_narrow() ? 1 : kBlockThreads / row_pieces[side];
      pitches[side] = (row_pieces[side] + 1) * kPieceBytes;
      side_bytes[side] = round_up(is_k_major ? tile_lines[side] : block_depth, whole_rows) * pitches[side];
    }
  }
  const bool shifts_runs = variant.points > 1 && !outline.has_aligned_result;
  const int overlap = shifts_runs && tiles[1] > 1 ? kRunPoints : 0;
  column_step = tile_lines[1] - overlap;
  tiles[1] = ceil_div(outline.lines[1] - overlap, column_step);
  row_threads =
      power_of_two_above(ceil_div(tile_lines[1] + (shifts_runs && tiles[1] == 1 ? kRunPoints - 1 : 0), variant.points));
  blocks = outline.batches * tiles[0] * tiles[1] * parts;

  // Spare warps go along the depth only if each then has enough of it to pay for adding up their sums.
  const int steps = std::min(part_depth, block_depth) / step;
  const auto spare = [&] { return kWarps / (warps[0] * warps[1]); };
  const auto lines_of = [&](int side) { return ceil_div(tile_lines[side], warps[side]); };
  while (spare() > 1 && (spare() > steps || spare() * 4 * kPlainStep > part_depth)) {
    const int side = !outline.is_narrow() && lines_of(0) >= lines_of(1) ? 0 : 1;
    if (lines_of(side) <= kFragmentLines) break;
    warps[side] *= 2;
  }
  depth_warps = power_of_two_below(std::min({spare(), steps, part_depth / (2 * kPlainStep)}));
  for (int side = 0; side < 2; ++side)
    warp_lines[side] = std::min(round_up(lines_of(side), kFragmentLines), variant.warp_lines[side]);

  stage_bytes = side_bytes[0] + outline.products * side_bytes[1];
  product_pitch = round_up(tile_lines[1], kFragmentLines);
  sum_pitch = outline.products * product_pitch + kSumPadding;
  barrier_offset = std::max(std::min(depth_blocks, blocks_ahead + 1) * stage_bytes,
                            (depth_warps * tile_lines[0] * sum_pitch + 2 * kSumPadding) * int{sizeof(float)});
  shared_bytes = barrier_offset + (variant.uses_tma ? kMostStages * int{sizeof(uint64_t)} : 0);
}

std::optional<Choice> choose_layout(const Outline& outline, const Variant& variant, const Target& target) {
  std::optional<Choice> best;
  const auto may_win = [&](const Cut& cut, int64_t blocks) {
    const double bytes =
        (2.0 * cut.tile_lines[0] + outline.weight_bits / 8.0 * cut.tile_lines[1]) * outline.depth / cut.parts;
    const double least = kPerBlock.occupancy + (outline.is_narrow() ? 0 : bytes * kPerCopy.occupancy);
    return !best || kLaunch + static_cast<double>(ceil_div(blocks, target.sm_count)) * least < best->microseconds;
  };
  for_each_layout(outline, variant, target, may_win, [&](const Layout& layout) {
    const double time = microseconds(outline, variant, layout, target);
    if (!best || time < best->microseconds) best = {layout, time};
    constexpr double kMostGainOfRing = 1.5;
    return time - kLaunch < kMostGainOfRing * (best->microseconds - kLaunch);
  });
  return best;
}

}  // namespace treadle::products::thin
