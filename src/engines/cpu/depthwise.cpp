// Depthwise convolutions of channels-last tensors on the CPU. Vectors run along the channels, which do not mix.
#include "engines/cpu/convolution.h"
#include "engines/cpu/elements.h"
#include "engines/cpu/walker.h"
#include "engines/cpu/windows.h"
#include "support/parallel.h"

namespace treadle {
namespace cpu {
namespace {

using Pass = Convolution::Pass;

constexpr int64_t kFewestChannels = 8, kMostChannels = 256;
constexpr int64_t kPixels = 64;  ///< At a time.
constexpr int64_t kParts = 16;   ///< Fixed, so that the order of a sum does not depend on the number of threads.
constexpr int64_t kLargestImagePart = 1 << 20;

int64_t pixels_of(const Dims& dims) { return volume(dims) / dims[1]; }

/// So many runs of the pixels each give a weight gradient of their own.
int64_t parts_of(const ConvolutionGeometry& geometry) {
  return std::min(kParts, ceil_div(pixels_of(geometry.result), kPixels));
}

/// A filter has its channels on its first axis.
AxisList taps_then_channels(int rank) {
  AxisList order = channels_last_order(rank);
  std::swap(order.front(), order.back());
  return order;
}

/// Works on some of the channels. The scratch memory holds the filter, or the parts of its gradient, a tap to a row.
template <class T>
class Worker {
 public:
  Worker(const Convolution& anchor, const Expression& epilogue, const Addresses& addresses)
      : anchor_(anchor),
        geometry_(anchor.geometry),
        addresses_(addresses),
        pitch_(geometry_.groups),
        scratch_(reinterpret_cast<T*>(addresses[Address{}])),
        epilogue_(epilogue, addresses) {}

  void take(Interval channels) {
    first_ = channels.begin;
    width_ = channels.size();
  }

  void forward(int64_t block) {
    const Interval pixels = Interval{0, pixels_of(geometry_.result)}.part(block * kPixels, kPixels);
    sums_.assign(pixels.size() * width_, T{});
    Windows(geometry_, anchor_.a.strides).for_each_tap(pixels, [&](int64_t tap, int64_t pixel, int64_t offset) {
      add_products(channels_at(anchor_.a, offset), weights(tap), &sums_[pixel * width_]);
    });
    finish(pixels);
  }

  void data_gradient(int64_t sample) {
    Dims dims = geometry_.image;
    dims[0] = 1;
    dims[1] = width_;
    Dims strides = packed_strides(dims, channels_last_order(rank_of(dims)));
    strides[0] = 0;
    Windows windows(geometry_, strides);
    sums_.assign(volume(dims), T{});
    const int64_t each = volume(spatial_dims(geometry_.result));
    for_each_block_of_gradients({sample * each, (sample + 1) * each}, [&](Interval pixels) {
      windows.for_each_tap(pixels, [&](int64_t tap, int64_t pixel, int64_t offset) {
        add_products(&gradients_[pixel * width_], weights(tap), &sums_[offset]);
      });
    });
    finish({sample * pixels_of(dims), (sample + 1) * pixels_of(dims)});
  }

  void weight_gradient(int64_t part) {
    Windows windows(geometry_, anchor_.b.strides);
    const int64_t all = pixels_of(geometry_.result), parts = parts_of(geometry_), taps = geometry_.taps();
    for (int64_t tap = 0; tap < taps; ++tap) std::fill_n(weights(part * taps + tap), width_, T{});
    for_each_block_of_gradients({all * part / parts, all * (part + 1) / parts}, [&](Interval pixels) {
      windows.for_each_tap(pixels, [&](int64_t tap, int64_t pixel, int64_t offset) {
        add_products(&gradients_[pixel * width_], channels_at(anchor_.b, offset), weights(part * taps + tap));
      });
    });
  }

  void add_parts(int64_t tap) {
    sums_.assign(width_, T{});
    for (int64_t part = 0; part < parts_of(geometry_); ++part) {
      const T* other = weights(part * geometry_.taps() + tap);
      for (int64_t i = 0; i < width_; ++i) sums_[i] += other[i];
    }
    finish({tap, tap + 1});
  }

 private:
  T* weights(int64_t row) const { return scratch_ + row * pitch_ + first_; }

