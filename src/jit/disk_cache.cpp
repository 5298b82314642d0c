#include "jit/disk_cache.h"

#include <algorithm>

#include "support/error.h"
#include "support/hash.h"
#include "support/log.h"
#include "support/record.h"

namespace treadle::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr RecordFormat kFormat{"cached kernel", "TRDLKERN", 1};
// The user may point the cache at a folder with other files in it; only those with this prefix are ours to delete.
constexpr std::string_view kPrefix = "treadle-kernel-";

struct Entry {
  fs::file_time_type last_used;
  int64_t bytes;
  fs::path path;
};

fs::path directory() {
  if (const auto chosen = environment("TREADLE_CACHE_DIR")) return fs::path(*chosen) / "kernels";
  const fs::path home = environment("HOME").value_or("/nonexistent");
  return fs::path(environment("XDG_CACHE_HOME").value_or(home / ".cache")) / "treadle" / "kernels";
}

int64_t limit_bytes() {
  return std::clamp<int64_t>(environment_number("TREADLE_CACHE_LIMIT_MB", 1024), 0, INT32_MAX) << 20;
}

std::optional<fs::path> path_of(std::string_view key) {
  const fs::path folder = directory();
  if (make_private_directory(folder)) return folder / format("{}{:016x}", kPrefix, Hasher().add(key).value());
  TREADLE_LOG("not using the cache in {}: it is not a folder that only this user can write", folder.string());
  return std::nullopt;
}

std::vector<Entry> entries() {
  std::vector<Entry> found;
  std::error_code error;
  for (fs::directory_iterator file(directory(), error); file != fs::directory_iterator(); file.increment(error)) {
    if (!file->path().filename().string().starts_with(kPrefix)) continue;
    const Entry entry{file->last_write_time(error), static_cast<int64_t>(file->file_size(error)), file->path()};
    if (!error) found.push_back(entry);
  }
  return found;
}

void shrink_to(int64_t limit) {
  std::vector<Entry> all = entries();
  std::ranges::sort(all, std::greater{}, &Entry::last_used);
  std::error_code ignored;
  int64_t total = 0;
  for (const Entry& entry : all) {
    total += entry.bytes;
    if (total > limit || limit == 0) fs::remove(entry.path, ignored);
  }
}

}  // namespace

std::optional<Compiled> find(std::string_view key) {
  const auto path = path_of(key);
  if (!path) return std::nullopt;
  const auto bytes = read_file(*path);
  if (!bytes) return std::nullopt;
  try {
    const auto fields = read_record(kFormat, *bytes);
    if (fields.size() != 3 || fields[0] != key) return std::nullopt;
    std::error_code ignored;
    fs::last_write_time(*path, fs::file_time_type::clock::now(), ignored);
    return Compiled{std::string(fields[1]), std::string(fields[2])};
  } catch (const Error& error) {
    TREADLE_LOG("ignoring {}: {}", path->string(), error.what());
    return std::nullopt;
  }
}

void insert(std::string_view key, const Compiled& compiled) {
  const auto path = path_of(key);
  if (!path) return;
  if (!write_file_atomically(*path, write_record(kFormat, {key, compiled.binary, compiled.report}))) {
    TREADLE_LOG("could not write {}", path->string());
  }
  shrink_to(limit_bytes());
}

Usage usage() {
  Usage usage{.directory = directory(), .limit_bytes = limit_bytes()};
  for (const Entry& entry : entries()) {
    ++usage.entries;
    usage.bytes += entry.bytes;
  }
  return usage;
}

void clear() { shrink_to(0); }

}  // namespace treadle::disk_cache
