// Finishes the tiles whose keys SplitTiles shared among blocks, adding the pieces in a fixed order.
#pragma once

#include "attention/functions.cuh"
#include "attention/hopper/params.h"
#include "attention/rows.cuh"

namespace treadle::kernels::attention::hopper {

/// For each block of the forward kernel, enough blocks to give every row of a tile a warp.
template <class Config>
struct Merge {
  static constexpr int kThreads = SplitWorkspace::kMergeThreads;
  static constexpr int kBlocksPerSm = 1;
  using Params = WithFunctions<ForwardLaunch, Config>;

  static TREADLE_DEVICE void run(const Params& params) {
    const ForwardLaunch& p = params.fixed;
    constexpr int kWarps = kThreads / kWarpThreads;
    const int blocks_per_tile = p.split.merge_blocks(p.queries.capacity, p.packing.log2);
    const int owner = ptx::block_index() / blocks_per_tile;
    const int index = ptx::block_index() % blocks_per_tile * kWarps + warp_index();
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    const SplitTile tile =
        bit_cast<SplitTile>(load_vector<int, sizeof(SplitTile) / sizeof(int)>(p.split.tiles + owner, 0));
    const Row row{tile.batch, tile.head + p.packing.head_of(index), tile.first_query + p.packing.query_of(index)};
    if (row.query >= tile.queries) return;
    const Scalars scalars = evaluate_scalars(params.scalars);
    Extremes extremes;
    for (int feature = ptx::lane_index() * kWidth; feature < p.value_features; feature += kWarpThreads * kWidth) {
      Sums sums{};
      const RowSoftmax keys_only = add_pieces(p, owner, tile.pieces, index, feature, sums);
      RowSoftmax total = keys_only;
      const float factor = complete<Config::kHasSoftmax>(p, row.head, total);
      extremes.add_row(keys_only, factor);
      if (feature == 0) store_statistics(p, row, total);
      const int64_t start = row_of(p.o, row.batch, row.head, row.query);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = sums[i] * factor * scalars.kept_scale;
        extremes.add_output(value);
        store_feature<typename Config::O>(p.o, start, feature + i, value * scalars.output_scale);
      }
    }
    extremes.publish(p);
  }

 private:
  static constexpr int kWidth = 4;
  static constexpr int kInFlight = 8;
  using Sums = Vec<float, kWidth>;

  static TREADLE_DEVICE RowSoftmax add_pieces(const ForwardLaunch& p, int owner, int pieces, int row, int feature,
                                              Sums& sums) {
    RowSoftmax total{-float_infinity(), 0};
    for (int first = 0; first < pieces; first += kInFlight) {
      RowSoftmax parts[kInFlight];
      Sums part_sums[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int piece = first + i;
        const int64_t at = (2 * (owner + piece * p.split.lanes) + (piece == 0)) * p.split.rows + row;
        parts[i] = {-float_infinity(), 0};
        part_sums[i] = {};
        if (piece >= pieces) continue;
        parts[i] = ptx::load_global(reinterpret_cast<const RowSoftmax*>(p.split.softmax) + at);
        part_sums[i] = load_vector<float, kWidth>(p.split.sums, at * p.value_features + feature);
      }
      float largest = total.max;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) largest = ptx::max(largest, parts[i].max);
      const float decay = total.decay_to(largest);
      total = {largest, total.sum * decay};
      sums = apply<function::Mul>(sums, splat(decay));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = parts[i].decay_to(largest);
        total.sum += weight * parts[i].sum;
        sums = make_vec<kWidth>([&](int j) { return ptx::fma(weight, part_sums[i][j], sums[j]); });
      }
    }
    return total;
  }
};

}  // namespace treadle::kernels::attention::hopper
