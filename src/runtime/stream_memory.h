// Memory that lives only as long as some work on a stream.
#pragma once

#include <optional>

#include "runtime/device.h"
#include "runtime/driver.h"

namespace treadle {

/// The work that is put on the context's stream during this object's life may use it. Neither end waits for the device,
/// and both can be captured into a CUDA graph.
class StreamMemory {
 public:
  /// The context's device is resolved.
  StreamMemory(Context context, int64_t bytes);
  ~StreamMemory();
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;

  void* address() const { return address_; }

 private:
  Context context_;
  std::optional<DeviceScope> scope_;  ///< Held throughout, as entering it may throw and the destructor must not.
  void* address_ = nullptr;
};

}  // namespace treadle
