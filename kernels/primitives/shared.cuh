// Typed views of shared memory. A view is an address; its type gives kBytes and kAlignment.
#pragma once

#include "ptx/memory.cuh"

namespace treadle::kernels {

// Lays views out one after another. The offsets fold to constants. Take tiles first, so that nothing needs padding.
class SharedAllocator {
 public:
  template <class View>
  TREADLE_DEVICE View take() {
    const uint32_t offset = round_up<uint32_t>(used_, View::kAlignment);
    used_ = offset + View::kBytes;
    return View{ptx::shared_base() + offset};
  }

 private:
  uint32_t used_ = 0;
};

template <class T, int kCount>
struct SharedArray {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kAlignment = 16;

  uint32_t address;

  TREADLE_DEVICE uint32_t address_of(int index) const { return address + index * int(sizeof(T)); }
  TREADLE_DEVICE T load(int index) const { return ptx::load_shared<T>(address_of(index)); }
  TREADLE_DEVICE void store(int index, const T& value) const { ptx::store_shared(address_of(index), value); }
};

// One View for each stage of a pipeline.
template <class View, int kStages>
struct Staged {
  static constexpr int kAlignment = View::kAlignment;
  static constexpr int kStageBytes = (View::kBytes + kAlignment - 1) / kAlignment * kAlignment;
  static constexpr int kBytes = kStages * kStageBytes;

  uint32_t address;

  TREADLE_DEVICE View operator[](int stage) const { return View{address + stage * kStageBytes}; }
};

// The widest swizzle that divides a row. A width of 16 bytes is no swizzle.
TREADLE_HOST_DEVICE constexpr int widest_swizzle(int row_bytes) {
  return row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : row_bytes % 32 == 0 ? 32 : 16;
}

// A row-major matrix in the layout that TMA and wgmma share: cut into panels of kSwizzle bytes a row, each of which is
// one TMA box. Within a panel, the 16-byte chunks of a row are permuted so that a column spreads over all banks.
// kPanelRows exceeds kRows in a view of some rows of a taller tile.
template <class T, int kRows_, int kColumns_, int kSwizzle_ = widest_swizzle(kColumns_ * sizeof(T)),
          int kPanelRows = kRows_>
struct SharedTile {
  using Element = T;
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kSwizzle = kSwizzle_;
  static constexpr int kPanelColumns = kSwizzle / sizeof(T);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kPanelBytes = kPanelRows * kSwizzle;  // From one panel to the next.
  static constexpr int kBytes = kRows * kColumns * sizeof(T);
  static constexpr int kAlignment = 8 * kSwizzle;  // The period of the swizzle.
  static_assert(kSwizzle == 16 || kSwizzle == 32 || kSwizzle == 64 || kSwizzle == 128);
  static_assert(kColumns % kPanelColumns == 0, "a tile is a whole number of panels");
  static_assert(kPanelRows % 8 == 0, "each panel must start a period of the swizzle");

  uint32_t address;

  TREADLE_DEVICE uint32_t address_of(uint32_t row, uint32_t column) const {
    const uint32_t permutation = row / (128 / kSwizzle) % (kSwizzle / 16) * 16;
    const uint32_t byte_in_row = column % kPanelColumns * uint32_t(sizeof(T));
    return address + column / kPanelColumns * kPanelBytes + row * kSwizzle + (byte_in_row ^ permutation);
  }

  // `first` is a multiple of 8.
  template <int kCount>
  TREADLE_DEVICE SharedTile<T, kCount, kColumns, kSwizzle, kPanelRows> rows(int first) const {
    return {address + first * kSwizzle};
  }

  // `first` is a multiple of kPanelColumns.
  template <int kCount>
  TREADLE_DEVICE SharedTile<T, kRows, kCount, kSwizzle, kPanelRows> columns(uint32_t first) const {
    return {address + first / kPanelColumns * kPanelBytes};
  }
};

}  // namespace treadle::kernels
