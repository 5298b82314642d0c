// The container of everything binary that treadle stores: a list of byte strings with a version and a checksum.
// Layout, in little-endian 64-bit words: magic, version, total size, checksum of the rest, then (size, bytes) pairs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

struct RecordFormat {
  std::string_view what;   ///< For messages.
  std::string_view magic;  ///< 8 bytes.
  uint64_t version;
};

std::string write_record(const RecordFormat& format, const std::vector<std::string_view>& fields);

/// Views into `bytes`. Throws if those are of another kind, newer, cut short or altered.
std::vector<std::string_view> read_record(const RecordFormat& format, std::string_view bytes);

}  // namespace treadle
