// The part of the CUDA driver API that treadle uses. There is one device, and work that is not captured is done before
// its call returns.
#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "api/capture.h"
#include "api/guard.h"
#include "machine/scheduler.h"

using namespace treadle::emulator;

struct CUctx_st {};
struct CUstream_st {};
struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};
struct CUlib_st : Module {
  using Module::Module;
};

namespace {

constexpr int kDefaultSms = 4;
constexpr int kSharedBytesPerSm = 228 << 10;
constexpr int kSharedBytesPerBlock = kSharedBytesPerSm - kSharedBase;
constexpr int kThreadsPerSm = 2048;
constexpr int kMostParamsBytes = 32764;

CUctx_st primary_context;
thread_local std::vector<CUcontext> context_stack;

int sm_count() {
  const char* setting = std::getenv("TREADLE_EMULATED_SMS");
  const int sms = setting ? int(std::strtol(setting, nullptr, 10)) : kDefaultSms;
  if (sms < 1) fault("TREADLE_EMULATED_SMS must be a positive number, not '", setting, "'");
  return sms;
}

template <class Call>
CUresult on_device(CUdevice device, Call call) {
  return device == 0 ? guard(call) : fail(CUDA_ERROR_INVALID_DEVICE, concat("there is no device ", device));
}

template <class Call>
CUresult in_context(Call call, CUresult on_fault = CUDA_ERROR_INVALID_VALUE) {
  return context_stack.empty() ? fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context")
                               : guard(call, on_fault);
}

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return sm_count();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kSharedBytesPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kSharedBytesPerSm;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return kThreadsPerSm;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    default: fault("device attribute ", int(attribute), " is not modelled");
  }
}

void* device_range(CUdeviceptr address, size_t bytes, const char* action) {
  void* pointer = reinterpret_cast<void*>(address);
  if (bytes > 0) global_memory.find(pointer, bytes, action).last_writer = 0;
  return pointer;
}

void* host_or_device_range(CUdeviceptr address, size_t bytes) {
  void* pointer = reinterpret_cast<void*>(address);
  return global_memory.is_device_pointer(pointer) ? device_range(address, bytes, "a copy") : pointer;
}

// Only launch bounds promise that registers leave room for a number of blocks, so no more than that share an SM.
int resident_clusters(const Launch& launch) {
  const int per_sm = std::min({launch.kernel.entry.blocks_per_sm, kThreadsPerSm / launch.threads,
                               int(kSharedBytesPerSm / (launch.shared_bytes + kSharedBase))});
  return std::max(sm_count() * std::max(per_sm, 1) / launch.cluster_size, 1);
}

void apply(const CUlaunchAttribute& attribute, Launch& launch) {
  if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
    if (attribute.value.clusterDim.y != 1 || attribute.value.clusterDim.z != 1) fault("clusters are one-dimensional");
    launch.cluster_size = attribute.value.clusterDim.x;
  } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
    launch.overlaps_prior_grid = attribute.value.programmaticStreamSerializationAllowed;
  } else if (attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE) {
    fault("launch attribute ", int(attribute.id), " is not modelled");
  }
}

