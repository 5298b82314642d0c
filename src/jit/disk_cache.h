// Compiled kernels on disk, one file each, named by content. Any fault here only costs a recompile.
#pragma once

#include <filesystem>
#include <optional>

#include "jit/nvrtc.h"

namespace treadle::disk_cache {

struct Usage {
  std::filesystem::path directory;
  int64_t entries = 0;
  int64_t bytes = 0;
  int64_t limit_bytes = 0;
};

/// `key` is everything that the result depends on.
std::optional<Compiled> find(std::string_view key);
/// Drops the entries that were used longest ago once the cache is over its limit.
void insert(std::string_view key, const Compiled& compiled);

Usage usage();
void clear();

}  // namespace treadle::disk_cache
