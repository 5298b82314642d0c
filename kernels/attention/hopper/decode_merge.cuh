// Finishes the tiles whose keys EqualShares has given to several teams, adding their parts in a fixed order.
#pragma once

#include "attention/functions.cuh"
#include "attention/hopper/decode_shares.cuh"
#include "attention/hopper/row_parts.cuh"
#include "ptx/wgmma.cuh"

namespace treadle::kernels::attention::hopper {

/// Where a RowPart goes once it has all the keys. Dense tensors get their padding too.
template <class Config>
class DecodedRow {
 public:
  TREADLE_DEVICE DecodedRow(const DecodeLaunch& p, int batch, int head, int queries, int index, int feature)
      : row_{batch, head + p.packing.head_of(index), p.packing.query_of(index)},
        exists_(row_.query < queries),
        reports_(feature == 0 && row_.query < p.queries.capacity),
        stores_(row_.query < stored_rows(p.o, p.queries, queries)),
        offset_(row_of(p.o, row_.batch, row_.head, row_.query) + feature) {}

  TREADLE_DEVICE void store(const DecodeLaunch& p, const Scalars& scalars, RowPart part) const {
    if (!exists_) part = {};
    float factor = part.softmax.sum == 0 ? 0.0F : ptx::rcp_approx(part.softmax.sum);
    if (Config::kHasSinkOrStatistics && exists_) factor = complete(p, row_.head, part.softmax);
    factor *= scalars.kept_scale * scalars.output_scale;
    if (stores_)
      store_vector(p.o.data, offset_, cast<typename Config::O>(apply<function::Mul>(part.sums, splat(factor))));
    if (Config::kHasSinkOrStatistics && reports_) store_statistics(p, row_, part.softmax, exists_);
  }

 private:
  Row row_;
  bool exists_, reports_, stores_;
  int64_t offset_;
};

/// Each team has a warp for each DecodeLaunch::kMergedFeatures of each row. It serves the tile that the team's share
/// starts in the middle of, if any, and takes a slice of those features. So the more parts a tile has, the more warps
/// add them, and no lane reads more than Config::kParts. All that it can, it works out before they are there.
template <class Config>
struct DecodeMerge {
  static constexpr int kThreads = DecodeLaunch::kMergeThreads;
  static constexpr int kBlocksPerSm = 8;  // Few enough registers for all of them to wait beside the decoding kernel.
  using Params = WithFunctions<DecodeLaunch, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const DecodeLaunch& p = params.fixed;
    ptx::launch_dependents();
    // The lengths may be read early: the decoding kernel lets this one start only once it has waited for them itself.
    const int warp = ptx::block_index() * (kThreads / kWarpThreads) + warp_index();
    const int stretches = ceil_div(p.value_features, DecodeLaunch::kMergedFeatures), row = warp / stretches % p.rows;
    EqualShares shares(p, warp / stretches / p.rows);
    const Piece piece = shares.has_more() ? shares.next(p) : Piece{};
    const auto sharers = piece.rounds > 0 ? shares.sharers_of_latest() : EqualShares::Sharers{};
    const int slice = shares.share(p) - sharers.first - 1;
    const int lanes = 1 << 32 - ptx::clz(ceil_div(kWarpThreads, max(sharers.count - 1, 1)) - 1);
    if (sharers.count < 2 || slice < 0 || slice * lanes >= kWarpThreads) {
      if (warp == 0) ptx::wait_for_prior_grid();  // Or this grid could end before the one that it follows.
      return;
    }
    const int feature = warp % stretches * DecodeLaunch::kMergedFeatures +
                        (slice * lanes + ptx::lane_index() % lanes) * RowPart::kWidth;
    const bool stores = ptx::lane_index() < lanes && feature < p.value_features;
    const DecodedRow<Config> destination(p, piece.batch, piece.head, piece.queries, row, feature);
    const Scalars scalars = evaluate_scalars(params.scalars);
    uint32_t places[Config::kParts], offsets[Config::kParts];
    bool exists[Config::kParts];
#pragma unroll
    for (int i = 0; i < Config::kParts; ++i) {
      const int part = (ptx::lane_index() + i * kWarpThreads) / lanes;
      exists[i] = part < sharers.count;
      places[i] = shares.slot_of(p, sharers, min(part, sharers.count - 1)) * p.rows + row;
      offsets[i] = places[i] * p.value_features + min(feature, p.value_features - RowPart::kWidth);
      ptx::pin(places[i]);
      ptx::pin(offsets[i]);
    }

    ptx::wait_for_prior_grid();
    RowPart parts[Config::kParts];
#pragma unroll
    for (int i = 0; i < Config::kParts; ++i) parts[i] = load_part(p.parts, places[i], offsets[i]);
    float largest = parts[0].softmax.max;
#pragma unroll
    for (int i = 1; i < Config::kParts; ++i) largest = ptx::max(largest, parts[i].softmax.max);
    RowPart sum{{largest_in_warp(largest), 0}};
#pragma unroll
    for (int i = 0; i < Config::kParts; ++i) sum.add(parts[i], exists[i]);
#pragma unroll
    for (int apart = kWarpThreads / 2; apart > 0; apart /= 2) {
      if (apart < lanes) break;
      sum.softmax.sum += ptx::shuffle_xor(sum.softmax.sum, apart);
#pragma unroll
      for (int i = 0; i < RowPart::kWidth; ++i) sum.sums[i] += ptx::shuffle_xor(sum.sums[i], apart);
    }
    if (stores) destination.store(p, scalars, sum);
  }

 private:
  /// Floats order as their bits do, once those of the negative ones are reversed.
  static TREADLE_DEVICE float largest_in_warp(float value) {
    const auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
    return bit_cast<float>(ordered(ptx::redux_max(ordered(bit_cast<int32_t>(value)))));
  }
};

}  // namespace treadle::kernels::attention::hopper