Launch configure(const CUlaunchConfig& config, const Kernel& kernel, std::span<const std::byte> params) {
  if (config.gridDimY != 1 || config.gridDimZ != 1 || config.blockDimY != 1 || config.blockDimZ != 1)
    fault("grids and blocks are one-dimensional");
  Launch launch{kernel, params, int(config.gridDimX), int(config.blockDimX), 1, config.sharedMemBytes, 0, false};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) apply(attribute, launch);

  if (launch.blocks < 1) fault(kernel.name, " is launched with ", config.gridDimX, " blocks");
  if (launch.threads < 1 || launch.threads > std::min(kernel.entry.threads, 1024))
    fault(kernel.name, " is launched with ", launch.threads, " threads a block; its bound is ", kernel.entry.threads,
          " and the device's is 1024");
  if (launch.shared_bytes > kernel.most_shared_bytes)
    fault(kernel.name, " is launched with ", launch.shared_bytes, " bytes of shared memory, but has opted in to only ",
          kernel.most_shared_bytes);
  if (launch.cluster_size < 1 || launch.cluster_size > (kernel.allows_large_clusters ? 16 : 8))
    fault("a cluster has at most 8 blocks, or 16 if the kernel opts in; ", kernel.name, " asks for ",
          launch.cluster_size);
  if (launch.blocks % launch.cluster_size != 0)
    fault(launch.blocks, " blocks do not make whole clusters of ", launch.cluster_size);
  launch.resident_clusters = resident_clusters(launch);
  return launch;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  return guard([&] { *version = CUDA_VERSION; });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define TREADLE_NAME(code) \
  case code: *name = #code; return CUDA_SUCCESS
  switch (error) {
    TREADLE_NAME(CUDA_SUCCESS);
    TREADLE_NAME(CUDA_ERROR_INVALID_VALUE);
    TREADLE_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    TREADLE_NAME(CUDA_ERROR_INVALID_DEVICE);
    TREADLE_NAME(CUDA_ERROR_INVALID_IMAGE);
    TREADLE_NAME(CUDA_ERROR_INVALID_CONTEXT);
    TREADLE_NAME(CUDA_ERROR_NOT_FOUND);
    TREADLE_NAME(CUDA_ERROR_LAUNCH_FAILED);
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
#undef TREADLE_NAME
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  if (error == CUDA_SUCCESS || error != last_error.code) return cuGetErrorName(error, text);
  *text = last_error.report.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return guard([&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return on_device(ordinal, [&] { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return on_device(device, [&] { std::snprintf(name, length, "Emulated H100"); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return on_device(device, [&] { *value = attribute_value(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return on_device(device, [&] { *context = &primary_context; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return guard([&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context != &primary_context) return fail(CUDA_ERROR_INVALID_CONTEXT, "the context is not the device's");
  return guard([&] { context_stack.push_back(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return in_context([&] {
    if (context) *context = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return in_context([&] { *device = 0; });
}

CUresult cuCtxGetId(CUcontext, unsigned long long* id) {
  return in_context([&] { *id = 1; });
}

CUresult cuCtxSynchronize() {
  return in_context([] {});
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  const auto load = [&] {
    require_no_capture("loading code");
    *library = new CUlib_st(image);
  };
  return guard(load, CUDA_ERROR_INVALID_IMAGE);
}

CUresult cuLibraryUnload(CUlibrary library) {
  return guard([&] { delete library; });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return guard([&] { *kernel = reinterpret_cast<CUkernel>(&library->kernel(name)); }, CUDA_ERROR_NOT_FOUND);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return in_context([&] { *function = reinterpret_cast<CUfunction>(kernel); });
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel handle, CUdevice device) {
  return on_device(device, [&] {
    Kernel& kernel = *reinterpret_cast<Kernel*>(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      if (value < 0 || value > kSharedBytesPerBlock)
        fault("a block has at most ", kSharedBytesPerBlock, " bytes of shared memory, not ", value);
      kernel.most_shared_bytes = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      kernel.allows_large_clusters = value;
    } else if (attribute != CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      fault("function attribute ", int(attribute), " is not modelled");
    }
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  const auto launch_kernel = [&] {
    const Kernel& kernel = *reinterpret_cast<const Kernel*>(function);
    alignas(CUtensorMap) static std::byte params[kMostParamsBytes];
    const size_t params_bytes = kernel.entry.params_bytes;
    if (params_bytes > sizeof params)
      fault(kernel.name, " has ", params_bytes, " bytes of parameters; the limit is ", sizeof params);
    if (captures_launch(*config, function, {static_cast<const std::byte*>(arguments[0]), params_bytes})) return;
    std::memcpy(params, arguments[0], params_bytes);
    Launch launch = configure(*config, kernel, {params, params_bytes});
    run_grid(launch);
  };
  return in_context(launch_kernel, CUDA_ERROR_LAUNCH_FAILED);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return fail(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  return in_context([&] { *address = reinterpret_cast<CUdeviceptr>(global_memory.allocate(bytes)); },
                    CUDA_ERROR_OUT_OF_MEMORY);
}

CUresult cuMemFree(CUdeviceptr address) {
  return guard([&] {
    if (address) global_memory.free(reinterpret_cast<void*>(address));
  });
}

// Every call finishes before it returns, so memory in stream order is just memory.
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return on_device(properties->location.id, [&] { *pool = reinterpret_cast<CUmemoryPool>(&primary_context); });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
  return cuMemAlloc(address, bytes);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) { return cuMemFree(address); }

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return on_device(device, [&] { *bytes = size_t{80} << 30; });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return in_context([&] { std::memmove(host_or_device_range(to, bytes), host_or_device_range(from, bytes), bytes); });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream) {
  return in_context([&] { std::memset(device_range(address, count, "a memset"), value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  return in_context([&] {
    if (captures_fill(stream, address, value, count)) return;
    if (address % sizeof value != 0) fault("a 32-bit memset at ", Hex{address}, " is not aligned");
    std::fill_n(static_cast<unsigned*>(device_range(address, count * sizeof value, "a memset")), count, value);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return in_context([&] { *stream = new CUstream_st; });
}

CUresult cuStreamDestroy(CUstream stream) {
  return guard([&] { delete stream; });
}

CUresult cuStreamSynchronize(CUstream stream) { return stream ? CUDA_SUCCESS : cuCtxSynchronize(); }

CUresult cuEventCreate(CUevent* event, unsigned) {
  return in_context([&] { *event = new CUevent_st; });
}

CUresult cuEventDestroy(CUevent event) {
  return guard([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream) {
  return guard([&] { event->recorded = std::chrono::steady_clock::now(); });
}

CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return guard(
      [&] { *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count(); });
}
