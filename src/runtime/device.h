// Devices, and what the planner needs to know of them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace treadle {

inline constexpr int kCpuDevice = -1;
inline constexpr int kCurrentDevice = -2;
inline constexpr int kMaxDevices = 64;

/// A device and the stream on it.
struct Context {
  int device = kCurrentDevice;
  void* stream = nullptr;
};

/// What plans are made for. It need not be present.
struct Target {
  std::string name = "CPU";
  int arch = 0;  ///< Compute capability times ten; 0 is the CPU.
  int sm_count = 0;
  int shared_bytes_per_block = 0;
  int64_t l2_bytes = 0;
  int stand_in_arch = 0;  ///< Under TREADLE_ARCH, that of the GPU that runs the plans in the place of an `arch`.

  bool is_gpu() const { return arch != 0; }
  bool is_hopper() const { return arch == 90; }
  /// What the binaries are for.
  int device_arch() const { return stand_in_arch != 0 ? stand_in_arch : arch; }
};

/// 0 where there is no driver.
int gpu_count();
/// An ordinal or kCpuDevice. Throws if there is no such device.
int resolve_device(int device);
Target target_of(int resolved_device);
int arch_of(int resolved_device);

void* allocate(int resolved_device, size_t bytes);
void deallocate(int resolved_device, void* address);
/// Between the host and the device, either way. Returns when it is done.
void copy_and_wait(Context context, void* to, const void* from, size_t bytes);
void synchronize(Context context);

/// Whether work on the context's stream is being recorded into a CUDA graph, rather than run.
bool is_capturing(Context context);

/// The time on the device of the work that `enqueue` puts on the context's stream.
double time_microseconds(Context context, const std::function<void()>& enqueue);

}  // namespace treadle
