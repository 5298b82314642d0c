#include "support/file_store.h"

#include <algorithm>

#include "support/error.h"
#include "support/hash.h"
#include "support/log.h"
#include "support/system.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

struct Entry {
  fs::file_time_type last_used;
  int64_t bytes;
  fs::path path;
};

fs::path path_of(const FileStore& store, std::string_view key) {
  return store.directory / format("{}{:016x}", store.prefix, Hasher().add(key).value());
}

bool is_usable(const fs::path& directory) {
  if (make_private_directory(directory)) return true;
  TREADLE_LOG("not using the cache in {}: it is not a folder that only this user can write", directory.string());
  return false;
}

std::vector<Entry> entries_of(const FileStore& store) {
  std::vector<Entry> found;
  std::error_code error;
  for (fs::directory_iterator file(store.directory, error); file != fs::directory_iterator(); file.increment(error)) {
    if (!file->path().filename().string().starts_with(store.prefix)) continue;
    const Entry entry{file->last_write_time(error), static_cast<int64_t>(file->file_size(error)), file->path()};
    if (!error) found.push_back(entry);
  }
  return found;
}

void shrink(const FileStore& store, int64_t limit) {
  std::vector<Entry> all = entries_of(store);
  std::ranges::sort(all, std::greater{}, &Entry::last_used);
  std::error_code ignored;
  int64_t total = 0;
  for (const Entry& entry : all) {
    total += entry.bytes;
    if (total > limit || limit == 0) fs::remove(entry.path, ignored);
  }
}

}  // namespace

fs::path cache_directory() {
  if (const auto chosen = environment("TREADLE_CACHE_DIR")) return *chosen;
  const fs::path home = environment("HOME").value_or("/nonexistent");
  return fs::path(environment("XDG_CACHE_HOME").value_or(home / ".cache")) / "treadle";
}

std::vector<std::string> FileStore::find(std::string_view key) const {
  const fs::path path = path_of(*this, key);
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored) || !is_usable(directory)) return {};
  try {
    const std::string bytes = read_file(path).value_or("");
    const std::vector<std::string_view> fields = read_record(format, bytes);
    if (fields.empty() || fields.front() != key) return {};
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return {fields.begin() + 1, fields.end()};
  } catch (const Error& error) {
    TREADLE_LOG("ignoring {}: {}", path.string(), error.what());
    return {};
  }
}

void FileStore::insert(std::string_view key, std::vector<std::string_view> fields) const {
  if (!is_usable(directory)) return;
  fields.insert(fields.begin(), key);
  const fs::path path = path_of(*this, key);
  if (!write_file_atomically(path, write_record(format, fields))) TREADLE_LOG("could not write {}", path.string());
  shrink(*this, limit_bytes);
}

FileStore::Usage FileStore::usage() const {
  Usage usage{.directory = directory, .limit_bytes = limit_bytes};
  for (const Entry& entry : entries_of(*this)) {
    ++usage.entries;
    usage.bytes += entry.bytes;
  }
  return usage;
}

void FileStore::clear() const { shrink(*this, 0); }

}  // namespace treadle
