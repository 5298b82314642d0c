// Every call to the operating system that the C++ library does not cover.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

/// Nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);
/// Throws unless it is unset or a whole number.
int64_t environment_number(const char* name, int64_t fallback);

int usable_cores();

std::optional<std::string> read_file(const std::filesystem::path& path);
/// Readers see the old contents or the new, never a part.
bool write_file_atomically(const std::filesystem::path& path, std::string_view contents);
/// Makes it if need be. False if that fails, or if another user could put files there.
bool make_private_directory(const std::filesystem::path& path);

/// A shared library, which stays loaded.
class Library {
 public:
  /// Takes the path in the environment variable `override` if that is set. Otherwise looks for each name among the
  /// libraries that the process has, then in TREADLE_LIBRARY_PATH, by the loader's rules, and in the CUDA toolkit.
  Library(const char* override, const std::vector<std::string>& names);

  explicit operator bool() const { return handle_ != nullptr; }
  /// Where it was found, or else where it was sought.
  const std::string& whereabouts() const { return whereabouts_; }
  void* symbol(const char* name) const;

 private:
  bool open(const std::string& path, bool only_if_loaded);

  void* handle_ = nullptr;
  std::string whereabouts_;
};

// Two levels, so that a header's versioning macros (cuMemAlloc is cuMemAlloc_v2) expand before they become text.
#define TREADLE_SYMBOL_TEXT(function) #function
#define TREADLE_SYMBOL(function) TREADLE_SYMBOL_TEXT(function)

}  // namespace treadle
