// What the Hopper attention kernels are told beyond their problem, and the shapes of their workspace.
#pragma once

#include "attention/params.h"
#include "numeric/divisor.h"

namespace treadle::kernels::attention::hopper {

/// Room for a kernel's barriers and mailbox.
inline constexpr int kSmallSharedBytes = 512;

/// A tensor map that ends where a sequence or a page does, so that TMA fills the rest of a tile with zeros and reads no
/// memory beyond. Its axes are feature, head, row, shift and wrap. A run of n rows is addressed as the last n of kRows;
/// `shift` moves that end to the run's, and `wrap` takes kRows rows off again, modulo 2^64.
struct ClippedMap {
  static constexpr int kRows = 1 << 30;
  /// Less the stride of a row, this is the stride of `wrap`, whose coordinate is kRows.
  static constexpr int64_t kWrapBytes = int64_t{1} << 34;

  TensorMap map;
  int shift_log2;  ///< Of the elements in one step of `shift`.
  int box_rows;
  Divisor page_rows;
};

/// Work is cut into items: a block of tokens in one of `heads` heads, or groups of heads, of one batch entry. A head's
/// blocks go out from the costliest down, and close together, so that they find its tokens in L2.
struct ItemOrder {
  int* counter;  ///< The next item. Without it the items are dealt in turn.
  int heads;
  int section;  ///< So many heads are interleaved.
  int tail;     ///< The heads of so many last items are all interleaved, so that the very last are the cheapest...
  int train;    ///< ...but this many blocks of a head stay together.
};

/// A tile whose keys were shared among blocks. It lies at the index of the first of them.
struct alignas(16) SplitTile {
  int batch, head, first_query;
  int queries;  ///< Of the sequence; 0 if there is no such tile.
  int pieces;
};

/// Each block has two slots: for a tile that an earlier block began, and for one that a later one ends.
struct SplitWorkspace {
  static constexpr int kMergeThreads = 128;

  SplitTile* tiles;
  float* softmax;  ///< A maximum and a sum for each row.
  float* sums;     ///< The value features of each row, not yet normalised.
  int rows;        ///< Of a slot.
  int lanes;       ///< So many neighbouring blocks take the same keys of neighbouring heads.

  /// The merging kernel's blocks for each tile: a warp takes a row.
  TREADLE_HOST_DEVICE int merge_blocks(int queries, int packing_log2) const {
    return ceil_div(min(queries, rows >> packing_log2) << packing_log2, kMergeThreads / 32);
  }
};

/// A tile holds the same queries of `heads` heads that share their keys. Its rows run over heads first, padded to a
/// power of two.
struct Packing {
  int heads, log2;

  TREADLE_HOST_DEVICE int head_of(int row) const { return row & ((1 << log2) - 1); }
  /// Beyond every sequence for a row of padding.
  TREADLE_HOST_DEVICE int query_of(int row) const { return head_of(row) < heads ? row >> log2 : kMaxLength; }
};

/// A block that a tile is to meet, and the kind of each square of kSmallestBlock tokens in their scores.
struct ListedStep {
  int bits;

  static TREADLE_HOST_DEVICE ListedStep of_block(int block) { return {block << 8}; }
  static TREADLE_HOST_DEVICE ListedStep all_partial() { return {kPartialBits}; }

  TREADLE_HOST_DEVICE void set(int query_half, int key_half, BlockKind kind) {
    bits |= int(kind) << (4 * key_half + 2 * query_half);
  }
  TREADLE_HOST_DEVICE bool is(int query_half, int key_half, BlockKind kind) const {
    return (bits >> 4 * key_half & int(kind) << 2 * query_half) != 0;
  }
  TREADLE_HOST_DEVICE int block() const { return bits >> 8; }
  TREADLE_HOST_DEVICE bool is_empty() const { return (bits & 0xFF) == 0; }
  TREADLE_HOST_DEVICE bool is_empty(int key_half) const { return (bits >> 4 * key_half & 0xF) == 0; }
  TREADLE_HOST_DEVICE bool has_partial() const { return (bits & kPartialBits) != 0; }

