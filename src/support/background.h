// Work that nobody waits for.
#pragma once

#include <functional>

namespace treadle {

/// Only for work that may be left undone: it is dropped if too much is waiting, if the process ends, or if
/// TREADLE_BACKGROUND_THREADS is 0. An exception is logged.
void run_in_background(std::function<void()> work);

}  // namespace treadle
