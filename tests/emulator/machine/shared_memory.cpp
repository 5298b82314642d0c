#include "machine/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "machine/machine.h"

namespace treadle::emulator {

SharedMemory::SharedMemory(uint32_t bytes)
    : bytes_(bytes, kPoison), last_writes_(kernels::ceil_div(bytes, kChunkBytes)) {}

const uint8_t* SharedMemory::read(uint32_t address, uint32_t bytes) {
  const uint8_t* data = locate(address, bytes, bytes, "a read");
  require_landed(offset_of(address), "a read");
  return data;
}

uint8_t* SharedMemory::write(uint32_t address, uint32_t bytes, const Thread& writer) {
  uint8_t* data = locate(address, bytes, bytes, "a write");
  require_landed(offset_of(address), "a write");
  last_writes_[offset_of(address) / kChunkBytes] = {tick(), &writer};
  return data;
}

void SharedMemory::begin_copy(uint32_t address, uint32_t bytes, const char* action) {
  std::memset(locate(address, bytes, std::min(bytes, kChunkBytes), action), kPoison, bytes);
  const uint32_t first = offset_of(address);
  for (uint32_t offset = first; offset + kChunkBytes <= first + bytes; offset += kChunkBytes) {
    require_landed(offset, action);
    last_writes_[offset / kChunkBytes].time = kInFlight;
  }
}

void SharedMemory::land_copy(uint32_t address, const uint8_t* data, uint32_t bytes, const Thread* writer) {
  const uint32_t offset = offset_of(address);
  std::memcpy(bytes_.data() + offset, data, bytes);
  std::fill_n(last_writes_.begin() + offset / kChunkBytes, kernels::ceil_div(bytes, kChunkBytes),
              Write{tick(), writer});
}

void SharedMemory::report_bad_address(uint32_t offset, uint32_t bytes, uint32_t alignment, const char* action) const {
  if (offset % alignment != 0)
    fault(action, " at shared offset ", int32_t(offset), " is not aligned to ", alignment, " bytes");
  fault(action, " of ", bytes, " bytes at shared offset ", int32_t(offset), " is outside the block's ", bytes_.size(),
        " bytes of shared memory");
}

void SharedMemory::require_landed(uint32_t offset, const char* action) const {
  if (last_writes_[offset / kChunkBytes].time == kInFlight)
    fault(action, " at shared offset ", offset, " races with an asynchronous copy to it that nobody has waited for");
}

// The fence may come from the writer, before the barrier, or from the thread that issues the read, after it.
void SharedMemory::check_async_read(uint32_t offset, const AsyncReader& reader) {
  require_landed(offset, reader.name);
  Write& write = last_writes_[offset / kChunkBytes];
  if (write.time > reader.issued)
    fault("shared offset ", offset, " was written by ",
          write.unfenced_writer ? write.unfenced_writer->name() : "an asynchronous copy", " while ", reader.name,
          " that reads it was in flight");
  const std::vector<Time>& fences = write.unfenced_writer->proxy_fences;
  const auto fence = std::upper_bound(fences.begin(), fences.end(), write.time);
  if (fence != fences.end() && *fence < reader.issued)
    write.unfenced_writer = nullptr;
  else if (reader.fenced < write.time)
    fault(reader.name, " reads shared offset ", offset, ", which ", write.unfenced_writer->name(),
          " wrote with no fence_proxy_async since");
}

}  // namespace treadle::emulator
