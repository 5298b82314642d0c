// The state of a running launch: its resident clusters, their blocks, warps and threads.
#pragma once

#include <setjmp.h>

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "machine/fault.h"
#include "machine/global_memory.h"
#include "machine/module.h"
#include "machine/shared_memory.h"

namespace treadle::emulator {

namespace model = kernels::ptx::model;

inline constexpr int kLanes = 32;
inline constexpr uint32_t kAllLanes = ~0u;

class Fiber;
struct Thread;
struct Warp;
struct Block;
struct Cluster;
struct WgmmaQueue;

struct Launch {
  const Kernel& kernel;
  std::span<const std::byte> params;
  int blocks;
  int threads;
  int cluster_size;
  uint32_t shared_bytes;
  int resident_clusters;
  bool overlaps_prior_grid;  // Programmatic dependent launch.

  uint64_t number = 0;
  Time time = 0;
  uint64_t progress = 0;                                     // Counts what could end another thread's polling.
  std::vector<std::function<void()>> unawaited_writes = {};  // Of bulk stores; they happen when the grid ends.
};

// cp.async. The source is read when the copy is issued.
struct SmallCopy {
  uint64_t number;
  int group;
  uint32_t destination;
  uint32_t bytes;
  std::array<uint8_t, kChunkBytes> data;
};

struct BulkStore {
  int group;
  std::function<void()> read;  // Null once done.
  std::function<void()> write;
};

struct Thread {
  Block* block;
  Warp* warp;
  int index;
  bool exited = false;
  Fiber* fiber = nullptr;  // Null until the thread starts.
  jmp_buf* suspended = nullptr;

  std::vector<Time> proxy_fences = {};
  std::vector<SmallCopy> small_copies = {};
  std::vector<BulkStore> bulk_stores = {};
  uint64_t small_copies_issued = 0;
  uint64_t products_issued = 0;
  int small_copy_groups = 0;
  int bulk_groups = 0;
  int product_groups = 0;
  int cluster_arrivals = 0;
  int cluster_waits = 0;

  int lane() const { return index % kLanes; }
  std::string name() const;
};

struct Warp {
  Thread* lanes;
  uint32_t live;  // A bit for each lane that has not exited.
  int registers;

  // The collective instruction that some lanes have reached.
  uint32_t arrived = 0;
  const char* instruction = nullptr;
  void (*complete)(Warp&) = nullptr;
  std::array<void*, kLanes> arguments = {};

  std::shared_ptr<WgmmaQueue> products = nullptr;
};

struct NamedBarrier {
  int threads = 0;       // Zero for all that have not exited.
  uint32_t arrived = 0;  // A bit for each warp.
  std::vector<Thread*> waiters;
};

struct Mbarrier {
  int arrivals;
  int missing_arrivals;
  int64_t missing_bytes = 0;
  uint64_t phase = 0;
  std::vector<Thread*> waiters = {};
  std::list<std::function<void()>> copies = {};  // In flight. Calling one lands it and tells this barrier.
};

struct Block {
  Block(Cluster& cluster, int index);

  Cluster& cluster;
  int index;
  int rank;
  int live_threads;
  int live_warps;
  bool awaited_prior_grid;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  SharedMemory shared;
  std::array<NamedBarrier, 16> named_barriers;
  std::deque<Mbarrier> mbarriers;
  int spare_registers = 0;
  std::vector<Thread*> register_waiters;
};

struct Cluster {
  explicit Cluster(int first_block);

  std::deque<Block> blocks;
  int live_threads;
  int barrier_phase = 0;
  int barrier_arrivals = 0;
  std::vector<Thread*> barrier_waiters;
};

// One launch runs at a time, on one host thread.
inline Launch* launch;
inline Thread* current;

inline Time tick() { return ++launch->time; }

// The block that an address in the shared::cta or shared::cluster space belongs to.
Block& own_block(uint32_t address);
Block& cluster_block(uint32_t cluster_address);

enum class Access { kRead, kWrite };
void check_global(const void* pointer, size_t bytes, size_t alignment, Access access);

// Stamps a read through the async proxy that the current thread issues now.
AsyncReader issue_async_read(const char* name);

}  // namespace treadle::emulator
