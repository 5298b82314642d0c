// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include "support/system.h"

namespace treadle {

// Every driver call that treadle makes. Each has the same symbol and signature in CUDA 12.8 and 13.
// clang-format off
#define TREADLE_DRIVER_FUNCTIONS(X) \
  X(cuDeviceTotalMem) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGetName) \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent) \
  X(cuCtxPopCurrent) X(cuLibraryLoadData) X(cuLibraryGetKernel) X(cuKernelSetAttribute) X(cuKernelGetFunction) \
  X(cuTensorMapEncodeTiled) X(cuTensorMapReplaceAddress) X(cuLaunchKernelEx) X(cuMemAlloc) X(cuMemFree) \
  X(cuMemcpyAsync) X(cuMemsetD32Async) X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuEventCreate) \
  X(cuEventRecord) X(cuEventSynchronize) X(cuEventElapsedTime) X(cuEventDestroy) X(cuStreamBeginCaptureToGraph) \
  X(cuStreamEndCapture) X(cuGraphGetNodes) X(cuGraphCreate) X(cuGraphDestroy) X(cuGraphNodeGetType) \
  X(cuGraphKernelNodeGetParams) X(cuGraphKernelNodeSetParams) X(cuGraphMemsetNodeGetParams) \
  X(cuGraphMemsetNodeSetParams) X(cuGraphMemcpyNodeGetParams) X(cuGraphMemcpyNodeSetParams) X(cuStreamIsCapturing) \
  X(cuGraphGetEdges_v2) X(cuThreadExchangeStreamCaptureMode) X(cuCtxGetId)
// clang-format on

struct Driver {
  Driver();

  Library library;
  int version = 0;  ///< 13000 for CUDA 13.0.
  int device_count = 0;
  std::string problem;  ///< Why there is no device.

#define TREADLE_DRIVER_POINTER(function) \
  decltype(&::function) function = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TREADLE_DRIVER_FUNCTIONS(TREADLE_DRIVER_POINTER)
#undef TREADLE_DRIVER_POINTER
};

const Driver& driver();

/// The versions of one of the toolkit's libraries that suit the driver, newest first.
std::vector<std::string> names_for_driver(const std::string& unversioned);

[[noreturn]] void fail_driver_call(const char* name, CUresult result);

template <class... Parameters, class... Args>
void call_driver(const char* name, CUresult (*function)(Parameters...), Args... arguments) {
  const CUresult result = function != nullptr ? function(arguments...) : CUDA_ERROR_NOT_FOUND;
  if (result != CUDA_SUCCESS) fail_driver_call(name, result);
}

/// Calls the driver and throws on failure.
#define TREADLE_CUDA(function, ...) ::treadle::call_driver(#function, ::treadle::driver().function, __VA_ARGS__)

/// The device of this thread's context, if it has one.
std::optional<int> device_of_current_context();

/// Makes sure that the current context is on a device, and puts the previous one back.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool has_pushed_;
};

/// For setting up what outlives any CUDA graph: code, handles and pools. While a stream is being captured, by this
/// thread or another, the driver may otherwise refuse that and spoil the capture.
class OutsideCapture {
 public:
  OutsideCapture() { TREADLE_CUDA(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace treadle
