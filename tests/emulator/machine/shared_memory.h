// A block's shared memory, with a record of the last write to each 16-byte chunk. The record shows when an access races
// with an asynchronous copy or product, or lacks a proxy fence.
#pragma once

#include <cstdint>
#include <vector>

namespace treadle::emulator {

struct Thread;

// Counts the events of a launch whose order matters.
using Time = uint64_t;

inline constexpr uint32_t kChunkBytes = 16;

// Where hardware puts a block's dynamic shared memory. An address also holds the block's rank, from bit kRankShift up.
inline constexpr uint32_t kSharedBase = 1024;
inline constexpr int kRankShift = 24;

// `width` is the swizzle's span in bytes; 16 leaves addresses alone.
constexpr uint32_t swizzle(uint32_t address, uint32_t width) {
  return address ^ (address >> 3 & (width - kChunkBytes));
}

// A wgmma or bulk copy that reads shared memory some time after it is issued.
struct AsyncReader {
  const char* name;
  Time issued;
  Time fenced;  // The issuing thread's last proxy fence.
};

// Addresses passed here may carry any rank. Reports give offsets from ptx::shared_base().
class SharedMemory {
 public:
  explicit SharedMemory(uint32_t bytes);

  static uint32_t offset_of(uint32_t address) { return address % (1u << kRankShift) - kSharedBase; }

  // Checks bounds and alignment only.
  uint8_t* locate(uint32_t address, uint32_t bytes, uint32_t alignment, const char* action) {
    const uint32_t offset = offset_of(address);
    if (uint64_t(offset) + bytes > bytes_.size() || offset % alignment != 0) [[unlikely]]
      report_bad_address(offset, bytes, alignment, action);
    return bytes_.data() + offset;
  }

  // Ordinary accesses of at most one chunk.
  const uint8_t* read(uint32_t address, uint32_t bytes);
  uint8_t* write(uint32_t address, uint32_t bytes, const Thread& writer);

  // An asynchronous copy poisons its destination when issued, and fills it when it lands. `writer` is null for the
  // async proxy. Sizes are whole chunks, or part of one.
  void begin_copy(uint32_t address, uint32_t bytes, const char* action);
  void land_copy(uint32_t address, const uint8_t* data, uint32_t bytes, const Thread* writer);

  const uint8_t* read_chunk(uint32_t address, const AsyncReader& reader) {
    const uint8_t* data = locate(address, kChunkBytes, kChunkBytes, reader.name);
    const Write& write = last_writes_[offset_of(address) / kChunkBytes];
    if (write.time > reader.issued || write.unfenced_writer) check_async_read(offset_of(address), reader);
    return data;
  }

 private:
  static constexpr Time kInFlight = ~Time(0);

  struct Write {
    Time time = 0;
    const Thread* unfenced_writer = nullptr;
  };

  [[noreturn]] void report_bad_address(uint32_t offset, uint32_t bytes, uint32_t alignment, const char* action) const;
  void require_landed(uint32_t offset, const char* action) const;
  void check_async_read(uint32_t offset, const AsyncReader& reader);

  std::vector<uint8_t> bytes_;
  std::vector<Write> last_writes_;
};

}  // namespace treadle::emulator
