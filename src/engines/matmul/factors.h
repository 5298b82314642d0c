// The form in which Hopper's tensor cores take a problem's factors, and the repacking that brings them into it.
#pragma once

#include "engines/matmul/problem.h"

namespace treadle::products {

/// The policies of kernels/matmul/summation.cuh.
enum class Summation : uint8_t { kDirect, kPromoted, kScaled, kPlane };

/// What the tensor cores are given in place of each side.
struct Format {
  Dtype a, b;
  Summation summation = Summation::kDirect;
  Notes notes = 0;
};

/// None if tensor cores cannot compute such a product.
std::vector<Format> formats_of(Dtype a, Dtype b, Dtype sum_dtype, bool needs_16_bits, bool has_wgmma = true);

/// The repacking kernel counts threads in 32 bits.
inline constexpr int64_t kMostScratchBytes = int64_t{1} << 34;

/// A factor as TMA reads it.
struct PackedFactor {
  View view;  ///< Lines by depth.
  bool is_k_major = true;
  int planes = 1;
  int64_t plane_stride = 0;
  std::optional<Factor> source;  ///< If it has to be repacked into the scratch memory.

  BatchSteps batch_steps() const { return batch_steps_of(view); }
};

struct PackedFactors {
  PackedFactor a;
  std::vector<PackedFactor> b;
  bool gathers = false;  ///< The loader picks the rows of one factor itself.
  int gathered = 0;      ///< 0 if that is `a`, 1 if it is the only `b`.
  Summation summation = Summation::kDirect;
  Notes numerical_notes = 0;
  int64_t scratch_bytes = 0;
  int64_t repacked_bytes = 0;  ///< Read and written.

  int block_depth() const { return kDepthBytes / static_cast<int>(bytes_of(a.view.dtype)); }
  /// Stages for each block of depth.
  int plane_pairs() const;
};

bool prefers_k_major(const Factor& factor, Dtype dtype, Grouping grouping);
/// Whether the last axis is contiguous, and every other step is a multiple of 16 bytes.
bool has_aligned_rows(const Factor& rows);
/// The factor where it lies, if TMA can read it there; otherwise `repack`.
PackedFactor pack(Factor factor, Dtype dtype, bool is_k_major, PackedFactors& all);
/// A copy, for which `all` is given more scratch memory.
PackedFactor repack(const Factor& factor, Dtype dtype, bool is_k_major, PackedFactors& all);

/// Every way that there is; none if tensor cores cannot compute this product. Only wgmma takes fp8 and uint8.
std::vector<PackedFactors> pack_factors(const Problem& problem, bool has_wgmma = true);

/// The launches that fill the scratch memory.
std::vector<Action> repack_actions(const PackedFactors& factors);

void bind_gather(Binder& binder, GatherParams& params, const Factor& factor);

/// `sharers` blocks each load a part of `tile_lines`.
TensorMapSpec tensor_map_of(const PackedFactor& factor, Grouping grouping, int tile_lines, int sharers);

}  // namespace treadle::products
