#include "machine/host.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "machine/fault.h"

namespace treadle::emulator {

namespace fs = std::filesystem;

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = fs::temp_directory_path() / "treadle-emulator-XXXXXX";
  if (!mkdtemp(pattern.data())) fault("cannot create ", pattern, ": ", std::strerror(errno));
  path_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TemporaryDirectory::write(const fs::path& name, std::string_view contents) const {
  if (name.is_absolute() || *name.lexically_normal().begin() == "..")
    fault("the file name ", name, " leaves its folder");
  const fs::path path = path_ / name;
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path, std::ios::binary) << contents << std::flush)) fault("cannot write ", path);
  return path;
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) fault("cannot read ", path);
  return concat(file.rdbuf());
}

ProcessResult run_process(std::vector<std::string> arguments, const TemporaryDirectory& directory) {
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  const fs::path output = directory.write("process-output", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawn_file_actions_addchdir_np(&actions, directory.path().c_str());
  pid_t process;
  const int error = posix_spawnp(&process, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) return {false, concat("cannot run ", arguments[0], ": ", std::strerror(error))};

  int status = -1;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) {
  }
  return {status == 0, read_file(output)};
}

}  // namespace treadle::emulator
