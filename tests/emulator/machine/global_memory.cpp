#include "machine/global_memory.h"

#include <sys/mman.h>

#include <cstring>

#include "machine/fault.h"

namespace treadle::emulator {
namespace {

// The driver promises no more alignment than this, so give no more.
constexpr size_t kAlignment = 256;

}  // namespace

void* GlobalMemory::allocate(size_t bytes) {
  if (bytes > size_t(80) << 30) fault("the device has less than ", bytes, " bytes of memory");
  void* mapping = mmap(nullptr, kGapBytes + kAlignment + bytes + kGapBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) fault("the host has no room for ", bytes, " bytes of device memory");
  void* pointer = static_cast<char*>(mapping) + kGapBytes + kAlignment;
  std::memset(pointer, kPoison, bytes);
  const auto begin = reinterpret_cast<uintptr_t>(pointer);
  allocations_[reinterpret_cast<uintptr_t>(mapping)] = {begin, begin + bytes};
  return pointer;
}

void GlobalMemory::free(void* pointer) {
  const auto found = allocations_.find(reinterpret_cast<uintptr_t>(pointer) - kAlignment - kGapBytes);
  if (found == allocations_.end()) fault(pointer, " is not the start of an allocation");
  munmap(reinterpret_cast<void*>(found->first), found->second.end + kGapBytes - found->first);
  allocations_.erase(found);
  recent_ = {};
}

GlobalMemory::Allocation* GlobalMemory::nearby(uintptr_t address) {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return address < allocation.end + kGapBytes ? &allocation : nullptr;
}

GlobalMemory::Allocation& GlobalMemory::search(uintptr_t address, size_t bytes, const char* action) {
  Allocation* allocation = nearby(address);
  if (!allocation) fault(action, " of ", bytes, " bytes at ", Hex{address}, " is outside device memory");
  if (!allocation->holds(address, bytes))
    fault(action, " of ", bytes, " bytes at offset ", intptr_t(address - allocation->begin),
          " is outside the allocation of ", allocation->end - allocation->begin, " bytes at ", Hex{allocation->begin});
  return *allocation;
}

}  // namespace treadle::emulator
