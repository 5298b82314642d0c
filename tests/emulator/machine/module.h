// A loaded "cubin", which here is a shared object.
#pragma once

#include <map>
#include <string>

#include "machine/fault.h"
#include "ptx/kernel.cuh"

namespace treadle::emulator {

class Module;

struct Kernel {
  const Module& module;
  std::string name;
  const kernels::ptx::model::Entry& entry;
  uint32_t most_shared_bytes = 48 << 10;
  bool allows_large_clusters = false;
};

class Module {
 public:
  explicit Module(const void* image);
  ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  Kernel& kernel(const std::string& name);

  // A line of text for each frame in this module, inlined ones included.
  std::string source_lines(const CallStack& stack) const;

 private:
  std::string image_;
  void* handle_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace treadle::emulator
