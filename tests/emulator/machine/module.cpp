#include "machine/module.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "machine/host.h"

namespace treadle::emulator {
namespace {

// The driver is not told an image's size, but the section headers come last.
std::string copy_image(const void* image) {
  if (std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) != 0) fault("the image is not an ELF file");
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  return {static_cast<const char*>(image), header.e_shoff + header.e_shnum * header.e_shentsize};
}

}  // namespace

Module::Module(const void* image) : image_(copy_image(image)) {
  const TemporaryDirectory directory;
  handle_ = dlopen(directory.write("kernel.so", image_).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle_) fault("the image was not compiled for this emulator: ", dlerror());
}

Module::~Module() { dlclose(handle_); }

Kernel& Module::kernel(const std::string& name) {
  const auto* entry = static_cast<const kernels::ptx::model::Entry*>(dlsym(handle_, name.c_str()));
  if (!entry) fault("the module has no kernel named ", name);
  return kernels_.try_emplace(name, Kernel{*this, name, *entry}).first->second;
}

std::string Module::source_lines(const CallStack& stack) const {
  link_map* own;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&own));
  const TemporaryDirectory directory;
  std::vector<std::string> command{"addr2line", "--inlines", "-e", directory.write("kernel.so", image_)};
  const size_t options = command.size();
  for (void* frame : stack) {
    Dl_info info;
    if (dladdr(frame, &info) && reinterpret_cast<uintptr_t>(info.dli_fbase) == own->l_addr)
      command.push_back(concat(Hex{reinterpret_cast<uintptr_t>(frame) - 1 - own->l_addr}));
  }
  if (command.size() == options) return "";

  std::istringstream output(run_process(command, directory).output);
  std::string lines;
  for (std::string line; std::getline(output, line);) {
    while (line.starts_with("./")) line.erase(0, 2);
    if (line.find("ptx/") == std::string::npos) lines += "\n      at " + line.substr(0, line.find(" (discriminator"));
  }
  return lines;
}

}  // namespace treadle::emulator
