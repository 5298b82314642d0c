// Passes probabilities from one consumer warpgroup to another.
#pragma once

#include "sparse/hopper/gather.cuh"
#include "sparse/hopper/row_totals.cuh"

namespace treadle::kernels::attention::listed {

/// Carries registers from each thread of one warpgroup to the same thread of another.
template <class T, int kKeys>
class HandOver {
  using Probabilities = RegisterOperand<T, kKeys>;
  using Step = Vec<uint32_t, 4>;
  using Steps = SharedArray<Step, Probabilities::kSteps * kWarpgroupThreads>;
  using Factors = SharedArray<RowFactors, kWarpgroupThreads>;
  using Pipe = ThreadPipeline<1, kWarpgroupWarps>;
  static_assert(Steps::kBytes + Factors::kBytes == hand_over_bytes(kKeys));

 public:
  static constexpr int kBytes = Steps::kBytes + Factors::kBytes + Pipe::kBytes;
  static constexpr int kAlignment = Steps::kAlignment;

  TREADLE_DEVICE explicit HandOver(uint32_t address)
      : steps_{address}, factors_{address + Steps::kBytes}, pipe_(factors_.address + Factors::kBytes) {}

  TREADLE_DEVICE void initialize() const { pipe_.initialize(kWarpgroupThreads); }

  TREADLE_DEVICE void send(RowFactors factors, const Probabilities* probabilities = nullptr) {
    const Stage stage = pipe_.acquire();
    factors_.store(thread_in_warpgroup(), factors);
#pragma unroll
    for (int step = 0; probabilities && step < Probabilities::kSteps; ++step)
      steps_.store(place_of(step), bit_cast<Step>(probabilities->steps[step]));
    pipe_.commit(stage);
  }

  TREADLE_DEVICE RowFactors receive(Probabilities* probabilities = nullptr) {
    const Stage stage = pipe_.wait();
    const RowFactors factors = factors_.load(thread_in_warpgroup());
#pragma unroll
    for (int step = 0; probabilities && step < Probabilities::kSteps; ++step) {
      const Step words = steps_.load(place_of(step));
#pragma unroll
      for (int i = 0; i < words.kCount; ++i) probabilities->steps[step][i] = words[i];
    }
    pipe_.release(stage);
    return factors;
  }

 private:
  static TREADLE_DEVICE int place_of(int step) { return step * kWarpgroupThreads + thread_in_warpgroup(); }

  Steps steps_;
  Factors factors_;
  Pipe pipe_;
};

}  // namespace treadle::kernels::attention::listed
