// Moves tokens between global memory and the tensor cores, with what every GPU from Ampere on has.
#pragma once

#include "attention/hopper/store.cuh"
#include "primitives/mma.cuh"

/// These kernels have products and copies of their own. Their schedules, masks, functions and softmax are Hopper's.
namespace treadle::kernels::attention::portable {

using namespace hopper;

/// As an offset it keeps an address on 16 bytes, which cp.async asks for even if it reads nothing.
inline constexpr int64_t kNoRow = -8;

/// Starts cp.async copies of a tile of 16-bit tokens. All kThreads threads of the block call it.
template <class Tile, int kThreads>
struct TokenCopy {
  Tile tile;
  const Tokens& tensor;
  int features;
  uint32_t thread = mma::fresh_thread_index();

  /// `offset_of(row)` is in elements, or kNoRow. Such rows, and the columns beyond the features, become zeros.
  template <class OffsetOf>
  TREADLE_DEVICE void from_rows(OffsetOf offset_of) const {
    constexpr int kOwnRows = Tile::kRows * kWarpThreads / kThreads;
    constexpr int kPassRows = kWarpThreads / kRowLanes;
    static_assert(kOwnRows <= kWarpThreads && kOwnRows % kPassRows == 0);
    const int first_row = thread / kWarpThreads * kOwnRows;
    const int64_t found = offset_of(first_row + thread % kOwnRows);  // Each row is looked up once.
#pragma unroll 1
    for (int first = 0; first < kOwnRows; first += kPassRows) {
      const int row = first + thread % kWarpThreads / kRowLanes;
      const int64_t offset = ptx::shuffle(found, row);
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int column = panel * Tile::kPanelColumns + own_column();
        ptx::copy_async<16>(tile.address_of(first_row + row, column), data() + offset + column,
                            offset != kNoRow && column < features ? 16 : 0);
      }
    }
  }

  /// The tokens from `first` on, of a sequence of `length` whose token 0 is at `start`.
  TREADLE_DEVICE void from_run(int64_t start, int first, int length) const {
    if (first + Tile::kRows > length || features < Tile::kColumns)
      return from_rows([&](int row) { return first + row < length ? start + (first + row) * stride() : kNoRow; });
    constexpr int kPassRows = kThreads / kRowLanes;
    const int row = thread / kRowLanes;
    const uint16_t* source = data() + start + (first + row) * stride() + own_column();
#pragma unroll
    for (int pass = 0; pass < Tile::kRows / kPassRows; ++pass, source += kPassRows * stride()) {
      const uint32_t place = tile.template rows<kPassRows>(pass * kPassRows).address_of(row, own_column());
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel)
        ptx::copy_async<16>(place + panel * Tile::kPanelBytes, source + panel * Tile::kPanelColumns);
    }
  }

 private:
  static constexpr int kRowLanes = Tile::kSwizzle / 16;

  TREADLE_DEVICE int own_column() const { return thread % kRowLanes * 8; }
  TREADLE_DEVICE const uint16_t* data() const { return static_cast<const uint16_t*>(tensor.data); }
  TREADLE_DEVICE int64_t stride() const { return tensor.token_stride; }
};

template <int kThreads, class Tile>
TREADLE_DEVICE TokenCopy<Tile, kThreads> copy_into(Tile tile, const Tokens& tensor, int features) {
  return {tile, tensor, features};
}

/// Lets what follows from a struct that is the same in all lanes live in uniform registers.
template <class Struct>
TREADLE_DEVICE Struct uniform_copy(const Struct& given) {
  const auto words = bit_cast<Vec<int, sizeof(Struct) / sizeof(int)>>(given);
  return bit_cast<Struct>(make_vec<words.kCount>([&](int i) { return uniform(words[i]); }));
}

TREADLE_DEVICE void wait_for_all_copies() {
  ptx::copy_async_wait<0>();
  ptx::sync_block();
}

/// Takes the place of Hopper's policy, which needs stmatrix. Neighbouring lanes swap a pair, after which each has four
/// neighbouring columns, and one instruction writes whole sectors.
template <class T>
struct VectorStore {
  using Element = T;

  template <int kColumns, class Locate>
  static TREADLE_DEVICE void store(const Tokens& tensor, int features, const Accumulator<kColumns>& values, StagingTile,
                                   Locate locate) {
    const auto rounded = to_operand<T>(values);
    const int lane = ptx::lane_index() % kLanesPerRow;
    const bool is_odd = lane % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const StoredRow row = locate(values.row(2 * half));
#pragma unroll
      for (int step = 0; step < rounded.kSteps; ++step) {
        const uint32_t left = rounded.steps[step][half], right = rounded.steps[step][2 + half];
        const uint32_t received = ptx::shuffle_xor(is_odd ? left : right, 1);
        const int column = 16 * step + (is_odd ? 8 : 0) + lane / 2 * 4;
        if (row.exists && column < features)
          store_vector(tensor.data, row.offset + column,
                       Vec<T, 4>{{is_odd ? received : left, is_odd ? right : received}});
      }
    }
  }
};

}  // namespace treadle::kernels::attention::portable
