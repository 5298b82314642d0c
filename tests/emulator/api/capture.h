// What the calls that put work on a stream ask of stream capture. They hold the device's mutex.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

namespace treadle::emulator {

/// If the stream is being captured, these two record the work and return true.
bool captures_launch(const CUlaunchConfig& config, CUfunction function, std::span<const std::byte> params);
bool captures_fill(CUstream stream, CUdeviceptr address, unsigned value, size_t count);

/// Faults during a capture in the global mode, unless this thread's own mode is relaxed.
void require_no_capture(const char* action);

}  // namespace treadle::emulator
