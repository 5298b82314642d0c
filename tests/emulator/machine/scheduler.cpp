#include "machine/scheduler.h"

#include <optional>
#include <ranges>
#include <utility>

#include "machine/fiber.h"
#include "machine/report.h"
#include "models/models.h"

namespace treadle::emulator {
namespace {

// Rounds in which all pollers look again, with nothing else happening, before they count as deadlocked.
constexpr int kMostFruitlessPolls = 4096;

// Fibers outlive launches, because making one takes system calls.
std::deque<Fiber> fibers;

class Scheduler {
 public:
  Scheduler() {
    for (Fiber& fiber : fibers | std::views::reverse) spare_fibers_.push_back(&fiber);
  }

  void run() {
    while (find_work()) {
      if (!ready.empty()) enter(take_ready());
      if (failure_) throw Fault(*failure_);
    }
    if (!resident_.empty()) throw Fault(report_deadlock());
  }

  void suspend(WaitReason reason) {
    jmp_buf here;
    current->suspended = &here;
    if (_setjmp(here) == 0) switch_to_next();
    if (waits_) {
      waits_->push_back({current, reason.call(reason.closure), call_stack()});
      _longjmp(host_, 1);
    }
  }

  std::deque<Thread*> ready;
  std::deque<Thread*> deferred;
  std::vector<Thread*> pollers;

 private:
  // In order of preference. Returns false when nothing is left that could happen.
  bool find_work() {
    resident_.remove_if([](const Cluster& cluster) { return cluster.live_threads == 0; });
    return admit_cluster() || resume_deferred() || land_copy() || resume_pollers();
  }

  bool admit_cluster() {
    if (next_block_ == launch->blocks || std::ssize(resident_) == launch->resident_clusters) return false;
    for (Block& block : resident_.emplace_back(next_block_).blocks) {
      // Odd blocks start their last thread first: a missing barrier shows in one order or the other.
      for (int i = 0; i < launch->threads; ++i)
        ready.push_back(&block.threads[block.index % 2 ? launch->threads - 1 - i : i]);
    }
    next_block_ += launch->cluster_size;
    return true;
  }

  bool resume_deferred() {
    if (deferred.empty()) return false;
    ready.push_back(deferred.front());
    deferred.pop_front();
    return true;
  }

  // Clusters take turns.
  bool land_copy() {
    for (size_t tried = 0; tried < resident_.size(); ++tried) {
      resident_.splice(resident_.end(), resident_, resident_.begin());
      for (Block& block : resident_.back().blocks)
        if (land_awaited_copy(block)) return true;
    }
    return false;
  }

  bool resume_pollers() {
    fruitless_polls_ =
        std::exchange(progress_at_last_poll_, launch->progress) == launch->progress ? fruitless_polls_ + 1 : 0;
    if (pollers.empty() || fruitless_polls_ > kMostFruitlessPolls) return false;
    wake_all(pollers);
    return true;
  }

  Thread& take_ready() {
    Thread& thread = *ready.front();
    ready.pop_front();
    return thread;
  }

  // Called on the host's stack; returns when a fiber gives control back.
  [[gnu::noinline]] void enter(Thread& thread) {
    if (_setjmp(host_) == 0) switch_to(thread);
  }

  [[noreturn, gnu::noinline]] void switch_to_next() {
    if (ready.empty()) _longjmp(host_, 1);
    switch_to(take_ready());
  }

  [[noreturn]] void switch_to(Thread& thread) {
    current = &thread;
    if (thread.fiber) _longjmp(*thread.suspended, 1);
    if (spare_fibers_.empty()) spare_fibers_.push_back(&fibers.emplace_back(run_current_thread));
    thread.fiber = spare_fibers_.back();
    spare_fibers_.pop_back();
    thread.fiber->start();
  }

  static void run_current_thread();

  std::string report_deadlock() {
    waits_.emplace();
    resident_.sort([](const Cluster& a, const Cluster& b) { return a.blocks[0].index < b.blocks[0].index; });
    for (Cluster& cluster : resident_)
      for (Block& block : cluster.blocks)
        for (Thread& thread : block.threads)
          if (!thread.exited) enter(thread);
    return describe_deadlock(*waits_, launch->blocks - next_block_);
  }

  jmp_buf host_;
  std::vector<Fiber*> spare_fibers_;
  std::list<Cluster> resident_;
  int next_block_ = 0;
  uint64_t progress_at_last_poll_ = 0;
  int fruitless_polls_ = 0;
  std::optional<std::string> failure_;
  std::optional<std::vector<Wait>> waits_;  // Present while a deadlock report asks each thread what it waits for.
};

Scheduler* scheduler;

void exit_thread(Thread& thread) {
  leave_warp(thread);
  thread.exited = true;
  ++launch->progress;
  leave_barriers(thread);
  if (--thread.block->live_threads > 0) return;
  require_products_done(*thread.block);
  require_loads_done(*thread.block);
  retire_stores(*thread.block);
}

void Scheduler::run_current_thread() {
  try {
    launch->kernel.entry.run(launch->params.data());
    exit_thread(*current);
  } catch (const Fault& fault) {
    scheduler->failure_ = describe_fault(*current, fault);
    scheduler->ready.clear();
  }
  scheduler->spare_fibers_.push_back(current->fiber);
  scheduler->switch_to_next();
}

}  // namespace

void run_grid(Launch& new_launch) {
  static uint64_t launches = 1;  // So that 0, an allocation's mark for "never written", precedes no launch.
  new_launch.number = ++launches;
  launch = &new_launch;
  Scheduler new_scheduler;
  scheduler = &new_scheduler;
  scheduler->run();
  for (const auto& write : launch->unawaited_writes) write();
}

void suspend(WaitReason reason) { scheduler->suspend(reason); }

void suspend_among(std::vector<Thread*>& waiters, WaitReason reason) {
  waiters.push_back(current);
  suspend(reason);
}

void wake_all(std::vector<Thread*>& waiters) {
  scheduler->ready.insert(scheduler->ready.end(), waiters.begin(), waiters.end());
  waiters.clear();
}

void wake_first(Thread& thread) { scheduler->ready.push_front(&thread); }

void defer() {
  scheduler->deferred.push_back(current);
  suspend([] { return "its turn"; });
}

void poll(WaitReason reason) { suspend_among(scheduler->pollers, reason); }

}  // namespace treadle::emulator
