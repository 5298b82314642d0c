// A ring of shared-memory stages between producers and consumers, with a `full` and an `empty` mbarrier for each.
#pragma once

#include "primitives/threads.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

namespace treadle::kernels {

struct Stage {
  int index;
  uint32_t full;  // The barrier on which loads into this stage count their bytes.

  TREADLE_DEVICE operator int() const { return index; }
};

// Each thread keeps its own copy, which holds its place in the ring. Take it from a SharedAllocator.
// kConsumerWarps warps of each block release every stage. With kClusterSize > 1 the producers multicast, so a stage is
// free only when the consumers of all blocks have released it.
// With kCounts, the place is one count of the stages passed: a register less, for an instruction or two more.
template <int kStages, int kConsumerWarps, int kClusterSize = 1, bool kCounts = false>
class Pipeline {
  static_assert(!kCounts || (kStages & (kStages - 1)) == 0);

 public:
  static constexpr int kBytes = 2 * kStages * sizeof(uint64_t);
  static constexpr int kAlignment = sizeof(uint64_t);

  TREADLE_DEVICE explicit Pipeline(uint32_t address) : barriers_(address) {}

  // One thread calls this, and then all call publish_barriers. Each acquire(bytes), commit and ptx::copy_async_arrive
  // is one producer arrival.
  TREADLE_DEVICE void initialize(int producer_arrivals = 1) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(full(stage), producer_arrivals);
      ptx::mbarrier_init(empty(stage), kConsumerWarps * kClusterSize);
    }
  }

  // Producer: waits until the next stage is free.
  TREADLE_DEVICE Stage acquire() {
    locate();
    ptx::mbarrier_wait(empty(next_), parity_ ^ 1);
    return advance();
  }

  // The same for TMA: the stage is full once `bytes` have landed in this block, whoever sent them.
  TREADLE_DEVICE Stage acquire(uint32_t bytes) {
    const Stage stage = acquire();
    ptx::mbarrier_arrive_expect_bytes(stage.full, bytes);
    return stage;
  }

  // Producer: hands over a stage filled by ordinary stores.
  TREADLE_DEVICE void commit(Stage stage) const { ptx::mbarrier_arrive(stage.full); }

  // Producer: waits until every stage has been released. In a cluster, a block must not exit before that, because the
  // other blocks still arrive on its barriers.
  TREADLE_DEVICE void drain() {
    for (int stage = 0; stage < kStages; ++stage) acquire();
  }

  // Consumer: waits until the next stage is full.
  TREADLE_DEVICE Stage wait() {
    locate();
    ptx::mbarrier_wait(full(next_), parity_);
    return advance();
  }

  // Consumer: a whole warp gives a stage back, after waiting for any wgmma that reads it.
  TREADLE_DEVICE void release(int stage) const {
    ptx::sync_warp();
    const int lane = ptx::lane_index();
    if constexpr (kClusterSize == 1) {
      if (lane == 0) ptx::mbarrier_arrive(empty(stage));
    } else {
      if (lane < kClusterSize) ptx::mbarrier_arrive_cluster(ptx::map_to_rank(empty(stage), lane));
    }
  }

  // For consumers that release in the order of their waits, and only through this function.
  TREADLE_DEVICE void release_oldest() {
    release(oldest_);
    oldest_ = oldest_ + 1 == kStages ? 0 : oldest_ + 1;
  }

  // Consumer: passes over stages that other consumers take. It must hold none, and something else must keep it from
  // waiting a whole lap early, which a parity cannot tell from being on time.
  TREADLE_DEVICE void skip(uint32_t stages) {
    if constexpr (kCounts) {
      count_ += stages;
      return;
    }
    const uint32_t position = next_ + stages;
    parity_ ^= position / kStages % 2;
    oldest_ = next_ = position % kStages;
  }

 protected:
  TREADLE_DEVICE uint32_t empty(int stage) const { return full(kStages + stage); }

 private:
  TREADLE_DEVICE uint32_t full(int stage) const { return barriers_ + stage * 8; }

  TREADLE_DEVICE void locate() {
    if constexpr (kCounts) {
      next_ = count_ % kStages;
      parity_ = count_ / kStages % 2;
    }
  }

  TREADLE_DEVICE Stage advance() {
    const Stage stage{next_, full(next_)};
    if constexpr (kCounts) {
      ++count_;
      return stage;
    }
    const bool wraps = next_ + 1 == kStages;
    next_ = wraps ? 0 : next_ + 1;
    parity_ ^= wraps;
    return stage;
  }

  uint32_t barriers_;
  int next_ = 0;
  int oldest_ = 0;
  uint32_t parity_ = 0;
  uint32_t count_ = 0;
};

// For stages that threads load and store themselves. Each of them arrives, because compute-sanitizer's racecheck does
// not see that one lane speaks for its warp.
template <int kStages, int kConsumerWarps>
struct ThreadPipeline : Pipeline<kStages, kConsumerWarps * kWarpThreads> {
  TREADLE_DEVICE explicit ThreadPipeline(uint32_t address) : ThreadPipeline::Pipeline(address) {}

  TREADLE_DEVICE void commit(Stage stage) const { arrive(stage.full); }
  TREADLE_DEVICE void release(int stage) const { arrive(this->empty(stage)); }
  void release_oldest() = delete;

 private:
  // The condition always holds. Around an arrival that has none, ptxas spills in the kernels that use this.
  static TREADLE_DEVICE void arrive(uint32_t barrier) {
    ptx::sync_warp();
    if (ptx::cluster_rank() >= 0) ptx::mbarrier_arrive(barrier);
  }
};

}  // namespace treadle::kernels
