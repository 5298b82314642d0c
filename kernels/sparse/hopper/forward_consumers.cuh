// The warpgroups that compute. 64 rows of more than 256 value features do not fit one warpgroup's registers, so then a
// leader computes the probabilities and the first half of O, and a follower the second half.
#pragma once

#include "attention/hopper/store.cuh"
#include "sparse/hopper/forward_storage.cuh"

namespace treadle::kernels::attention::listed {

TREADLE_DEVICE Row row_in(const GatherLaunch& p, const QueryTile& tile, int row) {
  return {tile.batch, tile.head + p.packing.head_of(row), tile.first_query + p.packing.query_of(row)};
}

TREADLE_DEVICE int64_t offset_in(const Tokens& tensor, const GatherLaunch& p, const QueryTile& tile, int index) {
  const Row row = row_in(p, tile, index);
  return row.query < tile.visible.queries ? row_of(tensor, row.batch, row.head, row.query) : kAbsent;
}

template <class Config>
TREADLE_DEVICE bool is_piece(const QueryTile& tile) {
  return Config::Schedule::kSplits && tile.slot != QueryTile::kWhole;
}

/// The features of O that consumer kIndex holds.
template <class Config, int kIndex>
struct OutputPart {
  static constexpr int kColumns = Config::kValueFeatures / Config::kConsumers;
  static constexpr int kFirst = kIndex * kColumns;
  using Ring = KeyRing<Config, Config::kConsumers>;

  Accumulator<kColumns> sums{};

  static TREADLE_DEVICE auto own_values(const Ring& ring, int stage) {
    return ring.values(stage).template columns<kColumns>(kFirst);
  }

  template <class Probabilities>
  TREADLE_DEVICE void add(Probabilities& probabilities, const Ring& ring, int stage, bool is_first) {
    wgmma::accumulate(sums, probabilities, wgmma::transposed(own_values(ring, stage)), !is_first);
    wgmma::wait<0>(sums, probabilities);
  }

  /// Each address is a row's plus a constant. PairStore's would be worked out ahead of the loops, and spilled.
  TREADLE_DEVICE void store_piece(const GatherLaunch& p, const QueryTile& tile) const {
    const int first = kFirst + hopper::lane_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = sums.row(2 * half);
      const int room = row_in(p, tile, row).query < tile.visible.queries ? p.value_features - first : 0;
      float* start = p.split.sums + (int64_t{tile.slot} * kFragmentRows + row) * p.value_features + first;
#pragma unroll
      for (int i = 2 * half; i < sums.kRegisters; i += 4) {
        if (sums.column_offset(i) < room)
          store_vector(start, sums.column_offset(i), Vec<float, 2>{{sums[i], sums[i + 1]}});
      }
    }
  }

  /// The results pass through this warpgroup's own part of the tile's last V, which nothing else still reads.
  TREADLE_DEVICE void store(const GatherLaunch& p, const QueryTile& tile, const Ring& ring, int stage) {
    static_assert(decltype(own_values(ring, 0))::kBytes >= hopper::StagingTile::kBytes);
    if (is_piece<Config>(tile)) {
      store_piece(p, tile);
    } else {
      sync_warpgroup(1 + kIndex);
      Config::OutputStore::store(p.o, p.value_features - kFirst, sums, {own_values(ring, stage).address}, [&](int row) {
        const int64_t offset = offset_in(p.o, p, tile, row);
        return hopper::StoredRow{offset + kFirst * p.o.feature_stride, offset != kAbsent};
      });
    }
    sums = {};  // Or they would stay occupied during the stores.
    ptx::sync_warp();
  }
};

template <class Config>
class Leader {
  static constexpr int kKeys = Config::kKeys;
  static constexpr bool kHasFollower = Config::kConsumers == 2;
  using Part = OutputPart<Config, 0>;
  using Sums = Accumulator<Part::kColumns>;

 public:
  TREADLE_DEVICE Leader(const GatherLaunch& p, ForwardStorage<Config>& shared, Scalars scalars)
      : p_(p), shared_(shared), scalars_(scalars) {}

