#include "support/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "support/dims.h"
#include "support/system.h"

namespace treadle {
namespace {

// The caller waits for the ranges, not for the helpers. So a busy pool, or one lost in a fork, only costs speed.
class Job {
 public:
  Job(int64_t count, int64_t chunk, const std::function<void(int64_t, int64_t)>& work)
      : count_(count), chunk_(chunk), work_(work), chunks_left_(static_cast<int>(ceil_div(count, chunk))) {}

  void take_part() {
    for (int64_t begin = 0; (begin = next_.fetch_add(chunk_)) < count_;) {
      try {
        work_(begin, std::min(begin + chunk_, count_));
      } catch (...) {
        std::call_once(failed_, [&] { error_ = std::current_exception(); });
      }
      if (--chunks_left_ == 0) chunks_left_.notify_all();
    }
  }

  void finish() {
    for (int left = 0; (left = chunks_left_) != 0;) chunks_left_.wait(left);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int64_t count_, chunk_;
  const std::function<void(int64_t, int64_t)>& work_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int> chunks_left_;
  std::once_flag failed_;
  std::exception_ptr error_;
};

}  // namespace

int thread_count() {
  static const int count =
      static_cast<int>(std::clamp<int64_t>(environment_number("TREADLE_NUM_THREADS", usable_cores()), 1, 1024));
  return count;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  if (count <= 0) return;
  constexpr int64_t kChunksPerThread = 8;
  const int64_t chunk = std::max(grain, ceil_div(count, kChunksPerThread * thread_count()));
  const int64_t helpers = std::min<int64_t>(ceil_div(count, chunk), thread_count()) - 1;
  if (helpers == 0) return work(0, count);

  // Never destroyed: joining threads while the process exits can hang.
  static auto* const pool = new Eigen::ThreadPool(thread_count() - 1);
  const auto job = std::make_shared<Job>(count, chunk, work);
  for (int64_t helper = 0; helper < helpers; ++helper) pool->Schedule([job] { job->take_part(); });
  job->take_part();
  job->finish();
}

}  // namespace treadle
