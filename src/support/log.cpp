#include "support/log.h"

#if !TREADLE_LOGGING
#define NVTX_DISABLE
#endif
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cstdio>

#include "support/system.h"

namespace treadle {
namespace {

std::atomic<bool>& logging_switch() {
  static std::atomic<bool> is_on = environment("CUDNN_FRONTEND_LOG_INFO").value_or("0") != "0";
  return is_on;
}

std::FILE* log_file() {
  static std::FILE* const file = []() -> std::FILE* {
    const auto name = environment("CUDNN_FRONTEND_LOG_FILE");
    if (!name) return nullptr;
    if (*name == "stdout") return stdout;
    std::FILE* opened = *name == "stderr" ? stderr : std::fopen(name->c_str(), "a");
    if (opened == nullptr) std::perror(("treadle cannot log to " + *name).c_str());
    return opened;
  }();
  return file;
}

}  // namespace

bool logging_is_on() { return logging_switch().load(std::memory_order_relaxed) && log_file() != nullptr; }

void set_logging(bool is_on) { logging_switch() = is_on; }

void write_log_line(std::string_view line) {
  std::fputs(format("[treadle] {}\n", line).c_str(), log_file());
  std::fflush(log_file());
}

ProfilerRange::ProfilerRange([[maybe_unused]] const char* name) { nvtxRangePushA(name); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

}  // namespace treadle
