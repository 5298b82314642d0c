// A compiled kernel, and its handle once a device needs it.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace treadle {

/// It is never unloaded, because a CUDA graph may launch it after the plan that captured it is gone.
class Kernel {
 public:
  Kernel(std::string name, std::string binary, std::string report)
      : name_(std::move(name)), binary_(std::move(binary)), report_(std::move(report)) {}

  const std::string& name() const { return name_; }
  const std::string& binary() const { return binary_; }
  /// What the compiler said: registers, spills, serialised instructions.
  const std::string& report() const { return report_; }

  /// Makes it ready on a device, and returns its CUkernel, which is the same on all.
  void* load(int device) const;

 private:
  std::string name_, binary_, report_;
  mutable std::mutex mutex_;
  mutable void* handle_ = nullptr;
  mutable uint64_t ready_devices_ = 0;
};

}  // namespace treadle
