// Sums over the pixels of each channel. A warp keeps those of one slice of the strips in registers, and a later kernel
// adds up the slices, so the order is fixed.
#pragma once

#include "convolution/depthwise/rows.cuh"

namespace treadle::kernels::depthwise {

/// Config::kChannelLanes neighbouring lanes have different channels, and the others different strips.
template <class Config>
class Slice {
 public:
  TREADLE_DEVICE explicit Slice(const SliceParams& params) : p_(params) {
    const int warp = ptx::block_index() * (kThreads / kWarpThreads) + warp_index();
    slice_ = warp;
    part = take_digit(slice_, p_.parts);
    channel =
        (take_digit(slice_, p_.channel_groups) * kChannelLanes + ptx::lane_index() % kChannelLanes) * Config::kChannels;
    has_work = warp < p_.warps && channel < p_.channels;
  }

  template <class Visit>
  TREADLE_DEVICE void for_each_strip(const OuterAxis* outer, Visit visit) const {
    if (!has_work) return;
    const int first = slice_ * p_.slice_strips, end = min(first + p_.slice_strips, p_.strips);
#pragma unroll 1
    for (int number = first + ptx::lane_index() / kChannelLanes; number < end; number += kWarpThreads / kChannelLanes) {
      Strip strip{number, channel};
      strip.number = take_digit(strip.sample, p_.row_strips);
#pragma unroll
      for (int axis = 0; axis < Config::kOuterAxes; ++axis)
        strip.outer[axis] = take_digit(strip.sample, outer[axis].positions);
      visit(strip);
    }
  }

  /// The whole warp calls it. The first `count` of `sums` are those from number `first` on.
  template <int kSums>
  TREADLE_DEVICE void finish(Channels<Config> (&sums)[kSums], int first, int count) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
#pragma unroll
      for (int distance = kChannelLanes; distance < kWarpThreads; distance *= 2)
        sums[i] =
            make_vec<Config::kChannels>([&](int j) { return sums[i][j] + ptx::shuffle_xor(sums[i][j], distance); });
      if (has_work && i < count && ptx::lane_index() < kChannelLanes)
        store_vector(p_.sums, (int64_t{slice_} * p_.sum_count + first + i) * p_.channels + channel, sums[i]);
    }
  }

  int part, channel;
  bool has_work;

 private:
  static constexpr int kChannelLanes = Config::kChannelLanes;

  const SliceParams& p_;
  int slice_;
};

}  // namespace treadle::kernels::depthwise