  /// Valid until the next call.
  const T* channels_at(const View& view, int64_t offset) {
    const std::byte* base = addresses_[view.address()];
    if (view.dtype == anchor_.sum_dtype) return reinterpret_cast<const T*>(base) + offset + first_;
    read_factor(view.dtype, base, offset + first_, 1, width_, widened_.data());
    return widened_.data();
  }

  void add_products(const T* a, const T* b, T* __restrict sums) const {
    for (int64_t i = 0, width = width_; i < width; ++i) sums[i] += times(a[i], b[i]);
  }

  template <class Visit>
  void for_each_block_of_gradients(Interval all, Visit visit) {
    Windows results = Windows::of_pixels(anchor_.a);
    gradients_.resize(kPixels * width_);
    for (int64_t first = all.begin; first < all.end; first += kPixels) {
      const Interval pixels = all.part(first, kPixels);
      results.for_each_tap(pixels, [&](int64_t /*tap*/, int64_t pixel, int64_t offset) {
        std::copy_n(channels_at(anchor_.a, offset), width_, &gradients_[pixel * width_]);
      });
      visit(pixels);
    }
  }

  void finish(Interval rows) {
    const int64_t together = width_ == pitch_ ? rows.size() : 1;
    for (int64_t row = 0; row < rows.size(); row += together)
      epilogue_.evaluate((rows.begin + row) * pitch_ + first_, together * width_, &sums_[row * width_]);
  }

  const Convolution& anchor_;
  const ConvolutionGeometry& geometry_;
  const Addresses& addresses_;
  const int64_t pitch_;
  T* const scratch_;
  Walker epilogue_;
  int64_t first_ = 0, width_ = 0;
  std::array<T, kMostChannels> widened_{};
  Aligned<T> gradients_, sums_;
};

template <class T>
void run(const Convolution& anchor, const Expression& epilogue, const Addresses& addresses) {
  const ConvolutionGeometry& geometry = anchor.geometry;
  const auto for_each_task = [&](int64_t count, int64_t width, void (Worker<T>::*work)(int64_t)) {
    const int64_t blocks = ceil_div(geometry.groups, width);
    parallel_for(count * blocks, 1, [&](int64_t begin, int64_t end) {
      Worker<T> worker(anchor, epilogue, addresses);
      for (int64_t task = begin; task < end; ++task) {
        worker.take(Interval{0, geometry.groups}.part(task % blocks * width, width));
        (worker.*work)(task / blocks);
      }
    });
  };
  if (anchor.pass == Pass::kForward) {
    for_each_task(ceil_div(pixels_of(geometry.result), kPixels), kMostChannels, &Worker<T>::forward);
  } else if (anchor.pass == Pass::kDataGradient) {
    const int64_t fitting = kLargestImagePart / volume(spatial_dims(geometry.image));
    const int64_t shared_out = ceil_div(geometry.groups, ceil_div<int64_t>(thread_count(), geometry.image[0]));
    const int64_t vectors = std::min({fitting, shared_out, kMostChannels}) / kFewestChannels;
    for_each_task(geometry.image[0], std::max<int64_t>(vectors, 1) * kFewestChannels, &Worker<T>::data_gradient);
  } else {
    for_each_task(parts_of(geometry), kMostChannels, &Worker<T>::weight_gradient);
    for_each_task(geometry.taps(), kMostChannels, &Worker<T>::add_parts);
  }
}

Offer offer(const Step& step, const Target& /*target*/) {
  const auto* anchor = step.anchor<Convolution>();
  if (anchor == nullptr || !anchor->geometry.is_depthwise()) return {};
  if (!step.is_pointwise_after_anchor()) return decline("it takes a pointwise epilogue only");
  const bool sums_pixels = anchor->pass == Pass::kWeightGradient;
  if (anchor->geometry.groups < kFewestChannels || anchor->a.strides[1] != 1 ||
      (sums_pixels && anchor->b.strides[1] != 1)) {
    return decline("it takes {} or more adjacent channels", kFewestChannels);
  }
  const int rank = rank_of(anchor->geometry.image);
  return offer_of(step, {.run = with_sum_type(anchor->sum_dtype, []<class T>(T) { return &run<T>; }),
                         .filter_order = taps_then_channels(rank),
                         .image_order = channels_last_order(rank),
                         .gradient_parts = parts_of(anchor->geometry)});
}

}  // namespace
}  // namespace cpu

extern const Engine kCpuDepthwise{"cpu_depthwise", Engine::Family::kCpu, cpu::offer};

}  // namespace treadle
