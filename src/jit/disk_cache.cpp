#include "jit/disk_cache.h"

#include <algorithm>

namespace treadle::disk_cache {
namespace {

FileStore store() {
  return {.directory = cache_directory() / "kernels",
          .prefix = "treadle-kernel-",
          .format = {"cached kernel", "TRDLKERN", 1},
          .limit_bytes = std::clamp<int64_t>(environment_number("TREADLE_CACHE_LIMIT_MB", 1024), 0, INT32_MAX) << 20};
}

}  // namespace

std::optional<Compiled> find(std::string_view key) {
  std::vector<std::string> fields = store().find(key);
  if (fields.size() != 2) return std::nullopt;
  return Compiled{std::move(fields[0]), std::move(fields[1])};
}

void insert(std::string_view key, const Compiled& compiled) { store().insert(key, {compiled.binary, compiled.report}); }

FileStore::Usage usage() { return store().usage(); }

void clear() { store().clear(); }

}  // namespace treadle::disk_cache
