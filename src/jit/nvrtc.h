// NVRTC, loaded at run time.
#pragma once

#include <string>
#include <vector>

#include "jit/kernel_files.h"
#include "jit/source.h"
#include "support/system.h"

namespace treadle {

struct Compiled {
  std::string binary;
  std::string report;
};

const Library& nvrtc_library();
/// "13.0". Throws if there is no NVRTC.
std::string nvrtc_version();

std::vector<std::string> compiler_options(int arch);
Compiled run_nvrtc(const KernelSource& source, const KernelFiles& files, const std::vector<std::string>& options);

}  // namespace treadle
