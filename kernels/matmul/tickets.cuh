// Which work items a cluster takes. Its loader and its consumers each keep a copy, and read the same numbers in order,
// up to and including the first that is too large.
#pragma once

#include "matmul/params.h"
#include "primitives/pipeline.cuh"

namespace treadle::kernels::matmul {

/// Clusters take the items in turn.
template <int kCluster>
class FixedTickets {
 public:
  static constexpr int kBytes = 0;
  static constexpr int kAlignment = 1;

  TREADLE_DEVICE explicit FixedTickets(uint32_t) {}

  TREADLE_DEVICE void initialize() const {}
  TREADLE_DEVICE int next() { return ticket_ += ptx::block_count() / kCluster; }
  template <class Meanwhile>
  TREADLE_DEVICE void draw(bool, int32_t*, Meanwhile meanwhile) {
    meanwhile();
  }
  TREADLE_DEVICE void drain() {}

 private:
  int ticket_ = ptx::block_index() / kCluster - ptx::block_count() / kCluster;
};

/// The items of a grouped product differ in length. Clusters that took them in turn would drift apart, until those
/// that share a factor no longer find it in L2. So each draws its next item from a counter, if the launch has one.
template <int kCluster, int kReaderWarps>
class DrawnTickets {
  using Slots = Pipeline<kTicketSlots, kReaderWarps, kCluster>;

 public:
  static constexpr int kBytes = kTicketBytes;
  static constexpr int kAlignment = Slots::kAlignment;
  static_assert(kBytes == Slots::kBytes + kTicketSlots * sizeof(int));

  TREADLE_DEVICE explicit DrawnTickets(uint32_t address)
      : reading_(address), writing_(address), slots_(address + Slots::kBytes) {}

  TREADLE_DEVICE void initialize() const { writing_.initialize(); }

  /// Whole warps call it.
  TREADLE_DEVICE int next() {
    if (ticket_ < 0) return ticket_ = ptx::block_index() / kCluster;
    const Stage slot = reading_.wait();
    ticket_ = uniform(ptx::load_shared<int>(slots_ + slot * int(sizeof(int))));
    reading_.release(slot);
    return ticket_;
  }

  /// The loader calls it after each valid ticket, and one of its warps `draws`. `meanwhile` hides the round trip to the
  /// counter.
  template <class Meanwhile>
  TREADLE_DEVICE void draw(bool draws, int32_t* counter, Meanwhile meanwhile) {
    const bool writes = draws && ptx::lane_index() == 0;
    const bool leads = writes && (kCluster == 1 || ptx::cluster_rank() == 0);
    const int drawn = leads && counter != nullptr ? ptx::atomic_add(counter, 1) : ticket_;
    meanwhile();
    if (writes) {
      const Stage slot = kCluster > 1 ? writing_.acquire(sizeof(int)) : writing_.acquire();
      const uint32_t address = slots_ + slot * int(sizeof(int));
      const int ticket = drawn + ptx::block_count() / kCluster;
      if constexpr (kCluster == 1) {
        ptx::store_shared(address, ticket);
        writing_.commit(slot);
      } else if (leads) {
#pragma unroll
        for (int rank = 0; rank < kCluster; ++rank) {
          ptx::store_cluster_async(ptx::map_to_rank(address, rank), ticket, ptx::map_to_rank(slot.full, rank));
        }
      }
    }
    ptx::sync_warp();
  }

  /// The warp that draws calls it last.
  TREADLE_DEVICE void drain() {
    if (kCluster > 1 && ptx::lane_index() == 0) writing_.drain();
  }

 private:
  Slots reading_, writing_;
  uint32_t slots_;
  int ticket_ = -1;
};

}  // namespace treadle::kernels::matmul
