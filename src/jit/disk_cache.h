// Compiled kernels on disk, one file each, named by content. Any fault here only costs a recompile.
#pragma once

#include <optional>

#include "jit/nvrtc.h"
#include "support/file_store.h"

namespace treadle::disk_cache {

/// `key` is everything that the result depends on.
std::optional<Compiled> find(std::string_view key);
/// Drops the entries that were used longest ago once the cache is over its limit.
void insert(std::string_view key, const Compiled& compiled);

FileStore::Usage usage();
void clear();

}  // namespace treadle::disk_cache
