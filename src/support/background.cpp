#include "support/background.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "support/log.h"
#include "support/parallel.h"
#include "support/system.h"

namespace treadle {
namespace {

class Workers {
 public:
  void add(std::function<void()> work) {
    constexpr int64_t kMostThreads = 8;
    constexpr size_t kMostWaiting = 1024;
    const int64_t threads =
        environment_number("TREADLE_BACKGROUND_THREADS", std::min<int64_t>(thread_count() / 2, kMostThreads));
    if (threads <= 0 || process_id() != process_) return;
    const std::scoped_lock lock(mutex_);
    if (is_stopped_ || waiting_.size() >= kMostWaiting) return;
    waiting_.push_back(std::move(work));
    if (started_ < threads) {
      std::thread([this] { serve(); }).detach();
      ++started_;
    }
    has_work_.notify_one();
  }

  /// Waits for the work that has begun. A forked process has none of the threads.
  void stop() {
    if (process_id() != process_) return;
    std::unique_lock lock(mutex_);
    is_stopped_ = true;
    is_idle_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; is_idle_.notify_all()) {
      has_work_.wait(lock, [&] { return !is_stopped_ && !waiting_.empty(); });
      std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      ++busy_;
      lock.unlock();
      try {
        std::exchange(work, nullptr)();
      } catch (const std::exception& error) {
        TREADLE_LOG("work in the background failed: {}", error.what());
      }
      lock.lock();
      --busy_;
    }
  }

  const int64_t process_ = process_id();
  std::mutex mutex_;
  std::condition_variable has_work_, is_idle_;
  std::deque<std::function<void()>> waiting_;
  int64_t started_ = 0, busy_ = 0;
  bool is_stopped_ = false;
};

Workers& workers() {
  static auto* const all = new Workers;  // Never destroyed: its threads wait in it for good.
  return *all;
}

/// The work must end before `exit` destroys the statics that it uses, NVRTC's among them. Those may be younger than any
/// of ours, but the exiting thread's own objects go before all of them. Other threads' ends must not stop the work.
struct StopAtExit {
  StopAtExit() = default;
  StopAtExit(const StopAtExit&) = delete;
  StopAtExit& operator=(const StopAtExit&) = delete;
  ~StopAtExit() { workers().stop(); }
};

}  // namespace

void run_in_background(std::function<void()> work) {
  static const StopAtExit for_any_thread;
  if (is_main_thread()) {
    thread_local const StopAtExit for_main_thread;
  }
  workers().add(std::move(work));
}

}  // namespace treadle
