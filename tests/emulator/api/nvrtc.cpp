// NVRTC's API over the host compiler. The "cubin" is a shared object that calls this library's models.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstring>
#include <map>
#include <set>
#include <span>

#include "machine/fault.h"
#include "machine/host.h"

using namespace treadle::emulator;
namespace fs = std::filesystem;

struct _nvrtcProgram {
  std::string source;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string image;
};

namespace {

const fs::path kEmulatorDirectory = TREADLE_EMULATOR_DIRECTORY;
constexpr const char* kSourceName = "source.cu";

// Loops stay rolled, which keeps compiles short. -g1 is just enough for the file and line in a report.
const std::vector<std::string> kCompilerCommand = {TREADLE_HOST_COMPILER,
                                                   "-std=c++17",
                                                   "-O1",
                                                   "-g1",
                                                   "-w",
                                                   "-pipe",
                                                   "-shared",
                                                   "-fPIC",
                                                   "-fno-plt",
                                                   "-fvisibility=hidden",
                                                   "-fno-strict-aliasing",
                                                   "-fwrapv",
                                                   "-fno-math-errno",
                                                   "-fsanitize=integer-divide-by-zero",
                                                   "-nostdinc",
                                                   "-nostdlib",
                                                   "-Wl,-z,defs",
                                                   "-D__CUDA_ARCH__=900"};

// Changes with whatever would make a cached kernel stale.
int fingerprint() {
  std::string text = TREADLE_HOST_IDENTITY;
  for (const std::string& word : kCompilerCommand) text += word;
  for (const fs::path& header : std::set<fs::path>(fs::directory_iterator(kEmulatorDirectory / "ptx"), {}))
    text += read_file(header);
  return int(std::hash<std::string>{}(text) % 1'000'000);
}

fs::path own_path() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&own_path), &info);
  return fs::absolute(info.dli_fname);
}

bool compile(_nvrtcProgram& program, std::span<const char* const> options) {
  const TemporaryDirectory directory;
  directory.write(kSourceName, program.source);
  for (const auto& [name, text] : program.headers)
    if (!name.starts_with("ptx/")) directory.write(name, text);

  std::vector<std::string> command = kCompilerCommand;
  command.insert(command.end(),
                 {"-I.", "-I" + kEmulatorDirectory.string(), "-fdebug-prefix-map=" + directory.path().string() + "=."});
  for (const std::string option : options) {
    if (option.starts_with("-D")) command.push_back(option);
    if (option.starts_with("-I")) command.push_back("-I" + fs::absolute(option.substr(2)).string());
  }
  static const fs::path library = own_path();
  command.insert(command.end(), {"-xc++", kSourceName, "-xnone", library, "-lm", "-lc", "-lgcc", "-o", "kernel.so"});

  const ProcessResult result = run_process(command, directory);
  program.log = result.output;
  if (result.succeeded) program.image = read_file(directory.path() / "kernel.so");
  return result.succeeded;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) try {
  static const int hash = fingerprint();
  *major = 13;
  *minor = hash;
  return NVRTC_SUCCESS;
} catch (const std::exception&) {
  return NVRTC_ERROR_INTERNAL_ERROR;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_SUCCESS             ? "NVRTC_SUCCESS"
         : result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION"
                                             : "the emulator cannot read its headers in " TREADLE_EMULATOR_DIRECTORY;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int header_count,
                               const char* const* headers, const char* const* names) {
  *program = new _nvrtcProgram{source, {}, {}, {}};
  for (int i = 0; i < header_count; ++i) (*program)->headers[names[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count, const char* const* options) try {
  return compile(*program, {options, size_t(option_count)}) ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
} catch (const std::exception& error) {
  program->log = error.what();
  return NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
  *bytes = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  *bytes = program->image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  program->image.copy(image, program->image.size());
  return NVRTC_SUCCESS;
}