 private:
  static constexpr int kPartialBits = 0x55;
};

/// A tile's place among the tiles of keys that meet a block of queries.
struct Turn {
  int earlier;
  bool is_last;

  static TREADLE_HOST_DEVICE Turn unpacked(int bits) { return {bits >> 1, (bits & 1) != 0}; }
  TREADLE_HOST_DEVICE int packed() const { return 2 * earlier + is_last; }
};

/// The tiles of keys that list a block of queries.
struct Meeting {
  int tiles;
  bool has_gaps;  ///< The tiles are not neighbours.

  static TREADLE_HOST_DEVICE Meeting unpacked(int bits) { return {bits >> 1, (bits & 1) != 0}; }
  TREADLE_HOST_DEVICE int packed() const { return 2 * tiles + has_gaps; }
};

/// A list for each tile of each head of the block map: a count, so many ListedSteps, and zeros for walks to read ahead.
struct BlockLists {
  static constexpr int kOverrun = 3;

  int* entries;
  int* turns;     ///< For lists of queries, at a list's start plus a block's number: the tile's Turn, in their order.
  int* meetings;  ///< For each block of queries in each head: the Meeting of the tiles that list it.
  int batches;    ///< 1 if they all share their lists.
  int heads, tiles;
  int tile_log2;  ///< Of the tokens in a tile.
  int pitch;

  TREADLE_HOST_DEVICE int count() const { return batches * heads * tiles; }
  TREADLE_HOST_DEVICE int start_of(int batch, int map_head, int token) const {
    return ((min(batch, batches - 1) * heads + map_head) * tiles + (token >> tile_log2)) * pitch;
  }
  TREADLE_HOST_DEVICE int* meetings_of(int batch, int map_head, int block) const {
    return meetings + (min(batch, batches - 1) * heads + map_head) * pitch + block;
  }
};

struct ListProblem : Problem {
  static constexpr int kThreads = 256;

  BlockLists lists;
};

/// What survey.cuh leaves for the forward kernel.
struct Survey {
  static constexpr int kThreads = 256;
  static constexpr int kSortedTiles = kThreads;
  static constexpr int kShares = 8;     ///< So many warpgroups evaluate the masks of the same queries.
  static constexpr int kRowBytes = 16;  ///< Of one query's mask in one block of keys.

  /// For each head of the lists: the ranks of its last kSortedTiles tiles, from the longest list down.
  int* ranks;
  /// [mask_batches, key_blocks, queries, the lanes of a row], where the lists have a partial step.
  uint32_t* mask_bits;
  int mask_batches, key_blocks;
  int first_claim;  ///< What it sets ItemOrder::counter to.
};

struct ForwardLaunch : ForwardProblem {
  ClippedMap q_map, k_map, v_map, o_map;
  ItemOrder order;
  SplitWorkspace split;
  Packing packing;
  int table_entries;    ///< That each page table is known to have.
  int query_alignment;  ///< A power of two that divides the first query of every tile.
  int key_alignment;    ///< A power of two that divides the first key of every block.
  bool tracks_maxima;   ///< An output depends on each row's largest score.
  BlockLists lists;
  Survey survey;
};

/// Each of the first blocks prefetches a chunk of an early page of one sequence. All that takes is together here, since
/// the first read of each part of a kernel's parameter is slow.
struct EarlyPages {
  const int *lengths, *k_table, *v_table;
  const char *k, *v;
  Divisor batches;
  int blocks;
  int table_pitch, page_keys;
  int page_pitch, chunk_bytes;  ///< In bytes.
  int chunks_log2;              ///< In a page.
};

struct DecodeLaunch : ForwardProblem {
  static constexpr int kStepSide = 16;  ///< The keys of a step, and the most rows of a tile.
  static constexpr int kSmallBytesPerWarp = 4096;
  static constexpr int kMergeThreads = 128;
  static constexpr int kMergedFeatures = 128;

