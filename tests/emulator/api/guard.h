// The boundary of the driver API: calls take turns, and a fault becomes an error code whose text is the report.
#pragma once

#include <cuda.h>

#include <exception>
#include <mutex>
#include <string>

namespace treadle::emulator {

struct Error {
  CUresult code = CUDA_SUCCESS;
  std::string report;
};

inline thread_local Error last_error;
inline std::mutex device_mutex;

inline CUresult fail(CUresult code, std::string report) {
  last_error = {code, std::move(report)};
  return code;
}

template <class Call>
CUresult guard(Call call, CUresult on_fault = CUDA_ERROR_INVALID_VALUE) {
  const std::lock_guard lock(device_mutex);
  try {
    call();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    return fail(on_fault, error.what());
  }
}

}  // namespace treadle::emulator
