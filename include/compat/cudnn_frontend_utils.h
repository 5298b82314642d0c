// The original's namespace, enumerations, macros and helpers, as aliases of treadle's. See docs/migration.md.
#pragma once

// Programs lean on the original to include these.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cudnn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>

#ifdef NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#include <dlfcn.h>
#endif

#if defined(TREADLE_GLOBAL_JSON) && !defined(CUDNN_FRONTEND_SKIP_JSON_LIB)
#include <nlohmann/json.hpp>
using json = nlohmann::json;
#endif

#include "treadle/device.hpp"

#define CUDNN_FRONTEND_VERSION TREADLE_API_LEVEL
#define CUDNN_FRONTEND_MAJOR_VERSION (TREADLE_API_LEVEL / 10000)
#define CUDNN_FRONTEND_MINOR_VERSION (TREADLE_API_LEVEL / 100 % 100)
#define CUDNN_FRONTEND_PATCH_VERSION (TREADLE_API_LEVEL % 100)

#define CHECK_CUDNN_FRONTEND_ERROR(expression) TREADLE_RETURN_IF_BAD(expression)
#define RETURN_CUDNN_FRONTEND_ERROR_IF(condition, code, message) \
  do {                                                           \
    if (condition) return {code, message};                       \
  } while (false)

namespace cudnn_frontend {

using namespace treadle;  // NOLINT(google-build-using-namespace)

#ifdef NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
/// The program defines it, and opens cuDNN.
extern void* cudnn_dlhandle;
#endif

/// For programs to throw. treadle's C++ interface throws neither.
class cudnnGraphNotSupportedException : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class cudnnException : public std::runtime_error {
 public:
  cudnnException(const char* message, cudnnStatus_t status) : std::runtime_error(message), error_status(status) {}
  cudnnStatus_t getCudnnStatus() const { return error_status; }

  cudnnStatus_t error_status;
};

}  // namespace cudnn_frontend

/// The program's handle comes from cuDNN, so cuDNN knows its stream. Its device is the current one.
template <>
struct treadle::HandleTraits<cudnnContext> {
  static treadle_context context(cudnnHandle_t handle) {
#ifdef NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
    static const auto get_stream =
        reinterpret_cast<decltype(&cudnnGetStream)>(dlsym(cudnn_frontend::cudnn_dlhandle, "cudnnGetStream"));
#else
    constexpr auto get_stream = &cudnnGetStream;
#endif
    cudaStream_t stream = nullptr;
    get_stream(handle, &stream);
    return {TREADLE_DEVICE_CURRENT, stream};
  }
};

namespace treadle::detail {

/// The level of cuDNN's features that treadle implements, whichever cuDNN is installed.
inline size_t get_backend_version() { return TREADLE_BACKEND_LEVEL; }

/// Before version 9 the major number counted thousands.
inline std::string convert_version_to_str(size_t version) {
  const size_t major_unit = version < 10000 ? 1000 : 10000;
  return std::to_string(version / major_unit) + "." + std::to_string(version % major_unit / 100) + "." +
         std::to_string(version % 100);
}

inline size_t get_element_size_in_bits(DataType_t type) {
  switch (type) {
    case DataType_t::NOT_SET: return 0;
    case DataType_t::BOOLEAN: return 1;
    case DataType_t::FP4_E2M1:
    case DataType_t::INT4: return 4;
    case DataType_t::INT8:
    case DataType_t::UINT8:
    case DataType_t::FP8_E4M3:
    case DataType_t::FP8_E5M2:
    case DataType_t::FP8_E8M0: return 8;
    case DataType_t::HALF:
    case DataType_t::BFLOAT16: return 16;
    case DataType_t::FLOAT:
    case DataType_t::FAST_FLOAT_FOR_FP8:
    case DataType_t::INT32:
    case DataType_t::INT8x4:
    case DataType_t::UINT8x4: return 32;
    case DataType_t::DOUBLE:
    case DataType_t::INT64:
    case DataType_t::COMPLEX_FP32: return 64;
    case DataType_t::COMPLEX_FP64: return 128;
    case DataType_t::INT8x32: return 256;
  }
  return 0;
}

}  // namespace treadle::detail
