#include "jit/kernel_files.h"

#include "support/error.h"
#include "support/hash.h"
#include "support/system.h"

namespace treadle {
namespace {

struct EmbeddedFile {
  std::string_view path;
  const char* text;
};

constexpr EmbeddedFile kEmbeddedFiles[] = {
#include "embedded_kernels.inc"
};

std::string text_of(const std::string& path) {
  const auto folder = environment("TREADLE_KERNEL_DIR");
  if (folder) {
    if (auto text = read_file(std::filesystem::path(*folder) / path)) return std::move(*text);
  } else {
    for (const EmbeddedFile& file : kEmbeddedFiles) {
      if (file.path == path) return file.text;
    }
  }
  fail(Status::NVRTC_COMPILATION_FAILED, "the kernel file '{}' is not in {}", path,
       folder ? format("TREADLE_KERNEL_DIR ({})", *folder) : "the library");
}

void add_includes(std::string_view text, KernelFiles& files) {
  constexpr std::string_view kDirective = "#include \"";
  for (size_t at = 0; (at = text.find(kDirective, at)) != std::string_view::npos;) {
    const bool starts_line = at == 0 || text[at - 1] == '\n';
    at += kDirective.size();
    const std::string path(text.substr(at, text.find('"', at) - at));
    if (starts_line && !files.contains(path)) add_includes(files[path] = text_of(path), files);
  }
}

}  // namespace

KernelFiles files_included_by(std::string_view source) {
  KernelFiles files;
  add_includes(source, files);
  return files;
}

uint64_t hash_of(const KernelFiles& files) {
  Hasher hasher;
  for (const auto& [path, text] : files) hasher.add(path).add(text);
  return hasher.value();
}

}  // namespace treadle
