// Which keys each team of the decoding kernel reads. Whole warps call everything here.
#pragma once

#include "attention/hopper/params.h"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::hopper {

/// Consecutive rounds of one tile, which is all the queries of some heads. In a round, each warp of a team takes a
/// step.
struct Piece {
  static constexpr int kWhole = -1;

  int batch, head;
  int queries, keys;  ///< The lengths of the sequence.
  int first_key, rounds;
  int slot;  ///< Where a part of a split tile goes.
};

/// Even a tile that sees nothing has a round, which writes its zeros.
TREADLE_DEVICE Piece whole_tile(const DecodeLaunch& p, int batch, const Visibility& visible) {
  const Range keys = visible.keys_of({0, kMaxLength});
  if (visible.queries == 0 || keys.size() == 0) return {batch, 0, visible.queries, 0, 0, 1, Piece::kWhole};
  const int first = keys.begin & -p.key_alignment;
  return {batch,        0, visible.queries, visible.keys, first, ((keys.end - first - 1) >> p.round_log2()) + 1,
          Piece::kWhole};
}

/// A tile for each team.
class OwnTile {
 public:
  static constexpr bool kSplits = false;

  TREADLE_DEVICE OwnTile(const DecodeLaunch& p, int team)
      : team_(team), has_more_(team < p.batches * p.head_groups.value) {}

  TREADLE_DEVICE bool has_more() const { return has_more_; }

  TREADLE_DEVICE Piece next(const DecodeLaunch& p) {
    const int batch = p.head_groups.quotient(team_);
    has_more_ = false;
    Piece piece = whole_tile(p, batch, visibility_of(p, batch));
    piece.head = p.head_groups.remainder(team_) * p.packing.heads;
    return piece;
  }

 private:
  int team_;
  bool has_more_;
};

/// The rounds of all tiles are laid end to end and cut into equal shares, so that a long sequence among short ones
/// costs only its bytes. Each team has two slots: for a tile that an earlier share began, and one that a later one
/// ends.
class EqualShares {
 public:
  static constexpr bool kSplits = true;

  /// The shares that hold parts of one tile.
  struct Sharers {
    int first, count;
  };

  TREADLE_DEVICE EqualShares(const DecodeLaunch& p, int team) : team_(team) {
    read_batches(p, 0);
    int total = ptx::shuffle(end_, kWarpThreads - 1);
#pragma unroll 1
    for (int first = kWarpThreads; first < p.batches; first += kWarpThreads) {
      const int batch = first + ptx::lane_index();
      total += ptx::redux_add(rounds_of(p, batch, visibility_of(p, min(batch, p.batches - 1))));
    }
    size_ = p.shares.quotient(total);
    longer_ = total - size_ * p.shares.value;
    position_ = share(p) * size_ + min(share(p), longer_);
    left_ = share(p) < p.shares.value ? size_ + (share(p) < longer_) : 0;
  }

  TREADLE_DEVICE bool has_more() const { return left_ > 0; }
  TREADLE_DEVICE int share(const DecodeLaunch& p) const { return p.lanes.quotient(team_); }

  TREADLE_DEVICE Piece next(const DecodeLaunch& p) {
    uint32_t later = ptx::ballot(end_ > position_);
    for (; later == 0; later = ptx::ballot(end_ > position_)) read_batches(p, first_batch_ + kWarpThreads);
    const int lane = kWarpThreads - ptx::popc(later);
    Piece piece =
        whole_tile(p, first_batch_ + lane, p.band.over(ptx::shuffle(queries_, lane), ptx::shuffle(keys_, lane)));
    const uint32_t offset = position_ - ptx::shuffle(end_, lane) + piece.rounds * p.tiles_per_lane;
    const int index = offset < uint32_t(piece.rounds) ? 0 : offset / piece.rounds;
    const int done = offset - index * piece.rounds, taken = min(piece.rounds - done, left_);
    latest_ = {position_ - done, position_ - done + piece.rounds};
    piece.head = (index * p.lanes.value + p.lanes.remainder(team_)) * p.packing.heads;
    if (taken < piece.rounds) piece.slot = 2 * team_ + (done == 0);
    piece.first_key += done << p.round_log2();
    piece.rounds = taken;
    position_ += taken;
    left_ -= taken;
    return piece;
  }

  TREADLE_DEVICE Sharers sharers_of_latest() const {
    const int first = share_at(latest_.begin);
    return {first, share_at(latest_.end - 1) + 1 - first};
  }

  TREADLE_DEVICE int slot_of(const DecodeLaunch& p, Sharers sharers, int part) const {
    return 2 * ((sharers.first + part) * p.lanes.value + p.lanes.remainder(team_)) + (part == 0);
  }

 private:
  static TREADLE_DEVICE int rounds_of(const DecodeLaunch& p, int batch, const Visibility& visible) {
    return batch < p.batches ? whole_tile(p, batch, visible).rounds * p.tiles_per_lane : 0;
  }

  TREADLE_DEVICE void read_batches(const DecodeLaunch& p, int first) {
    const int batch = first + ptx::lane_index();
    const Visibility visible = visibility_of(p, min(batch, p.batches - 1));
    first_batch_ = first;
    queries_ = visible.queries;
    keys_ = visible.keys;
    end_ = (first == 0 ? 0 : ptx::shuffle(end_, kWarpThreads - 1)) + sum_through_lane(rounds_of(p, batch, visible));
  }

  TREADLE_DEVICE int share_at(int position) const {
    return position < longer_ * (size_ + 1) ? position / (size_ + 1) : (position - longer_) / size_;
  }

  int team_;
  int size_, longer_;  // Of a share. So many have one round more.
  int position_, left_;
  Range latest_{};
  int first_batch_;
  int queries_, keys_, end_ = 0;  // Of this lane's batch entry.
};

}  // namespace treadle::kernels::attention::hopper
