#include "runtime/stream_memory.h"

#include <array>
#include <mutex>

namespace treadle {
namespace {

/// The device's own pool gives all its memory back at each synchronisation, and mapping it again is slow.
CUmemoryPool pool_on(int device) {
  static std::mutex mutex;
  static std::array<CUmemoryPool, kMaxDevices> pools{};
  const std::scoped_lock lock(mutex);
  if (pools[device] == nullptr) {
    const OutsideCapture setting_up;
    const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    cuuint64_t kept_bytes = cuuint64_t{1} << 30;
    TREADLE_CUDA(cuMemPoolCreate, &pools[device], &properties);
    TREADLE_CUDA(cuMemPoolSetAttribute, pools[device], CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes);
  }
  return pools[device];
}

}  // namespace

StreamMemory::StreamMemory(Context context, int64_t bytes) : context_(context) {
  if (context.device == kCpuDevice || bytes == 0) {
    address_ = allocate(context.device, bytes);
    return;
  }
  scope_.emplace(context.device);
  CUdeviceptr address = 0;
  TREADLE_CUDA(cuMemAllocFromPoolAsync, &address, bytes, pool_on(context.device),
               static_cast<CUstream>(context.stream));
  address_ = reinterpret_cast<void*>(address);
}

StreamMemory::~StreamMemory() {
  if (context_.device == kCpuDevice || address_ == nullptr) {
    deallocate(context_.device, address_);
    return;
  }
  // If the stream has failed, the call that failed reports it.
  driver().cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(address_), static_cast<CUstream>(context_.stream));
}

}  // namespace treadle
