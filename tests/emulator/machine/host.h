// Files and processes of the host.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace treadle::emulator {

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Creates the file, and the folders above it, and returns its path.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);

struct ProcessResult {
  bool succeeded;
  std::string output;  // Standard output and error together.
};

// Runs a program in `directory`, without a shell.
ProcessResult run_process(std::vector<std::string> arguments, const TemporaryDirectory& directory);

}  // namespace treadle::emulator
