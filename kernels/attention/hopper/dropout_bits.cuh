// Which of a thread's scores dropout keeps, in a step of the backward kernel. The bits are few, so they can be drawn
// well before the scores exist.
#pragma once

#include "attention/hopper/scores.cuh"

namespace treadle::kernels::attention::hopper {

template <int kQueries>
class DropoutBits {
  static constexpr int kPatches = kQueries / kPatchColumns;
  static constexpr int kPatchesPerWord = 32 / Patch::kCount;

 public:
  DropoutBits() = default;

  /// The thread needs half of two cells in each patch. The thread with the neighbouring keys needs their other halves.
  TREADLE_DEVICE DropoutBits(const Dropout& dropout, const Scalars& scalars, int batch, int head, int first_query,
                             int first_key) {
    constexpr uint32_t kEvenKeys = 0x55555555;
    const int key = first_key + Accumulator<kQueries>::row(0), odd = key % 2;
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int query = first_query + patch * kPatchColumns + lane_column() + odd;
      words_[patch / kPatchesPerWord] |= dropout.cell(scalars, batch, head, query, key) << shift_of(patch);
    }
#pragma unroll
    for (uint32_t& own : words_) {
      const uint32_t other = ptx::shuffle_xor(own, kLanesPerRow);
      own = odd ? (own & ~kEvenKeys) | (other >> 1 & kEvenKeys) : (own & kEvenKeys) | (other << 1 & ~kEvenKeys);
    }
  }

  /// For PatchPoints::keeps.
  TREADLE_DEVICE uint32_t of_patch(int patch) const { return words_[patch / kPatchesPerWord] >> shift_of(patch); }

  /// Keeps the compiler from putting off the work until the bits are needed.
  TREADLE_DEVICE void pin() {
#pragma unroll
    for (uint32_t& word : words_) ptx::pin(word);
  }

 private:
  static TREADLE_DEVICE constexpr int shift_of(int patch) { return patch % kPatchesPerWord * Patch::kCount; }

  uint32_t words_[ceil_div(kPatches, kPatchesPerWord)] = {};
};

}  // namespace treadle::kernels::attention::hopper
