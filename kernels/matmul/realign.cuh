// Takes 16-bit factors whose rows do not start on 16 bytes, which TMA cannot, without a launch that repacks them. The
// loader copies the aligned pieces around each row into shared memory several blocks ahead, and then shifts them into
// their stage. That suits products that are small, or so thin that memory sets the pace.
#pragma once

#include "matmul/hopper.cuh"
#include "matmul/realign.h"
#include "ptx/convert.cuh"

namespace treadle::kernels::matmul {

/// One factor of one tile. Eight neighbouring lanes share a row, and each has a piece of kRows rows.
template <Major kMajor>
class UnalignedRows {
 public:
  TREADLE_DEVICE UnalignedRows(const StridedParams& factor, const Work& work, int line, int line_end) {
    const int outer = kIsKMajor ? line : work.first_depth, inner = kIsKMajor ? work.first_depth : line;
    const int64_t row_bytes = factor.strides[kIsKMajor ? kLineAxis : kDepthAxis] * kElementBytes;
    const int64_t start = reinterpret_cast<int64_t>(factor.data) +
                          (batch_offset(factor, work.batch) + inner) * kElementBytes + (outer + own_row(0)) * row_bytes;
    // A thread's rows are a multiple of 8 apart, so they all have the same shift.
    shift_ = start % kPieceBytes;
    start_ = start - shift_;
    step_bytes_ = kRowStep * row_bytes;
    rows_ = (kIsKMajor ? line_end : work.depth_end) - outer;
    columns_ = (kIsKMajor ? work.depth_end : line_end) - inner;
    anywhere_ = reinterpret_cast<int64_t>(factor.data) & -kPieceBytes;
  }

  /// What lies beyond the factor arrives as zeros.
  TREADLE_DEVICE void fetch(uint32_t raw, int block) const {
    const int rows = kIsKMajor ? rows_ : rows_ - block * kRealignedSide;
    const int bytes =
        shift_ + min(kIsKMajor ? columns_ - block * kRealignedSide : columns_, kRealignedSide) * kElementBytes;
    const int64_t first = start_ + block * (kIsKMajor ? kDepthBytes : kRows * step_bytes_);
    const auto copy = [&](int i, int piece) {
      const int count = own_row(i) < rows ? max(min(bytes - piece * kPieceBytes, int{kPieceBytes}), 0) : 0;
      const int64_t from = count > 0 ? first + i * step_bytes_ + piece * kPieceBytes : anywhere_;
      ptx::copy_async<kPieceBytes>(raw + own_row(i) * kRawRowBytes + piece * kPieceBytes,
                                   reinterpret_cast<const void*>(from), count);
    };
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (is_needed(i)) copy(i, own_piece());
    }
    if (own_piece() < kRows) copy(own_piece(), kRowPieces);
  }

  template <class Tile>
  TREADLE_DEVICE void realign(uint32_t raw, Tile tile) const {
    Words pieces[kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      if (is_needed(i / 2))
        pieces[i / 2][i % 2] =
            ptx::load_shared<Words>(raw + own_row(i / 2) * kRawRowBytes + (own_piece() + i % 2) * kPieceBytes);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (is_needed(i))
        ptx::store_shared(tile.address_of(own_row(i), own_piece() * kPieceBytes / kElementBytes), shifted(pieces[i]));
    }
  }

 private:
  using Words = Vec<uint32_t, 4>;
  static constexpr bool kIsKMajor = kMajor == Major::kK;
  static constexpr int kElementBytes = 2, kPieceBytes = 16;
  static constexpr int kRowPieces = kDepthBytes / kPieceBytes;
  static constexpr int kRowStep = kWarpgroupThreads / kRowPieces;
  static constexpr int kRows = kRealignedSide / kRowStep;

  static TREADLE_DEVICE int own_row(int i) { return thread_in_warpgroup() / kRowPieces + i * kRowStep; }
  static TREADLE_DEVICE int own_piece() { return thread_in_warpgroup() % kRowPieces; }
  /// Lines beyond the product may hold anything, since their sums are dropped.
  TREADLE_DEVICE bool is_needed(int i) const { return !kIsKMajor || i * kRowStep < rows_; }

  TREADLE_DEVICE Words shifted(const Words (&pair)[2]) const {
    const auto by_8 =
        make_vec<6>([&](int i) { return shift_ & 8 ? pair[(i + 2) / 4][(i + 2) % 4] : pair[i / 4][i % 4]; });
    const auto by_4 = make_vec<5>([&](int i) { return shift_ & 4 ? by_8[i + 1] : by_8[i]; });
    return make_vec<4>([&](int i) { return ptx::prmt(by_4[i], by_4[i + 1], shift_ & 2 ? 0x5432 : 0x3210); });
  }

  int64_t start_, step_bytes_, anywhere_;
  int shift_;
  int rows_, columns_;  ///< From the tile's first to the factor's end.
};

template <class T>
class RealigningLoader {
  static_assert(T::kTileRows == kRealignedSide && T::kSumColumns == kRealignedSide && T::kBlockDepth == kRealignedSide);

 public:
  static constexpr int kWarps = kWarpgroupWarps;
  static constexpr int kCopiers = kWarps - 1;  ///< Each warp arrives, and none issues TMA.
  static constexpr int kRegisters = 136;

  struct Storage {
    static constexpr int kBytes = kRawBytes;
    static constexpr int kAlignment = 16;
    uint32_t address;

    TREADLE_DEVICE void initialize() const {}
    TREADLE_DEVICE uint32_t raw(uint32_t block, int factor) const {
      return address + (block % kRawSlots * 2 + factor) * kRealignedSide * kRawRowBytes;
    }
  };

  TREADLE_DEVICE RealigningLoader(const RealignParams& params, int, Storage storage)
      : p_(params.unaligned), storage_(storage) {}

  static TREADLE_DEVICE void prefetch_maps(const HopperParams&) {}

  /// A warp shifts only the rows that it copied, so the warps need no barrier.
  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    const UnalignedRows<T::kMajorA> a(p_.factors[0], work, work.row, work.row_end);
    const UnalignedRows<T::kMajorB> b(p_.factors[1], work, work.column, work.column_end);
    constexpr int kAhead = kRawSlots - 1;
#pragma unroll 1
    for (int block = -kAhead; block < work.blocks; ++block) {
      if (block + kAhead < work.blocks) {
        a.fetch(storage_.raw(block + kAhead, 0), block + kAhead);
        b.fetch(storage_.raw(block + kAhead, 1), block + kAhead);
      }
      ptx::copy_async_commit();
      if (block < 0) continue;
      const Stage stage = ring.pipeline.acquire();
      ptx::copy_async_wait<kAhead>();
      ptx::sync_warp();
      a.realign(storage_.raw(block, 0), ring.a[stage]);
      b.realign(storage_.raw(block, 1), ring.b[stage]);
      hand_over(stage);
    }
  }

 private:
  const UnalignedParams& p_;
  Storage storage_;
};

struct RealignedForm : MatrixForm {
  using Params = RealignParams;
  template <class T>
  using Loader = RealigningLoader<T>;
};

}  // namespace treadle::kernels::matmul
