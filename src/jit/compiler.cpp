#include "jit/compiler.h"

#include <atomic>
#include <unordered_map>

#include "jit/disk_cache.h"
#include "support/error.h"
#include "support/log.h"

namespace treadle {
namespace {

struct Entry {
  std::mutex mutex;
  std::unique_ptr<Kernel> kernel;
};

std::atomic<int64_t> compiled_count, disk_count;

Entry& entry_of(const KernelSource& source, int arch) {
  static std::mutex mutex;
  static auto* const entries = new std::unordered_map<std::string, Entry>;
  const std::string key = std::to_string(arch) + source.text;
  const std::scoped_lock lock(mutex);
  return (*entries)[key];
}

std::string identity_of(const KernelSource& source, int arch, const KernelFiles& files) {
  return format("sm_{} {:016x}\n{}", arch, hash_of(files), source.text);
}

Compiled find_or_compile(const KernelSource& source, int arch) {
  const KernelFiles files = files_included_by(source.text);
  const std::vector<std::string> options = compiler_options(arch);
  const std::string key =
      format("NVRTC {} {} {}", nvrtc_version(), join(options, " "), identity_of(source, arch, files));
  if (auto cached = disk_cache::find(key)) {
    ++disk_count;
    return std::move(*cached);
  }
  const ProfilerRange range("treadle: compile");
  Compiled compiled = run_nvrtc(source, files, options);
  ++compiled_count;
  disk_cache::insert(key, compiled);
  return compiled;
}

}  // namespace

const Kernel& compile(const KernelSource& source, int arch) {
  Entry& entry = entry_of(source, arch);
  const std::scoped_lock lock(entry.mutex);
  if (!entry.kernel) {
    Compiled compiled = find_or_compile(source, arch);
    TREADLE_LOG("kernel {} for sm_{}:\n{}\n{}", source.name, arch, source.text, compiled.report);
    entry.kernel = std::make_unique<Kernel>(source.name, std::move(compiled.binary), std::move(compiled.report));
  }
  return *entry.kernel;
}

const Kernel* find_compiled(const KernelSource& source, int arch) {
  Entry& entry = entry_of(source, arch);
  const std::unique_lock lock(entry.mutex, std::try_to_lock);
  return lock ? entry.kernel.get() : nullptr;
}

std::string kernel_identity(const KernelSource& source, int arch) {
  return identity_of(source, arch, files_included_by(source.text));
}

void adopt_kernel(const KernelSource& source, int arch, std::unique_ptr<Kernel> kernel, int device) {
  Entry& entry = entry_of(source, arch);
  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel) return;
  try {
    if (device >= 0) kernel->load(device);
    entry.kernel = std::move(kernel);
  } catch (const Error& error) {
    TREADLE_LOG("compiling {} again, because its stored binary did not load: {}", source.name, error.what());
  }
}

CompilerCounts compiler_counts() { return {compiled_count, disk_count}; }

}  // namespace treadle
