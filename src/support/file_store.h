// Records on disk, one file each, named by their key. Processes share the folder without locks. Any fault here only
// loses a record.
#pragma once

#include <filesystem>
#include <optional>

#include "support/record.h"

namespace treadle {

/// TREADLE_CACHE_DIR, or the user's usual place for caches.
std::filesystem::path cache_directory();

struct FileStore {
  struct Usage {
    std::filesystem::path directory;
    int64_t entries = 0;
    int64_t bytes = 0;
    int64_t limit_bytes = 0;
  };

  /// It is not used if another user could put files there.
  std::filesystem::path directory;
  /// The user may point the store at a folder with other files in it; only those with this prefix are ours to delete.
  std::string_view prefix;
  RecordFormat format;
  int64_t limit_bytes;

  /// The fields that were inserted. Empty if there is no such record.
  std::vector<std::string> find(std::string_view key) const;
  /// Drops the records that were used longest ago once the store is over its limit.
  void insert(std::string_view key, std::vector<std::string_view> fields) const;

  Usage usage() const;
  void clear() const;
};

}  // namespace treadle
