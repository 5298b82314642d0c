// A built plan: the commands that a call binds its addresses to and issues.
#pragma once

#include <atomic>
#include <mutex>
#include <variant>

#include "runtime/device.h"
#include "runtime/kernel.h"
#include "runtime/launch.h"

namespace treadle {

struct KernelLaunch {
  const Kernel* kernel;
  Launch launch;
};

struct Command {
  std::variant<KernelLaunch, Fill, HostCall, LibraryCall> work;
  int64_t scratch_offset = 0;
};

class Executable {
 public:
  Executable(std::vector<Command> commands, std::vector<Location> locations, size_t slot_count);

  const std::vector<Command>& commands() const { return commands_; }
  /// What the kernels rely on, in bytes.
  int alignment_of(int slot) const { return alignments_[slot + 1]; }

  /// Does the driver's work that `run` would otherwise do on its first call there.
  void load(int device) const;
  void run(Context context, void* const* slots, void* workspace) const;

 private:
  struct Loaded {
    void* kernel = nullptr;
    std::vector<kernels::TensorMap> maps;
  };

  static void issue(const Launch& launch, const Loaded& loaded, const Addresses& addresses, void* stream);

  std::vector<Command> commands_;
  std::vector<Location> locations_;
  std::vector<int> alignments_;  ///< The workspace's comes first.
  mutable std::mutex load_mutex_;
  mutable std::vector<Loaded> loaded_;  ///< Written once, before `ready_devices_` is.
  mutable std::atomic<uint64_t> ready_devices_ = 0;
};

}  // namespace treadle
