// Fills stages by cp.async. Rows may start anywhere: the aligned pieces around each are copied, and then shifted where
// they lie.
#pragma once

#include "matmul/small/shares.cuh"
#include "ptx/convert.cuh"

namespace treadle::kernels::matmul::small {

/// One factor of one tile. A thread has the same piece of rows that are a multiple of 8 apart, so they all have the
/// same shift. kIsTidy says that the factor is K-major and aligned, as one whose elements do not have 16 bits must be.
template <class Element, bool kIsTidy>
class Rows {
 public:
  Rows() = default;

  TREADLE_DEVICE Rows(const FactorParams* params, int64_t batch_offset, int first_line, int lines, int first_depth)
      : p_(params), lines_(lines) {
    const FactorParams& p = *params;
    const uint32_t row = (is_k_major() ? first_line : first_depth) + own_row();
    const auto* in_first_row = byte_of<Element>(p.data, batch_offset + (is_k_major() ? first_depth : first_line));
    const uint8_t* start = in_first_row + uint64_t{row} * p.row_bytes;
    shift_ = kIsTidy ? 0 : reinterpret_cast<uint64_t>(start) % kPieceBytes;
    next_ = start - shift_ + own_piece() * kPieceBytes;
    own_ = pinned(p.stage_offset + (ptx::thread_index() + own_row()) * kPieceBytes);
    // The lanes of a row take turns at the piece beyond it.
    last_ = pinned(own_ + own_piece() * (p.pass_pitch - kPieceBytes) + row_span());
    to_last_ = pinned(own_piece() * (p.pass_bytes - kPieceBytes) + row_span());
  }

  /// The next block, which goes to `stage`, and any after it have `depth` depths. Zeros make up a last step.
  TREADLE_DEVICE void resize(uint32_t stage, int depth) {
    const int bytes = shift_ + bytes_of<Element>(is_k_major() ? depth : lines_);
    end_ = p_->stage_offset + (is_k_major() ? lines_ : depth) * p_->pitch;
    own_bytes_ = min(max(bytes - own_piece() * kPieceBytes, 0), int{kPieceBytes});
    last_bytes_ = max(bytes - row_span(), 0);
    const uint32_t zeros = is_k_major() ? 0 : (-depth & (kPlainStep - 1)) * p_->pitch;
#pragma unroll 1
    for (uint32_t byte = ptx::thread_index() * kPieceBytes; byte < zeros; byte += kBlockThreads * kPieceBytes)
      ptx::store_shared(stage + end_ + byte, Words{});
  }

  /// `copy(to, from, bytes)` does not read `from` if there are no bytes.
  template <class Copy>
  TREADLE_DEVICE void fetch(uint32_t stage, Copy copy) {
    const uint8_t* from = next_;
#pragma unroll 1
    for (uint32_t to = stage + own_; to < stage + end_; to += p_->pass_pitch, from += p_->pass_bytes)
      copy(to, from, own_bytes_);
    if (!is_aligned() && last_ < end_) copy(stage + last_, next_ + to_last_, last_bytes_);
    next_ += p_->block_bytes;
  }

  /// Unless rows are longer than a warp's copy, a warp shifts only those that it copied and need not wait for the
  /// others.
  TREADLE_DEVICE void align(uint32_t stage, int depth) const {
    if (is_aligned()) return;
    const uint32_t bytes = (is_k_major() ? lines_ : depth) * p_->pitch, end = stage + p_->stage_offset + bytes;
    const bool is_long = row_span() > kWarpThreads * kPieceBytes;
    if (is_long) ptx::sync_block();
#pragma unroll 1
    for (uint32_t passed = 0; passed < bytes; passed += p_->pass_pitch) {
      const uint32_t address = stage + own_ + passed;
      const Words low = ptx::load_shared<Words>(address), high = ptx::load_shared<Words>(address + kPieceBytes);
      const Words piece = shifted(low, high);
      if (is_long) ptx::sync_block();
      ptx::sync_warp();
      if (address < end) ptx::store_shared(address, piece);
    }
  }

  /// Where a line of a K-major factor lies in a stage. Those beyond the tile repeat the last, and their sums are
  /// dropped.
  TREADLE_DEVICE uint32_t line_offset(int line, int byte) const {
    return pinned(p_->stage_offset + min(line, lines_ - 1) * p_->pitch + byte);
  }

  /// The same for this lane's row of a fragment.
  TREADLE_DEVICE uint32_t fragment_offset(int line, Quarter quarter) const {
    const int row = ptx::lane_index() % 8, first_line = line + 8 * quarter.line_half;
    const int inner_line = min(first_line, lines_ - 1) & -8;
    return pinned(p_->stage_offset +
                  (is_k_major() ? min(first_line + row, lines_ - 1) * p_->pitch + quarter.depth_half * kPieceBytes
                                : (8 * quarter.depth_half + row) * p_->pitch + bytes_of<Element>(inner_line)));
  }