  /// Large heads leave room for only two stages. So a block is finished and released before the next is waited for.
  TREADLE_DEVICE void run() {
    for (QueryTile tile = shared_.tiles.receive(); tile.blocks > 0; tile = shared_.tiles.receive()) {
      shared_.q_pipe.wait();
      for (int block = 0; block < tile.blocks; ++block) {
        const bool is_last = block + 1 == tile.blocks;
        const int stage = shared_.ring.wait();
        Accumulator<kKeys> scores{};
        wgmma::multiply(scores, shared_.q, shared_.ring.keys(stage));
        const KeyMask<kKeys> mask(shared_.ring.numbers(stage));
        wgmma::wait<0>(scores);
        if (is_last) shared_.q_pipe.release(0);
        apply_sign(scores, scalars_);
        mask.apply(scores, -float_infinity());
        Config::Keys::mask_rows(p_, tile, tile.top_key - block * kKeys, scores);

        RegisterOperand<typename Config::Element, kKeys> probabilities;
        SumsAndDecay rescaled{part_.sums};
        softmax_.add(scores, exponent_of(scalars_), block == 0, p_.tracks_maxima, probabilities, rescaled,
                     [](int, const hopper::Patch& powers) { return powers; });
        if constexpr (kHasFollower) shared_.partner.send({{rescaled.decay[0], rescaled.decay[2]}}, &probabilities);
        part_.add(probabilities, shared_.ring, stage, block == 0);
        if (is_last) finish(tile, stage);
        shared_.ring.release(stage);
      }
    }
  }

 private:
  /// The softmax rescales four more registers than there are, which then tell the follower by how much.
  struct SumsAndDecay {
    static constexpr int kRegisters = Sums::kRegisters + 4;

    Sums& sums;
    float decay[4] = {1, 1, 1, 1};

    static TREADLE_DEVICE constexpr int row_half(int i) { return Sums::row_half(i); }
    TREADLE_DEVICE float& operator[](int i) { return i < Sums::kRegisters ? sums[i] : decay[i - Sums::kRegisters]; }
  };

  TREADLE_DEVICE void finish(const QueryTile& tile, int stage) {
    const RowSoftmax total = softmax_.total(exponent_of(scalars_).to_log2);
    const int index = totalled_row();
    const Row row = row_in(p_, tile, index);
    const bool exists = row.query < tile.visible.queries;
    float own = 1;
    if (is_piece<Config>(tile)) {
      auto* pieces = reinterpret_cast<RowSoftmax*>(p_.split.softmax);
      if (exists && reports_total()) ptx::store_global(pieces + tile.slot * kFragmentRows + index, total);
    } else if (exists) {
      own = finish_row(p_, row, total, scalars_);
    }
    const RowFactors factors = both_rows(own);
    if constexpr (kHasFollower) shared_.partner.send(factors);
    scale_rows(part_.sums, factors);
    part_.store(p_, tile, shared_.ring, stage);
  }

  const GatherLaunch& p_;
  ForwardStorage<Config>& shared_;
  const Scalars scalars_;
  Part part_;
  hopper::OnlineSoftmax<typename Config::Element, kKeys> softmax_;
};

template <class Config>
TREADLE_DEVICE void follow(const GatherLaunch& p, ForwardStorage<Config>& shared) {
  OutputPart<Config, 1> part;
  for (QueryTile tile = shared.tiles.receive(); tile.blocks > 0; tile = shared.tiles.receive()) {
    for (int block = 0; block < tile.blocks; ++block) {
      const int stage = shared.ring.wait();
      RegisterOperand<typename Config::Element, Config::kKeys> probabilities;
      const RowFactors decay = shared.partner.receive(&probabilities);
      if (ptx::vote_any(decay.of_half[0] != 1 || decay.of_half[1] != 1)) scale_rows(part.sums, decay);
      part.add(probabilities, shared.ring, stage, block == 0);
      if (block + 1 == tile.blocks) {
        scale_rows(part.sums, shared.partner.receive());
        part.store(p, tile, shared.ring, stage);
      }
      shared.ring.release(stage);
    }
  }
}

}  // namespace treadle::kernels::attention::listed
