// Turns at a block of dQ in the order of arrival, for tiles whose order cannot be foreseen. The loading warp draws a
// step's ticket before the senders need it. Each block draws in the order of its steps, and a turn waits only for
// earlier tickets, so no two wait for each other. They could if some of a launch's turns followed the keys instead.
#pragma once

#include "attention/hopper/backward_schedule.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/shared.cuh"
#include "ptx/atomic.cuh"

namespace treadle::kernels::attention::hopper {

/// Whole warps call everything here, for every step.
template <int kReaders>
class TurnTickets {
  static constexpr int kStages = 8;  // More than lie between the loader and the last reader.
  using Slots = SharedArray<int, kStages>;
  using Pipe = Pipeline<kStages, kReaders, 1, true>;

 public:
  static constexpr int kBytes = Slots::kBytes + Pipe::kBytes;
  static constexpr int kAlignment = Pipe::kAlignment;

  TREADLE_DEVICE explicit TurnTickets(uint32_t address) : slots_{address}, pipe_(address + Slots::kBytes) {}

  TREADLE_DEVICE void initialize() const { pipe_.initialize(); }

  /// `counters` are those of the step's entry. The answer takes about as long as a step, so `send` it in the next.
  static TREADLE_DEVICE int draw(int* counters) {
    return ptx::lane_index() == 0 ? ptx::atomic_add(counters + kTicketCounter, 1) : 0;
  }

  TREADLE_DEVICE void send(int ticket) {
    const Stage stage = pipe_.acquire();
    if (ptx::lane_index() == 0) {
      slots_.store(stage, ticket);
      pipe_.commit(stage);
    }
    ptx::sync_warp();
  }

  TREADLE_DEVICE Turn receive() {
    const Stage stage = pipe_.wait();
    const int ticket = uniform(slots_.load(stage)), earlier = ticket & kMostTickets;
    pipe_.release(stage);
    return {earlier, earlier + 1 == ticket >> kTicketBits};
  }

 private:
  Slots slots_;
  Pipe pipe_;
};

}  // namespace treadle::kernels::attention::hopper
