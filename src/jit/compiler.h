// Source to kernel, through the process's cache and the one on disk. It needs no device.
#pragma once

#include <memory>

#include "jit/source.h"
#include "runtime/kernel.h"

namespace treadle {

/// Threads that ask for one kernel at once share one compilation. The result lives as long as the process.
const Kernel& compile(const KernelSource& source, int arch);

/// The same, if that needs no work and no wait; else null.
const Kernel* find_compiled(const KernelSource& source, int arch);

/// What a kernel's binary depends on, besides the compiler: the architecture, the source and the files it includes.
std::string kernel_identity(const KernelSource& source, int arch);

/// Makes `compile` return a kernel that was stored with a plan, unless it has one already or the device (an ordinal, or
/// negative for none) cannot load it.
void adopt_kernel(const KernelSource& source, int arch, std::unique_ptr<Kernel> kernel, int device);

struct CompilerCounts {
  int64_t compiled;
  int64_t read_from_disk;
};
CompilerCounts compiler_counts();

}  // namespace treadle
