// Device memory: host pages, each allocation with exact bounds and a wide gap on either side.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

namespace treadle::emulator {

// A NaN in every floating-point format, and -1 as an integer.
inline constexpr uint8_t kPoison = 0xFF;

class GlobalMemory {
 public:
  struct Allocation {
    uintptr_t begin, end;
    uint64_t last_writer = 0;  // The number of a launch.

    bool holds(uintptr_t address, size_t bytes) const {
      return begin <= address && address <= end && bytes <= end - address;
    }
  };

  // The memory starts poisoned.
  void* allocate(size_t bytes);
  void free(void* pointer);

  // Faults unless one allocation holds all the bytes. `action` names the access in the report.
  Allocation& find(const void* pointer, size_t bytes, const char* action) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    Allocation*& recent = recent_[address / kGapBytes % recent_.size()];
    if (!recent || !recent->holds(address, bytes)) [[unlikely]]
      recent = &search(address, bytes, action);
    return *recent;
  }

  // Whether the pointer is in or just beside an allocation, and so cannot be a host pointer.
  bool is_device_pointer(const void* pointer) { return nearby(reinterpret_cast<uintptr_t>(pointer)); }

 private:
  static constexpr size_t kGapBytes = 1 << 20;

  Allocation* nearby(uintptr_t address);
  Allocation& search(uintptr_t address, size_t bytes, const char* action);

  std::map<uintptr_t, Allocation> allocations_;  // By the start of the gap before each.
  std::array<Allocation*, 251> recent_{};
};

inline GlobalMemory global_memory;

}  // namespace treadle::emulator
