#include "runtime/driver.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/device.h"
#include "support/error.h"

namespace treadle {

Driver::Driver() : library("TREADLE_DRIVER_LIBRARY", {"libcuda.so.1"}) {
#define TREADLE_LOAD(function) \
  function = reinterpret_cast<decltype(function)>(library.symbol(TREADLE_SYMBOL(function)));
  TREADLE_DRIVER_FUNCTIONS(TREADLE_LOAD)
#undef TREADLE_LOAD
  if (cuInit == nullptr) {
    problem = format("the CUDA driver was not found ({})", library.whereabouts());
    return;
  }
  cuDriverGetVersion(&version);
  CUresult result = cuInit(0);
  if (result == CUDA_SUCCESS) result = cuDeviceGetCount(&device_count);
  device_count = std::min(device_count, kMaxDevices);
  if (device_count == 0) {
    const char* reason = "unknown error";
    cuGetErrorString(result, &reason);
    problem = format("the CUDA driver reports no device ({})", reason != nullptr ? reason : "unknown error");
  }
}

const Driver& driver() {
  static const Driver* const loaded = new Driver;  // Outlives the graphs that programs keep in statics.
  return *loaded;
}

std::vector<std::string> names_for_driver(const std::string& unversioned) {
  // A driver cannot load the code of a later major version.
  if (driver().version != 0 && driver().version < 13000) return {unversioned + ".12"};
  return {unversioned + ".13", unversioned + ".12"};
}

void fail_driver_call(const char* name, CUresult result) {
  const Driver& api = driver();
  if (api.device_count == 0) fail(Status::INVALID_CUDA_DEVICE, "{}", api.problem);
  const char* code = nullptr;
  const char* text = nullptr;
  api.cuGetErrorName(result, &code);
  api.cuGetErrorString(result, &text);
  fail(Status::CUDA_API_FAILED, "{} failed with {}: {}", name, code != nullptr ? code : "an unknown code",
       text != nullptr ? text : "");
}

std::optional<int> device_of_current_context() {
  CUcontext context = nullptr;
  TREADLE_CUDA(cuCtxGetCurrent, &context);
  if (context == nullptr) return std::nullopt;
  CUdevice device = 0;
  TREADLE_CUDA(cuCtxGetDevice, &device);
  return device;
}

DeviceScope::DeviceScope(int device) : has_pushed_(device_of_current_context() != device) {
  if (!has_pushed_) return;
  static std::array<std::atomic<CUcontext>, kMaxDevices> primary_contexts;
  CUcontext context = primary_contexts[device];
  if (context == nullptr) {
    TREADLE_CUDA(cuDevicePrimaryCtxRetain, &context, device);
    primary_contexts[device] = context;
  }
  TREADLE_CUDA(cuCtxPushCurrent, context);
}

DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (has_pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace treadle
