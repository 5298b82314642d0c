// Which work items a cluster takes. Its loader and its consumers each keep a copy, and read the same items in order, up
// to and including the first that is none.
#pragma once

#include "matmul/flag.cuh"
#include "matmul/scheduler.cuh"
#include "primitives/pipeline.cuh"

namespace treadle::kernels::matmul {

/// Clusters take the items in turn, and everyone works them out.
template <class Tiles, int kCluster>
class FixedTickets {
 public:
  static constexpr int kBytes = 0;
  static constexpr int kAlignment = 1;

  TREADLE_DEVICE explicit FixedTickets(uint32_t) {}

  TREADLE_DEVICE void initialize() const {}
  TREADLE_DEVICE Item next(const ScheduleParams& schedule) {
    return Tiles(schedule, 0).find(index_ += ptx::block_count() / kCluster);
  }

 private:
  int index_ = ptx::block_index() / kCluster - ptx::block_count() / kCluster;
};

/// The items of a grouped product have to be looked up, so one warp does that for the cluster and posts them. They also
/// differ in length. Clusters that took them in turn would drift apart, until those that share a factor no longer find
/// it in L2. So each draws its next item from a counter, if the launch has one.
template <class Tiles, int kCluster, int kReaderWarps>
class DrawnTickets {
  using Slots = Pipeline<kTicketSlots, kReaderWarps, kCluster>;
  using Items = SharedArray<Item, kTicketSlots>;

 public:
  static constexpr int kBytes = kTicketBytes;
  static constexpr int kAlignment = Items::kAlignment;
  static_assert(kBytes == Items::kBytes + Slots::kBytes);

  TREADLE_DEVICE explicit DrawnTickets(uint32_t address) : items_{address}, slots_(address + Items::kBytes) {}

  TREADLE_DEVICE void initialize() const { slots_.initialize(); }

  /// Whole warps call it.
  TREADLE_DEVICE Item next(const ScheduleParams&) {
    const Stage slot = slots_.wait();
    const Item item = items_.load(slot);
    slots_.release(slot);
    return item;
  }

  class Dealer {
   public:
    /// In a cluster, the first block's finds the items for both.
    TREADLE_DEVICE Dealer(const HopperParams& params, const DrawnTickets& tickets)
        : p_(params), tiles_(params.schedule, 0), items_(tickets.items_), slots_(tickets.slots_) {}

    TREADLE_DEVICE void deal() {
      const bool leads = kCluster == 1 || ptx::cluster_rank() == 0;
      const Item item = leads ? tiles_.find(index_ = draw()) : Item{};
      const Stage slot = slots_.acquire();
      if (ptx::elect_one()) {
        if constexpr (kCluster == 1) {
          items_.store(slot, item);
          slots_.commit(slot);
        } else {
          ptx::mbarrier_arrive_expect_bytes(slot.full, sizeof(Item));
#pragma unroll
          for (int rank = 0; rank < kCluster; ++rank) {
            const uint32_t address = ptx::map_to_rank(items_.address_of(slot), rank);
            if (leads) ptx::store_cluster_async(address, item, ptx::map_to_rank(slot.full, rank));
          }
        }
      }
      ptx::sync_warp();
    }

    TREADLE_DEVICE void drain() {
      if (kCluster > 1) slots_.drain();
    }

   private:
    TREADLE_DEVICE Flag ready() const { return {reinterpret_cast<uint32_t*>(p_.ticket_counter) + kFlagWords}; }

    /// The first cluster clears the counter while all work on their first items. Each item is followed by one draw, so
    /// whoever makes the last knows it.
    TREADLE_DEVICE int draw() {
      const int clusters = ptx::block_count() / kCluster;
      if (index_ < 0) {
        if (ptx::block_index() == 0 && p_.ticket_counter != nullptr && tiles_.count() > 0) {
          ptx::store_global(p_.ticket_counter, 0);
          ready().raise();
        }
        return ptx::block_index() / kCluster;
      }
      if (p_.ticket_counter == nullptr) return index_ + clusters;
      if (index_ < clusters) ready().wait();
      const int drawn = uniform(ptx::lane_index() == 0 ? ptx::atomic_add(p_.ticket_counter, 1) : 0);
      if (drawn + 1 == tiles_.count()) ready().lower();
      return drawn + clusters;
    }

    const HopperParams& p_;
    const Tiles tiles_;
    Items items_;
    Slots slots_;
    int index_ = -1;
  };

 private:
  Items items_;
  Slots slots_;
};

}  // namespace treadle::kernels::matmul
