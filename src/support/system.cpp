#include "support/system.h"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "support/error.h"

namespace treadle {

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

int64_t environment_number(const char* name, int64_t fallback) {
  const auto text = environment(name);
  if (!text) return fallback;
  int64_t number = 0;
  const char* last = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), last, number);
  if (error != std::errc{} || end != last) {
    fail(Status::INVALID_VALUE, "the environment variable {} is '{}', but must be a whole number", name, *text);
  }
  return number;
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

bool write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return false;
  const bool is_whole = write(file, contents.data(), contents.size()) == std::ssize(contents);
  if (close(file) == 0 && is_whole && rename(draft.c_str(), path.c_str()) == 0) return true;
  unlink(draft.c_str());
  return false;
}

bool make_private_directory(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  mkdir(path.c_str(), S_IRWXU);
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

Library::Library(const char* override, const std::vector<std::string>& names) {
  if (const auto path = environment(override)) {
    if (!open(*path, false)) whereabouts_ = format("{} is set, and loading it failed: {}", override, dlerror());
    return;
  }
  for (const std::string& name : names) {
    if (open(name, true)) return;
  }
  std::vector<std::string> prefixes;
  std::istringstream search_path(environment("TREADLE_LIBRARY_PATH").value_or(""));
  for (std::string folder; std::getline(search_path, folder, ':');) {
    if (!folder.empty()) prefixes.push_back(folder + "/");
  }
  prefixes.emplace_back("");
  prefixes.push_back(environment("CUDA_HOME").value_or(environment("CUDA_PATH").value_or("/usr/local/cuda")) +
                     "/lib64/");
  std::vector<std::string> sought;
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : names) {
      if (open(sought.emplace_back(prefix + name), false)) return;
    }
  }
  whereabouts_ = format("sought {}; set {} to its path", join(sought, ", "), override);
}

bool Library::open(const std::string& path, bool only_if_loaded) {
  handle_ = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL | (only_if_loaded ? RTLD_NOLOAD : 0));
  const link_map* loaded = nullptr;
  if (handle_ != nullptr && dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0)
    whereabouts_ = loaded->l_name;
  return handle_ != nullptr;
}

void* Library::symbol(const char* name) const { return handle_ != nullptr ? dlsym(handle_, name) : nullptr; }

}  // namespace treadle