  /// `first` is a stage plus one of those offsets, `depth` that of a step, and `later` a constant within the step.
  TREADLE_DEVICE uint32_t address(uint32_t first, int depth, int later = 0) const {
    return first + (kIsTidy ? uint32_t(depth) * kBits<Element> / 8 : depth * p_->depth_pitch) +
           later * kBits<Element> / 8;
  }

  TREADLE_DEVICE mma::Fragment fragment(uint32_t first, int depth, int later = 0) const {
    mma::Fragment fragment;
    if (is_k_major())
      ptx::load_matrices(fragment.registers, address(first, depth, later));
    else
      ptx::load_matrices_transposed(fragment.registers, address(first, depth, later));
    return fragment;
  }

 private:
  using Words = Vec<uint32_t, 4>;

  TREADLE_DEVICE bool is_k_major() const { return kIsTidy || p_->is_k_major; }
  TREADLE_DEVICE bool is_aligned() const { return kIsTidy || p_->is_aligned; }
  TREADLE_DEVICE int row_span() const { return p_->pitch - kPieceBytes; }
  TREADLE_DEVICE int own_row() const { return ptx::thread_index() >> p_->log_row_pieces; }
  TREADLE_DEVICE int own_piece() const { return ptx::thread_index() & ((1 << p_->log_row_pieces) - 1); }

  TREADLE_DEVICE Words shifted(const Words& low, const Words& high) const {
    const auto word = [&](int i) { return i < 4 ? low[i] : high[i - 4]; };
    const auto by_8 = make_vec<6>([&](int i) { return shift_ & 8 ? word(i + 2) : word(i); });
    const auto by_4 = make_vec<5>([&](int i) { return shift_ & 4 ? by_8[i + 1] : by_8[i]; });
    return make_vec<4>([&](int i) { return ptx::prmt(by_4[i], by_4[i + 1], shift_ & 2 ? 0x5432 : 0x3210); });
  }

  const FactorParams* p_;
  int lines_, shift_;
  const uint8_t* next_;
  uint32_t own_, last_, end_ = 0;  ///< In a stage.
  uint32_t to_last_;
  int own_bytes_ = 0, last_bytes_ = 0;
};

template <class Config>
class CopyFeed {
  static constexpr int kProducts = Config::kProducts;
  static constexpr bool kIsTidy = kBits<typename Config::ElementB> < 16;

 public:
  Rows<typename Config::ElementA, kIsTidy> a;
  Rows<typename Config::ElementB, kIsTidy> b[kProducts];

  TREADLE_DEVICE CopyFeed(const TileParams& p, const Factors<kProducts>& factors, const RareParams& rare,
                          const Tile& tile)
      : p_(p) {
    int64_t offsets[1 + kProducts] = {};
    if (tile.batch > 0) {
#pragma unroll
      for (int side = 0; side <= kProducts; ++side) offsets[side] = batch_offset(rare.batches[side], tile.batch);
    }
    a = {&factors.a, offsets[0], tile.row, tile.rows, tile.depth};
#pragma unroll
    for (int i = 0; i < kProducts; ++i) b[i] = {&factors.b[i], offsets[1 + i], tile.column, tile.columns, tile.depth};
  }

  /// Starts the next block, which has `depth` depths, or none.
  TREADLE_DEVICE void fetch(uint32_t stage, int depth, bool is_first) {
    if (depth > 0) {
      if (is_first || depth < p_.block_depth) for_each_factor([&](auto& rows) { rows.resize(stage, depth); });
      const auto fetch_all = [&](auto copy) { for_each_factor([&](auto& rows) { rows.fetch(stage, copy); }); };
      if (p_.bypasses_l1)
        fetch_all([](auto... arguments) { ptx::copy_async<kPieceBytes>(arguments...); });
      else
        fetch_all([](auto... arguments) { ptx::copy_async_cached(arguments...); });
    }
    ptx::copy_async_commit();
  }

  /// The oldest block is ready once the whole block of threads has called this. Waiting for more does no harm.
  TREADLE_DEVICE void await(uint32_t stage, int depth) {
    if (p_.blocks_ahead >= kMostStages - 1)
      ptx::copy_async_wait<kMostStages - 2>();
    else if (p_.blocks_ahead >= 3)
      ptx::copy_async_wait<2>();
    else if (p_.blocks_ahead == 2)
      ptx::copy_async_wait<1>();
    else
      ptx::copy_async_wait<0>();
    ptx::sync_warp();
    for_each_factor([&](auto& rows) { rows.align(stage, depth); });
  }

 private:
  template <class Visit>
  TREADLE_DEVICE void for_each_factor(Visit visit) {
    visit(a);
#pragma unroll
    for (auto& rows : b) visit(rows);
  }

  const TileParams& p_;
};

}  // namespace treadle::kernels::matmul::small