  Packing packing;
  int rows;       ///< Of a tile.
  int team_log2;  ///< Of the warps in a team.
  int key_alignment;
  int table_sectors;  ///< That each page table is known to have.
  EarlyPages early;
  Divisor head_groups;
  Divisor groups[2], page_rows[2];  ///< Of K and of V.
  /// So many neighbouring teams take the same keys of neighbouring heads, and a share is the work of those.
  Divisor lanes, shares;
  int tiles_per_lane;  ///< In one batch entry.
  struct {
    float *softmax, *sums;  ///< As in SplitWorkspace.
  } parts;

  TREADLE_HOST_DEVICE int round_log2() const { return 4 + team_log2; }
};

inline constexpr int kBackwardKeys = 128;
inline constexpr int kBackwardConsumers = 2;
inline constexpr int kBackwardSmallBytes = 1024;  ///< For barriers and the mailbox.
inline constexpr int kPassThreads = 256;
inline constexpr int kTurnsPerEntry = 8;  ///< One for each consumer warp.
/// Senders count in the first of them only, which leaves one for turn_tickets.cuh. It has the tickets that are drawn in
/// its low bits, and above those how many there are.
inline constexpr int kTicketCounter = 1;
inline constexpr int kTicketBits = 15, kMostTickets = (1 << kTicketBits) - 1;

/// What the order of the backward kernel's items depends on, besides their length.
struct BackwardItems {
  int heads, sequences;  ///< An item's heads count as one.
  int key_tiles, blocks;
  bool are_even, has_lengths;

  /// Interleaving heads sets how far each block of keys trails the one before it. It should be far enough not to wait
  /// for its turn at dQ, and near enough to find Q, dO and dQ in L2.
  TREADLE_HOST_DEVICE ItemOrder order(float mean_steps) const {
    constexpr int kTailRounds = 2, kLongestTrain = 4;
    const float lag_steps = 1.5F + 5 / mean_steps;  // The dQ of an item's last step is late.
    const int section = int(lag_steps * float(blocks) / mean_steps) + 1;
    const int tail = are_even ? 0 : max(ceil_div(kTailRounds * blocks, key_tiles), section);
    // Sections of equal size, as the blocks of a small one would wait for each other.
    const int body = has_lengths ? section : max(sequences - tail, section);
    return {nullptr, heads, ceil_div(body, (body + section / 2) / section), min(tail, sequences) * key_tiles,
            min(max(ceil_div(tail, section), 1), kLongestTrain)};
  }
};

/// What PrepareBackward makes of the lists. Where a band of keys meets each block of queries, tiles reach it in the
/// order of their keys, as without lists. Otherwise they draw tickets.
struct alignas(16) ListedOrder {
  int section, tail, train;  ///< Of ItemOrder.
  int draws_tickets;
};

/// The workspace has an entry for each block of queries in each head.
struct BackwardLaunch : BackwardProblem {
  ClippedMap q_map, k_map, v_map, d_o_map, d_q_map, d_k_map, d_v_map;
  ItemOrder order;
  int heads_per_item;
  Divisor item_of_head;  ///< The same.
  bool adds_in_order;    ///< Otherwise only the first and the last block of keys keep their turns.
  int* first_blocks;     ///< Of each batch entry. Without it, each has room for the longest sequence.
  float* row_terms;      ///< Per entry: each row's Stats as a power of two, then each row's dO . O.
  float* d_q_sums;       ///< Per entry: the consumers' accumulators, as their threads hold them.
  int* turns;            ///< Per entry: how many blocks of keys have been added, and kTicketCounter.
  BlockLists lists;
  BackwardItems items;
  ListedOrder* listed_order;
};

/// Adds up the fp32 parts of dK or dV that the items of one head have left.
struct HeadSumProblem {
  Tokens parts, result;
  Lengths keys;
  int heads, parts_per_head, features;
  int blocks_per_sequence;
};

}  // namespace treadle::kernels::attention::hopper
