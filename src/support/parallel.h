// The process's pool of host threads.
#pragma once

#include <cstdint>
#include <functional>

namespace treadle {

/// The cores that this process may use, or TREADLE_NUM_THREADS.
int thread_count();

/// Calls `work(begin, end)` on disjoint ranges that cover [0, count), none shorter than `grain` but the last. The
/// caller takes part, calls may nest, and the first exception is rethrown.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& work);

}  // namespace treadle
