// The weight gradient of a depthwise convolution. The warps that have the other taps of the same strips are neighbours,
// so they share their rows in L1.
#pragma once

#include "convolution/depthwise/slices.cuh"

namespace treadle::kernels::depthwise {

template <class Config>
struct WeightGradient {
  using Params = WeightGradientParams;
  using StripWindow = typename Config::Window;
  static constexpr int kThreads = depthwise::kThreads, kBlocksPerSm = 3;
  static constexpr int kPositions = StripWindow::kPositions, kTaps = StripWindow::kTaps;

  static TREADLE_DEVICE void run(const Params& p) {
    const WindowParams& windows = p.windows;
    const Slice<Config> slice(p.slices);
    const int tap_row = slice.part / windows.chunks, chunk = slice.part % windows.chunks;
    const int taps[] = {tap_row % windows.outer[0].taps, tap_row / windows.outer[0].taps};
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();

    Channels<Config> sums[kTaps] = {};
    slice.for_each_strip(windows.outer, [&](const Strip& strip) {
      int64_t image_row, row = strip.plane_in(p.gradient);
      if (!find_source_row<Config>(p.image, windows, strip, taps, image_row)) return;
#pragma unroll
      for (int axis = 0; axis < Config::kOuterAxes; ++axis) row += strip.outer[axis] * p.gradient.outer_strides[axis];
      const int first = strip.number * kPositions;
      const Row<Config, typename Config::Other, Window<kPositions>> gradient(p.gradient, row, first);
      const Row<Config, typename Config::Source, StripWindow> image(
          p.image, image_row, strip.number * StripWindow::kAdvance + windows.origin + chunk * windows.chunk_step);
      image.for_each_meeting([&](int position, int tap, const Channels<Config>& values) {
        if (first + position < p.gradient.width) add_product(sums[tap], values, gradient[position]);
      });
    });
    slice.finish(sums, tap_row * windows.row_taps + chunk * kTaps, windows.row_taps - chunk * kTaps);
  }
};

}  // namespace treadle::kernels::depthwise
