// Which keys a query sees. The host and every kernel share this arithmetic.
#pragma once

#include "types.h"

namespace treadle::kernels::attention {

/// The longest sequence. Sums of a few lengths and bounds then fit an int.
inline constexpr int kMaxLength = 1 << 28;
/// A block mask has one bit for each square of this many queries and keys.
inline constexpr int kMaskBlock = 128;

/// The sides of a block map's blocks are multiples of this.
inline constexpr int kSmallestBlock = 64;

enum class BlockKind : uint8_t {
  kEmpty,    ///< Not computed.
  kPartial,  ///< The mask function and the intervals apply.
  kFull,     ///< They do not.
};

TREADLE_HOST_DEVICE constexpr BlockKind block_kind(int entry) { return BlockKind(min(entry, int(BlockKind::kFull))); }

struct Range {
  int begin, end;

  TREADLE_HOST_DEVICE int size() const { return max(end - begin, 0); }
  TREADLE_HOST_DEVICE bool contains(int index) const { return index >= begin && index < end; }
};

/// In one sequence, query i sees the keys that exist from i + first up to, but not including, i + past.
struct Visibility {
  int queries, keys;
  int first, past;

  /// The keys that any of these queries sees.
  TREADLE_HOST_DEVICE Range keys_of(Range some) const {
    return {max(some.begin + first, 0), min(min(some.end, queries) - 1 + past, keys)};
  }
  /// The keys that all of them see, leaving aside the queries that do not exist.
  TREADLE_HOST_DEVICE Range keys_of_all(Range some) const {
    return {max(min(some.end, queries) - 1 + first, 0), min(some.begin + past, keys)};
  }
  /// The same band, seen from the keys.
  TREADLE_HOST_DEVICE Visibility transposed() const { return {keys, queries, 1 - past, 1 - first}; }
};

struct Band {
  static constexpr int kUnbounded = 2 * kMaxLength;

  int left = kUnbounded;   ///< Keys up to the diagonal, that included.
  int right = kUnbounded;  ///< Keys after the diagonal.
  bool is_bottom_right = false;

  TREADLE_HOST_DEVICE Visibility over(int queries, int keys) const {
    const int diagonal = is_bottom_right ? keys - queries : 0;
    return {queries, keys, diagonal - left + 1, diagonal + right + 1};
  }
};

/// Numbers that may be known only on the device.
struct Scalars {
  float score_scale;
  float kept_scale;    ///< Multiplies the probabilities after the softmax.
  float output_scale;  ///< Multiplies O last, after its amax is taken.
  int64_t seed, offset;
  /// Only where the backward pass rounds its probabilities and their gradients to fp8.
  float probability_scale, gradient_scale;
};

}  // namespace treadle::kernels::attention
