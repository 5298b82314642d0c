// What the depthwise engines share: the strips of kernels/convolution/depthwise, and the sums over them.
#pragma once

#include "convolution/depthwise/params.h"
#include "engines/map/mapping.h"
#include "engines/matmul/problem.h"
#include "graph/anchors/convolution.h"

namespace treadle::depthwise {

using namespace kernels::depthwise;  // NOLINT(google-build-using-namespace): the two sides of one interface.
using kernels::Divisor;
using products::Binder;

/// How the windows of a pass lie on its source along one spatial axis.
OuterAxis axis_of(const Convolution& convolution, int axis);
void find_outer_axes(const Convolution& convolution, WindowParams& windows);
/// Whether an outer axis has positions that some taps do not meet.
bool divides(const WindowParams& windows);

/// How a thread reads images, which are all (N, C, spatial...).
struct Strips {
  /// The first image decides whether vectors lie along rows or channels. They are as long as all the images allow.
  Strips(const std::vector<View>& images, int most_channels, int most_columns);

  /// The members that every kernel's Config has.
  void configure(StructWriter& config) const;
  void bind(Binder& binder, ImageParams& params, const View& image) const;
  /// The lanes of a warp that take one cache line of channels.
  int channel_lanes() const;

  bool along_rows;
  int channels = 1, columns = 1;
  int outer_axes;
  int element_bytes;
};

inline constexpr int64_t kLargestCount = int64_t{1} << 30;

/// Whether the stride along a row fits the kernels' integers.
inline bool has_short_rows(const View& image) {
  return image.dims.back() == 1 || bytes_of(image.dtype, image.strides.back()) <= kLargestCount;
}

/// A copy in scratch memory, with its axes in `order`.
View copy_of(const View& view, const AxisList& order, map::Launches& launches, const Target& target);

/// `image`, or a copy of it if only one of it and `model` has contiguous rows.
View laid_out_like(const View& image, const View& model, map::Launches& launches, const Target& target);

/// One candidate, which takes as long as moving the images and `other_bytes`, or as doing `products`.
Offer offer_of(map::Launches launches, const Strips& strips, const std::vector<View>& images, int64_t other_bytes,
               double products, const Target& target);

/// (slice, channel, sum), with the channels contiguous.
View allocate_slices(map::Launches& launches, int64_t slices, int64_t channels, int64_t sums);
/// Adds up the slices' sums from `first` on. They are anchor 0 of `tail`, whose first axis is the channels.
KernelCall adding_slices(const View& sums, Expression tail, int64_t first);

/// Sums over the strips of each channel: a kernel leaves those of slices, and further launches add them up.
class SlicedSums {
 public:
  /// Each of `parts` warps has some of a channel's `sums`.
  SlicedSums(const Strips& strips, const Dims& image, int positions, int64_t sums, int64_t parts,
             map::Launches& launches, const Target& target);

  Launch launch() const;
  void bind(Binder& binder, SliceParams& params) const;
  KernelCall finishing_call(const Expression& tail, int64_t first) const { return adding_slices(sums_, tail, first); }

 private:
  SliceParams params_{};
  View sums_;
};

}  // namespace treadle::depthwise
