#include "runtime/kernel.h"

#include "runtime/device.h"
#include "runtime/driver.h"

namespace treadle {

void* Kernel::load(int device) const {
  const std::scoped_lock lock(mutex_);
  const uint64_t device_bit = uint64_t{1} << device;
  if ((ready_devices_ & device_bit) != 0) return handle_;

  const DeviceScope scope(device);
  const OutsideCapture setting_up;
  auto* kernel = static_cast<CUkernel>(handle_);
  if (kernel == nullptr) {
    CUlibrary library = nullptr;
    TREADLE_CUDA(cuLibraryLoadData, &library, binary_.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    TREADLE_CUDA(cuLibraryGetKernel, &kernel, library, name_.c_str());
    handle_ = kernel;
  }
  TREADLE_CUDA(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               target_of(device).shared_bytes_per_block, kernel, device);
  // The driver would otherwise load the code during the first launch.
  CUfunction function = nullptr;
  TREADLE_CUDA(cuKernelGetFunction, &function, kernel);
  ready_devices_ |= device_bit;
  return handle_;
}

}  // namespace treadle
