// Rung 6: fp16 doubles what the tensor cores do, so feeding them must get cheaper. cp.async copies to shared memory
// without passing through registers, several steps ahead; ldmatrix loads four registers of operands at once, and
// transposes `b` as it does; and a SharedTile's swizzle keeps both free of bank conflicts.
#pragma once

#include "ladder/gemm/problem.cuh"
#include "primitives/mma.cuh"

namespace treadle::kernels::ladder {

/// The rows of both factors must start on 16 bytes.
template <class Body>
struct Fp16Mma {
  using Params = Gemm<Float16, Body>;
  static constexpr int kSide = 128, kDepth = 32, kStages = 3;
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = 2;

  static TREADLE_DEVICE void run(const Params& p) {
    SharedAllocator shared;
    const auto a = shared.take<Staged<SharedTile<Float16, kSide, kDepth>, kStages>>();
    const auto b = shared.take<Staged<SharedTile<Float16, kDepth, kSide>, kStages>>();
    const Position tile = p.template tile<kSide, kSide>();
    const auto start_copies = [&](int step) {
      copy(a[step % kStages], p.a, {tile.row, step * kDepth});
      copy(b[step % kStages], p.b, {step * kDepth, tile.column});
      ptx::copy_async_commit();
    };

    // A warp has two bands of 16 rows, kFragmentRows apart, in one half of the columns.
    Accumulator<kSide / 2> sums[2] = {};
    const int first_column = ptx::thread_index() / kWarpgroupThreads * kSide / 2;
    for (int step = 0; step < kStages - 1; ++step) start_copies(step);
#pragma unroll 1
    for (int step = 0; step * kDepth < p.depth(); ++step) {
      ptx::copy_async_wait<kStages - 2>();  // This thread's copies for this step have landed...
      ptx::sync_block();                    // ...and everyone's. The stage of the step before is free.
      start_copies(step + kStages - 1);
      mma::accumulate<2>([&](int band) -> auto& { return sums[band]; },
                         mma::lines_from(mma::plain(a[step % kStages]), mma::kLines * warp_in_warpgroup()),
                         mma::transposed(b[step % kStages]), first_column);
    }
    ptx::copy_async_wait<0>();

#pragma unroll
    for (int band = 0; band < 2; ++band)
      p.finish({tile.row + band * kFragmentRows, tile.column + first_column}, sums[band]);
  }

 private:
  /// cp.async reads as many of its 16 bytes as it is told to, and writes zeros for the rest.
  template <class Tile>
  static TREADLE_DEVICE void copy(Tile tile, const Matrix<Float16>& matrix, Position first) {
    constexpr int kPiece = 8, kRowPieces = Tile::kColumns / kPiece;
#pragma unroll
    for (int pass = 0; pass < Tile::kRows * kRowPieces / kThreads; ++pass) {
      const int piece = pass * kThreads + mma::fresh_thread_index();
      const int row = piece / kRowPieces, column = piece % kRowPieces * kPiece;
      const int left = first.row + row < matrix.rows ? matrix.columns - first.column - column : 0;
      ptx::copy_async<16>(tile.address_of(row, column), matrix.address_of(first.row + row, first.column + column),
                          2 * min(max(left, 0), kPiece));
    }
  }
};

}  // namespace treadle::kernels::ladder
