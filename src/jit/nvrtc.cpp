#include "jit/nvrtc.h"

#include <nvrtc.h>

#include <memory>

#include "runtime/driver.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr Status kFailed = Status::NVRTC_COMPILATION_FAILED;

#define TREADLE_NVRTC_FUNCTION(function) reinterpret_cast<decltype(&::function)>(symbol(#function))
#define TREADLE_NVRTC(function, ...) check(#function, TREADLE_NVRTC_FUNCTION(function)(__VA_ARGS__))

void* symbol(const char* name) {
  void* address = nvrtc_library().symbol(name);
  if (address == nullptr) {
    fail(kFailed,
         "NVRTC, which compiles the GPU kernels, is missing or lacks {} ({}). `pip install nvidia-cuda-nvrtc` gets it",
         name, nvrtc_library().whereabouts());
  }
  return address;
}

void check(const char* name, nvrtcResult result) {
  if (result != NVRTC_SUCCESS)
    fail(kFailed, "{} failed: {}", name, TREADLE_NVRTC_FUNCTION(nvrtcGetErrorString)(result));
}

std::string log_of(nvrtcProgram program) {
  size_t size = 0;
  TREADLE_NVRTC(nvrtcGetProgramLogSize, program, &size);
  std::string log(size, '\0');
  TREADLE_NVRTC(nvrtcGetProgramLog, program, log.data());
  log.erase(log.find_last_not_of('\0') + 1);
  return log;
}

}  // namespace

const Library& nvrtc_library() {
  static const Library* const library = new Library("TREADLE_NVRTC_LIBRARY", names_for_driver("libnvrtc.so"));
  return *library;
}

std::string nvrtc_version() {
  int major = 0, minor = 0;
  TREADLE_NVRTC(nvrtcVersion, &major, &minor);
  return format("{}.{}", major, minor);
}

std::vector<std::string> compiler_options(int arch) {
  std::vector<std::string> options{format("--gpu-architecture=sm_{}{}", arch, arch == 90 ? "a" : ""), "--std=c++17",
                                   "--device-as-default-execution-space", "--ptxas-options=-v"};
  if (environment_number("TREADLE_LINE_INFO", 0) != 0) options.emplace_back("--generate-line-info");
  return options;
}

Compiled run_nvrtc(const KernelSource& source, const KernelFiles& files, const std::vector<std::string>& options) {
  std::vector<const char*> paths, texts, flags;
  for (const auto& [path, text] : files) {
    paths.push_back(path.c_str());
    texts.push_back(text.c_str());
  }
  flags.reserve(options.size());
  for (const std::string& option : options) flags.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  TREADLE_NVRTC(nvrtcCreateProgram, &program, source.text.c_str(), (source.name + ".cu").c_str(),
                static_cast<int>(files.size()), texts.data(), paths.data());
  const std::unique_ptr<nvrtcProgram, nvrtcResult (*)(nvrtcProgram*)> owner(
      &program, TREADLE_NVRTC_FUNCTION(nvrtcDestroyProgram));
  const nvrtcResult result =
      TREADLE_NVRTC_FUNCTION(nvrtcCompileProgram)(program, static_cast<int>(flags.size()), flags.data());
  Compiled compiled{.report = log_of(program)};
  if (result != NVRTC_SUCCESS) {
    fail(kFailed, "NVRTC {} could not compile {} with {}:\n{}\nThe source was:\n{}", nvrtc_version(), source.name,
         options.front(), compiled.report, source.text);
  }
  size_t size = 0;
  TREADLE_NVRTC(nvrtcGetCUBINSize, program, &size);
  compiled.binary.resize(size);
  TREADLE_NVRTC(nvrtcGetCUBIN, program, compiled.binary.data());
  return compiled;
}

}  // namespace treadle
