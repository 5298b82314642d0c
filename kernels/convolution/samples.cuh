// The weight gradient of 1 x 1 windows on images whose pixels are contiguous. Each sample is a pair of K-major
// matrices, and the depth runs through one sample after another.
#pragma once

#include "convolution/pixels.cuh"
#include "matmul/hopper.cuh"

namespace treadle::kernels::convolution {

template <class T>
class SampleLoader : public ImageLoader<T> {
 public:
  using ImageLoader<T>::ImageLoader;

  TREADLE_DEVICE void load(Ring<T>& ring, const Work& work, int) const {
    T::for_each_pair([&](int plane_of_a, int plane_of_b) { load_planes(ring, work, plane_of_a, plane_of_b); });
  }

 private:
  TREADLE_DEVICE void load_planes(Ring<T>& ring, const Work& work, int plane_of_a, int plane_of_b) const {
    const WindowParams& p = this->windows();
    int sample = work.first_depth >> kDepthBoxBits;
    int box = take_digit(sample, p.boxes[0].boxes);
    Work first = work;
    first.batch = work.batch * p.samples + (work.blocks > 0 ? sample : 0);
    auto gradient = this->source_of(0, first, plane_of_a), image = this->source_of(1, first, plane_of_b);
#pragma unroll 1
    for (int block = 0; block < work.blocks; ++block) {
      const Stage stage = ring.pipeline.acquire();
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect_bytes(stage.full, (gradient.lines + image.lines) * matmul::kDepthBytes);
        this->template copy<T::kMajorA>(ring.a[stage], gradient, box << kDepthBoxBits, stage.full);
        this->template copy<T::kMajorB>(ring.b[stage], image, box << kDepthBoxBits, stage.full);
      }
      if (++box < p.boxes[0].boxes.value) continue;
      box = 0;
      ++gradient.batch[0];  // The samples lie along the first batch axis of both maps.
      ++image.batch[0];
    }
  }
};

struct SampleDepth : PixelDepth {
  template <class T>
  using Loader = SampleLoader<T>;
};

}  // namespace treadle::kernels::convolution
