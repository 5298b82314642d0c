// Finishes the tiles whose keys SplitTiles shared among blocks, adding the pieces in a fixed order.
#pragma once

#include "attention/functions.cuh"
#include "attention/hopper/row_parts.cuh"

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
    constexpr int kWidth = RowPart::kWidth;
    for (int feature = ptx::lane_index() * kWidth; feature < p.value_features; feature += kWarpThreads * kWidth) {
      const RowPart sum = add_parts<kInFlight>(tile.pieces, [&](int piece) {
        const int64_t at = (2 * (owner + piece * p.split.lanes) + (piece == 0)) * p.split.rows + index;
        return load_part(p.split, at, at * p.value_features + feature);
      });
      RowSoftmax total = sum.softmax;
      const float factor = complete<Config::kHasSoftmax>(p, row.head, total);
      extremes.add_row(sum.softmax, factor);
      if (feature == 0) store_statistics(p, row, total);
      const int64_t start = row_of(p.o, row.batch, row.head, row.query);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = sum.sums[i] * factor * scalars.kept_scale;
        extremes.add_output(value);
        store_feature<typename Config::O>(p.o, start, feature + i, value * scalars.output_scale);
      }
    }
    extremes.publish(p);
  }

 private:
  static constexpr int kInFlight = 8;
};

}  // namespace treadle::kernels::attention::hopper
