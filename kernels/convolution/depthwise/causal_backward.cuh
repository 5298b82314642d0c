// All the gradients of causal_conv1d in one pass over memory. A strip works out the gradient before the activation for
// itself and for the few positions after it, which its own data gradient needs.
#pragma once

#include "convolution/depthwise/slices.cuh"

namespace treadle::kernels::depthwise {

/// Config, beside the strips' shape: kTaps, kHasSilu, and the types X, Dy, Dx, Filter and Bias (or void).
template <class Config>
class CausalBackward {
 public:
  using Params = CausalBackwardParams;
  static constexpr int kThreads = depthwise::kThreads, kBlocksPerSm = 3;

  static TREADLE_DEVICE void run(const Params& p) {
    const Slice<Config> slice(p.slices);
    ptx::launch_dependents();
    ptx::wait_for_prior_grid();
    const int channel = slice.has_work ? slice.channel : 0;
    Values weights[kTaps], bias{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      weights[tap] =
          of_channels<typename Config::Filter>(p.filter, tap * p.filter_tap_stride, channel, p.filter_channel_stride);
    if constexpr (!kIsSame<typename Config::Bias, void>)
      bias = of_channels<typename Config::Bias>(p.bias, 0, channel, p.bias_stride);

    Values sums[kTaps + 1] = {};
    slice.for_each_strip(nullptr, [&](const Strip& strip) { run_strip(p, strip, weights, bias, sums); });
    slice.finish(sums, 0, kTaps + 1);
  }

 private:
  using Values = Channels<Config>;
  using Dx = typename Config::Dx;
  static constexpr int kTaps = Config::kTaps, kPositions = Config::kPositions;
  static constexpr int kReach = kPositions + kTaps - 1;
  static constexpr int kLead = round_up(kTaps - 1, Config::kColumns);  ///< Columns of x before the strip.

  template <class Element>
  static TREADLE_DEVICE Values of_channels(const void* data, int64_t offset, int first, int64_t stride) {
    return cast<float>(
        make_vec<Config::kChannels>([&](int i) { return load_element<Element>(data, offset + (first + i) * stride); }));
  }

  static TREADLE_DEVICE float silu_slope(float z) {
    const float gate = function::Sigmoid{}(z);
    return gate * (1 + z * (1 - gate));
  }

  static TREADLE_DEVICE void run_strip(const Params& p, const Strip& strip, const Values (&weights)[kTaps],
                                       const Values& bias, Values (&sums)[kTaps + 1]) {
    constexpr int kFirst = kLead - (kTaps - 1);
    const int first = strip.number * kPositions;
    const Row<Config, typename Config::X, Window<Config::kHasSilu ? kReach : kPositions, kTaps, kFirst>> x(
        p.x, strip.plane_in(p.x), first - kLead);
    const Row<Config, typename Config::Dy, Window<kReach>> dy(p.dy, strip.plane_in(p.dy), first);
    Values dx[kPositions] = {};
#pragma unroll
    for (int position = 0; position < kReach; ++position) {
      if (first + position / Config::kColumns * Config::kColumns >= p.x.width) continue;
      Values dz = dy[position];
      if constexpr (Config::kHasSilu) {
        Values z = bias;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) add_product(z, x[kFirst + position + tap], weights[tap]);
        dz = make_vec<Config::kChannels>([&](int i) { return dz[i] * silu_slope(z[i]); });
      }
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int met = position + tap - (kTaps - 1);
        if (met >= 0 && met < kPositions) add_product(dx[met], dz, weights[tap]);
        if (position < kPositions) add_product(sums[tap], dz, x[kFirst + position + tap]);
      }
      if (position < kPositions) sums[kTaps] = apply<function::Add>(sums[kTaps], dz);
    }
    store(p.dx, strip.plane_in(p.dx), first, dx);
  }

  static TREADLE_DEVICE void store(const ImageParams& image, int64_t row, int first,
                                   const Values (&values)[kPositions]) {
#pragma unroll
    for (int column = 0; column < kPositions; column += Config::kColumns) {
      const auto piece = make_vec<Config::kChannels * Config::kColumns>(
          [&](int i) { return values[column + i / Config::kChannels][i % Config::kChannels]; });
      if (first + column < image.width)
        store_vector(address_in<Config, Dx>(image, row, first + column), 0, cast<Dx>(piece));
    }
  }
};

}  // namespace treadle::kernels::depthwise
