// Threads that share a reduction, and how they combine their states: by shuffles within a warp, through shared memory
// within a block, and by asynchronous stores within a cluster. The order is fixed, so results repeat bit for bit.
#pragma once

#include "map/accumulators.cuh"

namespace treadle::kernels::map {

/// Any number of words, in the largest pieces that divide them.
template <class T>
struct SharedPieces {
  static constexpr int kBytes = sizeof(T) % 16 == 0 ? 16 : sizeof(T) % 8 == 0 ? 8 : 4;
  static constexpr int kCount = sizeof(T) / kBytes;

  Piece<kBytes> pieces[kCount];

  static TREADLE_DEVICE T load(uint32_t address) {
    SharedPieces raw;
#pragma unroll
    for (int i = 0; i < kCount; ++i) raw.pieces[i] = ptx::load_shared<Piece<kBytes>>(address + i * kBytes);
    return bit_cast<T>(raw);
  }

  /// Calls store(byte offset, piece).
  template <class Store>
  static TREADLE_DEVICE void for_each(const T& value, Store store) {
    const auto raw = bit_cast<SharedPieces>(value);
#pragma unroll
    for (int i = 0; i < kCount; ++i) store(i * kBytes, raw.pieces[i]);
  }
};

/// `members` x `columns` consecutive threads. Each of `columns` and the product is a power of two or whole warps.
struct Team {
  uint32_t members, columns;
  uint32_t member, column;

  TREADLE_DEVICE uint32_t threads() const { return members * columns; }
};

/// Among each `lanes` neighbouring lanes, combines those that are a multiple of `columns` apart.
template <class Totals>
TREADLE_DEVICE void combine_lanes(uint32_t columns, uint32_t lanes, Totals& totals) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpThreads; distance *= 2) {
    if (distance >= columns && distance < lanes) totals.merge(shuffle_words_xor(totals, distance));
  }
}

/// Combines the lanes of a warp that are a multiple of 32 / N apart. At each step a lane gives away half of its states,
/// so this takes N - 1 shuffles rather than N log N, and leaves state i in the i-th group of 32 / N lanes.
template <class Reducer, int N>
TREADLE_DEVICE Accumulator<Reducer, 1> combine_and_deal(Accumulator<Reducer, N> totals) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
    const int distance = half * kWarpThreads / N;
    const bool is_upper = (ptx::lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      auto kept = totals.states[i], given = totals.states[half + i];
      if (is_upper) {  // A conditional expression would choose between addresses, in local memory.
        kept = totals.states[half + i];
        given = totals.states[i];
      }
      totals.states[i] = Reducer::combine(kept, shuffle_words_xor(given, distance));
    }
  }
  return {{totals.states[0]}};
}

/// Every thread of the block, or of the cluster, makes the same calls. Successive calls use alternate buffers, so that
/// one barrier is enough for each.
class Exchange {
 public:
  TREADLE_DEVICE explicit Exchange(int buffer_bytes) : buffer_bytes_(buffer_bytes) {}

  TREADLE_DEVICE void join_cluster() const {
    if (ptx::thread_index() < 2) ptx::mbarrier_init(barrier(ptx::thread_index()), 1);
    publish_barriers<2>();
  }

  /// Afterwards every member has the total of its column, or else only the first one need.
  template <bool kForAll = true, class Totals>
  TREADLE_DEVICE void combine_in_block(const Team& team, Totals& totals) {
    if (team.threads() < kWarpThreads) return combine_lanes(team.columns, team.threads(), totals);
    combine_lanes(team.columns, kWarpThreads, totals);
    if (team.threads() == kWarpThreads || team.members == 1) return;

    const uint32_t thread = ptx::thread_index();
    const uint32_t own_lanes = min<uint32_t>(team.columns, kWarpThreads);
    const int warp = thread / kWarpThreads;
    const uint32_t slots = buffer(block_turn_++ % 2) + team.column % kWarpThreads * sizeof(Totals);
    const int warp_bytes = own_lanes * sizeof(Totals);
    if (thread % kWarpThreads < own_lanes) {
      SharedPieces<Totals>::for_each(
          totals, [&](int at, auto piece) { ptx::store_shared(slots + warp * warp_bytes + at, piece); });
    }
    ptx::sync_block();
    if (!kForAll && team.member * team.columns >= max<uint32_t>(team.columns, kWarpThreads)) return;
    const int first_warp = (thread - team.member * team.columns) / kWarpThreads;
    const int warps_per_entry = ceil_div(team.columns, kWarpThreads);
    const int entries = team.members * own_lanes / kWarpThreads;
    totals = collect<Totals>(team, slots + first_warp * warp_bytes, warps_per_entry * warp_bytes, entries);
  }

  /// Follows combine_in_block, whose barrier keeps a fast block from overwriting what a slow one still reads. Each
  /// block is one team of several warps.
  template <class Totals>
  TREADLE_DEVICE void combine_in_cluster(const Team& team, uint32_t blocks, Totals& totals) {
    const uint32_t turn = cluster_turn_++;
    const uint32_t arrived = barrier(turn % 2);
    const uint32_t slots = buffer(2 + turn % 2) + team.column * sizeof(Totals);
    const int block_bytes = team.columns * sizeof(Totals);
    if (ptx::thread_index() == 0) ptx::mbarrier_arrive_expect_bytes(arrived, blocks * block_bytes);
    for (uint32_t rank = team.member; rank < blocks; rank += team.members) {
      const uint32_t slot = ptx::map_to_rank(slots + ptx::cluster_rank() * block_bytes, rank);
      const uint32_t there = ptx::map_to_rank(arrived, rank);
      SharedPieces<Totals>::for_each(totals,
                                     [&](int at, auto piece) { ptx::store_cluster_async(slot + at, piece, there); });
    }
    ptx::mbarrier_wait(arrived, turn / 2 % 2);
    totals = collect<Totals>(team, slots, block_bytes, blocks);
  }

