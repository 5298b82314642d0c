// The forward pass and the data gradient of a depthwise convolution. A thread computes one strip, and slides its taps
// over each row of the source in registers. Strips that are neighbours along the outer axes share their rows in L1.
#pragma once

#include "convolution/depthwise/rows.cuh"
#include "map/runs.cuh"

namespace treadle::kernels::depthwise {

/// src/engines/convolution/depthwise.cpp writes Config. The body's axes are (sample, outer axes, column, channel), or
/// with kAlongRows (sample, channel, outer axes, column).
template <class Config, class Body>
class Correlation {
  using StripWindow = typename Config::Window;
  static constexpr int kPositions = StripWindow::kPositions, kTaps = StripWindow::kTaps;

 public:
  static constexpr int kThreads = depthwise::kThreads, kBlocksPerSm = Config::kBlocksPerSm;

  struct Params {
    CorrelationParams correlation;
    Operands<Body> operands;
  };

  static TREADLE_DEVICE void run(const Params& params) {
    const CorrelationParams& p = params.correlation;
    const int thread = ptx::block_index() * kThreads + ptx::thread_index();
    const Strip strip = strip_of(p, thread);
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    if (thread >= p.threads) return;

    Channels<Config> sums[kPositions] = {};
    for_each_source_row<Config>(p.source, p.windows, strip, [&](int64_t row, int tap_row) {
      add_row(p, strip, row, tap_row * p.windows.row_taps, sums);
    });

    Io io{{params.operands, points_of(p, strip)},
          make_vec<Points::kCount>([&](int i) { return sums[i / Config::kChannels][i % Config::kChannels]; })};
    Body::run(io);
  }

 private:
  using Points = map::Runs<Body::kRank, typename Config::Offset, Config::kWidth, Config::kRuns>;

  struct Io : map::RunIo<Body, Points> {
    Vec<float, Points::kCount> sums;

    template <int>
    TREADLE_DEVICE auto anchor() const {
      return sums;
    }
  };

  static TREADLE_DEVICE Strip strip_of(const CorrelationParams& p, int thread) {
    Strip strip{};
    const int innermost = take_digit(thread, p.innermost);
#pragma unroll
    for (int axis = 0; axis < Config::kOuterAxes; ++axis)
      strip.outer[axis] = take_digit(thread, p.windows.outer[axis].positions);
    const int group = take_digit(thread, p.channel_groups);
    strip.channel = Config::kAlongRows ? group : (group * p.innermost.value + innermost) * Config::kChannels;
    strip.number = Config::kAlongRows ? innermost : take_digit(thread, p.strips);
    strip.sample = thread;
    return strip;
  }

  static TREADLE_DEVICE void add_row(const CorrelationParams& p, const Strip& strip, int64_t row, int first_tap,
                                     Channels<Config> (&sums)[kPositions]) {
    const WindowParams& windows = p.windows;
#pragma unroll 1
    for (int chunk = 0; chunk < (Config::kHasChunks ? windows.chunks : 1); ++chunk) {
      const Row<Config, typename Config::Source, StripWindow> source(
          p.source, row, strip.number * StripWindow::kAdvance + windows.origin + chunk * windows.chunk_step);
      const int taps = Config::kHasChunks ? windows.row_taps - chunk * kTaps : kTaps;
      Channels<Config> weights[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int at = strip.channel * p.filter_channel_stride +
                       (first_tap + chunk * kTaps + min(tap, taps - 1)) * p.filter_tap_stride;
        weights[tap] = cast<float>(load_vector<typename Config::Other, Config::kChannels>(p.filter, at));
      }
      source.for_each_meeting([&](int position, int tap, const Channels<Config>& values) {
        if (tap < taps) add_product(sums[position], values, weights[tap]);
      });
    }
  }

  static TREADLE_DEVICE Points points_of(const CorrelationParams& p, const Strip& strip) {
    constexpr int kColumnAxis = Body::kRank - (Config::kAlongRows ? 1 : 2);
    constexpr int kRunColumns = kPositions / Config::kRuns;
    Points points;
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      auto& point = points.first[run];
      const int column = strip.number * kPositions + run * kRunColumns;
      point.inside = column < p.width;
      point.coordinates[0] = strip.sample;
      point.coordinates[Config::kAlongRows ? 1 : Body::kRank - 1] = strip.channel;
      point.coordinates[kColumnAxis] = min(column, p.width - kRunColumns);
#pragma unroll
      for (int axis = 0; axis < Config::kOuterAxes; ++axis)
        point.coordinates[kColumnAxis - 1 - axis] = strip.outer[axis];
    }
    return points;
  }
};

}  // namespace treadle::kernels::depthwise
