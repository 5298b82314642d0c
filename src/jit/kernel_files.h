// The files of kernels/: those embedded in the library, or an edited copy in TREADLE_KERNEL_DIR.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace treadle {

/// Path to text.
using KernelFiles = std::map<std::string, std::string>;

/// The files that `source` includes, directly or not.
KernelFiles files_included_by(std::string_view source);
uint64_t hash_of(const KernelFiles& files);

}  // namespace treadle
