// Logging and NVTX ranges. Building with TREADLE_LOGGING off removes both.
#pragma once

#include "support/format.h"

namespace treadle {

/// Starts as CUDNN_FRONTEND_LOG_INFO says. Without CUDNN_FRONTEND_LOG_FILE nothing is logged.
bool logging_is_on();
void set_logging(bool is_on);
void write_log_line(std::string_view line);

/// Evaluates its arguments only if logging is on.
#define TREADLE_LOG(...) \
  (TREADLE_LOGGING && ::treadle::logging_is_on() ? ::treadle::write_log_line(::treadle::format(__VA_ARGS__)) : void())

/// Shows in Nsight Systems for as long as it lives.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace treadle
