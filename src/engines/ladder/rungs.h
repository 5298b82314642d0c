// The kernels of kernels/ladder. They are there to be read and measured, so they are in no plan unless it names them.
#pragma once

#include "engines/engine.h"

namespace treadle::ladder {

/// A rung's plans are named "ladder_<name>", and its file is <name>.cuh. No name begins another.
struct GemmRung {
  std::string_view name, kernel;
  Dtype dtype;
  int rows, columns;  ///< Of a block's tile.
  int threads, shared_bytes;
  Notes notes = 0;
  bool uses_tma = false;

  bool runs_on(const Target& target) const { return !uses_tma || target.is_hopper(); }
};

inline constexpr Notes kTensorCore = notes_of(NumericalNote_t::TENSOR_CORE);
inline constexpr Notes kRoundsInputs = notes_of(NumericalNote_t::DOWN_CONVERT_INPUTS);
inline constexpr int kSlabBytes = 2 * 8 * 132 * 4;

inline constexpr GemmRung kGemmRungs[] = {
    {"naive", "Naive", Dtype::kFloat32, 8, 32, 256, 0},
    {"shared_tiles", "SharedTiles", Dtype::kFloat32, 32, 32, 1024, 2 * 32 * 32 * 4},
    {"register_blocks", "RegisterBlocks", Dtype::kFloat32, 128, 128, 256, kSlabBytes},
    {"double_buffering", "DoubleBuffering", Dtype::kFloat32, 128, 128, 256, 2 * kSlabBytes},
    {"tf32_mma", "Tf32Mma", Dtype::kFloat32, 128, 128, 256, 2 * kSlabBytes, kTensorCore | kRoundsInputs},
    {"fp16_mma", "Fp16Mma", Dtype::kFloat16, 128, 128, 256, 3 * (128 + 128) * 32 * 2, kTensorCore},
    {"tma_wgmma", "TmaWgmma", Dtype::kFloat16, 128, 256, 288, 4 * ((128 + 256) * 64 * 2 + 16), kTensorCore, true},
};

struct SumRung {
  std::string_view name, kernel;
  int thread_values;             ///< How many each thread loads.
  bool strides_by_grid = false;  ///< Then that is the least, and the number of blocks is bounded.
};

inline constexpr SumRung kSumRungs[] = {
    {"interleaved", "Interleaved", 1},
    {"no_divergence", "NoDivergence", 1},
    {"no_bank_conflicts", "NoBankConflicts", 1},
    {"add_during_load", "AddDuringLoad", 2},
    {"last_warp_unrolled", "LastWarpUnrolled", 2},
    {"fully_unrolled", "FullyUnrolled", 2},
    {"many_per_thread", "ManyPerThread", 16, true},
    {"warp_shuffles", "WarpShuffles", 16, true},
};

/// For one product of row-major matrices, with a pointwise epilogue.
Offer offer_gemm(const Step& step, const Target& target);
/// For the plain sum of contiguous fp32 values.
Offer offer_sum(const Step& step, const Target& target);

}  // namespace treadle::ladder
