#include "runtime/device.h"

#include <array>
#include <chrono>
#include <cstring>
#include <memory>
#include <new>

#include "runtime/driver.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr std::align_val_t kHostAlignment{256};

int attribute_of(int device, CUdevice_attribute attribute) {
  int value = 0;
  TREADLE_CUDA(cuDeviceGetAttribute, &value, attribute, device);
  return value;
}

CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

auto make_event() {
  CUevent event = nullptr;
  TREADLE_CUDA(cuEventCreate, &event, CU_EVENT_DEFAULT);
  return std::unique_ptr<CUevent_st, CUresult (*)(CUevent)>(event, driver().cuEventDestroy);
}

}  // namespace

int gpu_count() { return driver().device_count; }

int resolve_device(int device) {
  if (device == kCpuDevice) return device;
  if (device == kCurrentDevice) return gpu_count() == 0 ? kCpuDevice : device_of_current_context().value_or(0);
  if (device < 0 || device >= gpu_count()) {
    fail(Status::INVALID_CUDA_DEVICE, "there is no GPU {}: {}", device,
         gpu_count() == 0 ? driver().problem : format("the driver reports {}", gpu_count()));
  }
  return device;
}

int arch_of(int device) {
  if (device == kCpuDevice) return 0;
  return 10 * attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

Target target_of(int device) {
  if (device == kCpuDevice) return {};
  std::array<char, 256> name{};
  TREADLE_CUDA(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device);
  return {.name = name.data(),
          .arch = arch_of(device),
          .sm_count = attribute_of(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes_per_block = attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .l2_bytes = attribute_of(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
}

void* allocate(int device, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (device == kCpuDevice) return operator new(bytes, kHostAlignment);
  const DeviceScope scope(device);
  CUdeviceptr address = 0;
  TREADLE_CUDA(cuMemAlloc, &address, bytes);
  return reinterpret_cast<void*>(address);
}

void deallocate(int device, void* address) {
  if (address == nullptr) return;
  if (device == kCpuDevice) return operator delete(address, kHostAlignment);
  const DeviceScope scope(device);
  TREADLE_CUDA(cuMemFree, on_device(address));
}

void copy_and_wait(Context context, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  if (context.device == kCpuDevice) {
    std::memmove(to, from, bytes);
    return;
  }
  const DeviceScope scope(context.device);
  TREADLE_CUDA(cuMemcpyAsync, on_device(to), on_device(from), bytes, static_cast<CUstream>(context.stream));
  synchronize(context);
}

void synchronize(Context context) {
  if (context.device == kCpuDevice) return;
  const DeviceScope scope(context.device);
  TREADLE_CUDA(cuStreamSynchronize, static_cast<CUstream>(context.stream));
}

bool is_capturing(Context context) {
  if (context.device == kCpuDevice) return false;
  const DeviceScope scope(context.device);
  CUstreamCaptureStatus status{};
  TREADLE_CUDA(cuStreamIsCapturing, static_cast<CUstream>(context.stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

double time_microseconds(Context context, const std::function<void()>& enqueue) {
  if (context.device == kCpuDevice) {
    const auto start = std::chrono::steady_clock::now();
    enqueue();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  const DeviceScope scope(context.device);
  const auto start = make_event();
  const auto end = make_event();
  TREADLE_CUDA(cuEventRecord, start.get(), static_cast<CUstream>(context.stream));
  enqueue();
  TREADLE_CUDA(cuEventRecord, end.get(), static_cast<CUstream>(context.stream));
  TREADLE_CUDA(cuEventSynchronize, end.get());
  float milliseconds = 0;
  TREADLE_CUDA(cuEventElapsedTime, &milliseconds, start.get(), end.get());
  return 1e3 * milliseconds;
}

}  // namespace treadle
