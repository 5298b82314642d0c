// The choices that make one launch of kernels/matmul/small.
#pragma once

#include <array>

#include "engines/matmul/problem.h"
#include "matmul/small/params.h"

namespace treadle::products::thin {

using namespace kernels::matmul::small;  // NOLINT(google-build-using-namespace): the two sides of one interface.

/// Something of `a`, and of each `b`.
template <class T>
using Sides = std::array<T, 2>;

/// What a kernel is compiled for.
struct Variant {
  Sides<int> warp_lines;  ///< At most.
  int points;
  int blocks_per_sm;
  bool uses_tma = false;
};

/// As much of a problem as decides how to cut it.
struct Outline {
  int64_t batches;
  Sides<int> lines;
  int depth;
  int products;
  int weight_bits;  ///< Of `b`.
  Sides<bool> is_k_major, is_aligned;
  bool has_aligned_result;
  double read_bytes, written_bytes;
  int instructions;  ///< For each point.

  bool is_narrow() const { return weight_bits < 16; }
  /// Its factors then flow faster past L1.
  bool is_stream() const { return read_bytes > 2e7; }
  int step_depth() const { return is_narrow() ? kNarrowStep : kPlainStep; }
  int depth_bytes(int side, int count) const {
    return side == 0 ? 2 * count : static_cast<int>(int64_t{count} * weight_bits / 8);
  }
};

/// How a launch cuts the product.
struct Cut {
  Sides<int> tile_lines;
  int parts, block_depth, blocks_ahead;
};

/// A Cut, and what follows from it.
struct Layout : Cut {
  Layout(const Outline& outline, const Variant& variant, const Cut& cut);

  int64_t blocks;
  int part_depth, depth_blocks;
  Sides<int> tiles, warps, warp_lines, row_pieces, pitches, side_bytes;
  int depth_warps;
  int column_step, row_threads;
  int stage_bytes, product_pitch, sum_pitch, barrier_offset, shared_bytes;
};

struct Choice {
  Layout layout;
  double microseconds;
};

/// The fastest that fits the GPU.
std::optional<Choice> choose_layout(const Outline& outline, const Variant& variant, const Target& target);

}  // namespace treadle::products::thin