 private:
  /// The members in each warp share the entries out, and then combine what they have.
  template <class Totals>
  static TREADLE_DEVICE Totals collect(const Team& team, uint32_t first, int entry_bytes, int entries) {
    Totals totals = Totals::empty();
    const int members_in_warp = max(kWarpThreads / team.columns, 1U);
    const int own = team.member & (members_in_warp - 1);
    if (team.columns == 1) {  // There are no more entries than lanes.
      if (own < entries) totals = SharedPieces<Totals>::load(first + own * entry_bytes);
    } else {
#pragma unroll 4
      for (int entry = own; entry < entries; entry += members_in_warp) {
        totals.merge(SharedPieces<Totals>::load(first + entry * entry_bytes));
      }
    }
    combine_lanes(team.columns, kWarpThreads, totals);
    return totals;
  }

  TREADLE_DEVICE uint32_t barrier(int index) const { return ptx::shared_base() + index * 8; }
  TREADLE_DEVICE uint32_t buffer(int index) const { return ptx::shared_base() + exchange_offset(index, buffer_bytes_); }

  int buffer_bytes_;
  uint32_t block_turn_ = 0, cluster_turn_ = 0;
};

/// Where a thread stands in a kernel that reduces. The box has its kept axes together, and its reduced ones.
template <class Config, int kRank>
struct Seat {
  using Offset = typename Config::Offset;
  using Points = Runs<kRank, Offset, Config::kWidth, Config::kRuns>;
  using Place = typename Points::Place;
  static constexpr bool kRunsAreReduced = Config::kFastest == Fastest::kReduced;
  static constexpr int kFirstKept = kRunsAreReduced ? 0 : kRank - Config::kKeptRank;
  static constexpr int kFirstReduced = kRunsAreReduced ? Config::kKeptRank : 0;
  /// Results that a thread works on at once.
  static constexpr int kResults = kRunsAreReduced ? 1 : Config::kWidth;

  const TeamShape& shape;
  const Box<kRank>& box;
  Team team;
  int team_index;
  Offset tile;  ///< The blocks that split one reduction have the same.
  Offset split;

  TREADLE_DEVICE Seat(const TeamShape& shape, const Box<kRank>& box, Offset block = ptx::block_index())
      : shape(shape), box(box), tile(block) {
    Offset thread = ptx::thread_index();
    const uint32_t in_team = peel(thread, shape.team_threads);
    const uint32_t columns = kRunsAreReduced ? 1 : shape.columns;
    team = {uint32_t(shape.members), columns, in_team / columns, in_team & (columns - 1)};
    team_index = thread;
    split = Config::kMaySplit ? peel(tile, shape.splits) : 0;
  }

  TREADLE_DEVICE Place kept_place(Offset index, bool inside) const {
    Place place{{}, inside};
    box.template locate<kFirstKept, kFirstKept + Config::kKeptRank>(place,
                                                                    min(index, Offset(shape.kept) - 1) * kResults);
    return place;
  }

  /// The kept indices of one tile, and this thread's among them.
  TREADLE_DEVICE Offset tile_size() const { return shape.teams * Offset(team.columns); }
  TREADLE_DEVICE Offset index_in_tile() const { return team_index * Offset(team.columns) + Offset(team.column); }

  /// Where the thread's results are, when each tile has its own.
  TREADLE_DEVICE Place kept_place() const {
    const Offset index = tile * tile_size() + index_in_tile();
    return kept_place(index, index < Offset(shape.kept));
  }

  /// Moves a kept place along the reduced axes.
  TREADLE_DEVICE Place advanced(Place place, Offset index) const {
    place.inside &= index < Offset(shape.reduced);
    box.template locate<kFirstReduced, kFirstReduced + kRank - Config::kKeptRank>(
        place, min(index, Offset(shape.reduced) - 1) * (Config::kWidth / kResults));
    return place;
  }

  /// Reduced indices that a team takes at once.
  TREADLE_DEVICE Offset batch() const { return Offset(team.members) * Config::kRuns; }

  TREADLE_DEVICE Points points(const Place& kept, Offset batch_start) const {
    Points result;
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      if constexpr (kRunsAreReduced && Config::kWidth == 1 && Config::kRuns >= kStretchRuns) {
        // A stretch that would pass the end moves back, and leaves out the points that it then shares with another.
        const Offset wanted = batch_start + Offset(team.member / kWarpThreads) * kWarpThreads * Config::kRuns;
        const Offset start = min(wanted, Offset(shape.reduced) - kWarpThreads * Config::kRuns);
        result.first[run] = kept;
        result.first[run].inside &= run * kWarpThreads >= wanted - start - ptx::lane_index();
        box.template locate<kFirstReduced>(result.first[run], start + ptx::lane_index() + run * kWarpThreads);
      } else {
        result.first[run] = advanced(kept, batch_start + Offset(team.member + run * team.members));
      }
    }
    return result;
  }
};

}  // namespace treadle::kernels::map
