// Copies a factor's blocks of depth into shared memory with cp.async. Every thread of the block takes part.
#pragma once

#include "fusion/vec.cuh"
#include "matmul/portable/params.h"
#include "matmul/scheduler.cuh"
#include "primitives/mma.cuh"
#include "ptx/wgmma.cuh"

namespace treadle::kernels::matmul::portable {

/// A thread copies the same 16 bytes of rows that are kPassRows apart. Lines beyond the product are not copied at all:
/// their place holds stale data, whose sums are dropped. Only depth needs zeros, and only in a tile's one short block.
template <class Element, int kLines, int kDepth, bool kIsKMajor, int kThreads>
class FactorLoader {
 public:
  using Tile = Conditional<kIsKMajor, SharedTile<Element, kLines, kDepth>, SharedTile<Element, kDepth, kLines>>;
  using Operand = mma::SharedOperand<Tile, !kIsKMajor>;

  FactorLoader() = default;

  TREADLE_DEVICE FactorLoader(const FactorParams& factor, const Work& work, int plane, int line, int line_end)
      : stride_(factor.row_stride), first_(factor.data + plane * factor.plane_stride) {
#pragma unroll
    for (int axis = 0; axis < kMapBatchRank; ++axis)
      first_ += factor.batch_axes[axis].coordinate(work.batch) * factor.batch_strides[axis];
    const int row = own_row() + (kIsKMajor ? line : work.origin);
    const int column = own_column() + (kIsKMajor ? work.origin : line);
    first_ += row * stride_ + column * kElementBytes;
    lines_ = line_end - (kIsKMajor ? row : column);
  }

  TREADLE_DEVICE void seek(int depth) { next_ = source(depth, 0); }

  /// The next of kParts parts of a block whose depths all exist. One that is not `wanted` is passed over.
  template <int kParts>
  TREADLE_DEVICE void copy_whole(Tile tile, int part, bool wanted) {
    const int lines = wanted ? lines_ : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kParts / kPasses != part) continue;
      if ((kIsKMajor ? pass * kPassRows : 0) < lines) ptx::copy_async<16>(place(tile, pass), next_);
      next_ = pinned(next_ + (kIsKMajor && pass == kPasses - 1 ? kDepth * kElementBytes - pass * kPassRows * stride_
                                                               : kPassRows * stride_));
    }
  }

  /// Any block. Depths outside [0, depth_end) become zeros.
  TREADLE_DEVICE void copy_clipped(Tile tile, int depth, int depth_end) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int own_depth = depth + (kIsKMajor ? own_column() : own_row() + pass * kPassRows);
      const int lines = lines_ - (kIsKMajor ? pass * kPassRows : 0);
      const int elements = kIsKMajor ? depth_end - own_depth : lines;
      if (own_depth >= 0 && own_depth < depth_end && lines > 0)
        ptx::copy_async<16>(place(tile, pass), source(depth, pass), min(elements, int{kPiece}) * int(sizeof(Element)));
      else
        ptx::store_shared(place(tile, pass), Vec<uint32_t, 4>{});
    }
  }

 private:
  static constexpr int64_t kElementBytes = sizeof(Element);
  static constexpr int kPiece = 16 / sizeof(Element);
  static constexpr int kRowThreads = Tile::kColumns / kPiece;
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = Tile::kRows / kPassRows;
  static_assert(kPassRows % 8 == 0 && Tile::kRows % kPassRows == 0);

  static TREADLE_DEVICE int own_row() { return ptx::thread_index() / kRowThreads; }
  static TREADLE_DEVICE int own_column() { return ptx::thread_index() % kRowThreads * kPiece; }

  /// Left alone, the compiler takes a running pointer apart, and spends four times the instructions on each address.
  static TREADLE_DEVICE const uint8_t* pinned(const uint8_t* pointer) {
    auto halves = bit_cast<Vec<uint32_t, 2>>(pointer);
    ptx::pin(halves[0]);
    ptx::pin(halves[1]);
    return bit_cast<const uint8_t*>(halves);
  }

  static TREADLE_DEVICE uint32_t place(Tile tile, int pass) {
    return tile.template rows<kPassRows>(pass * kPassRows).address_of(own_row(), own_column());
  }

  TREADLE_DEVICE const uint8_t* source(int depth, int pass) const {
    return first_ + depth * (kIsKMajor ? kElementBytes : stride_) + pass * kPassRows * stride_;
  }

  int64_t stride_;
  const uint8_t* first_;  // This thread's piece at depth 0.
  int lines_;             // From that piece's line to the end.
  const uint8_t* next_;
};

}  // namespace treadle::kernels::matmul::portable
