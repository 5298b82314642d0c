// Products and sums in one call, with no graph. Matrices are row-major. See docs/direct.md.
#pragma once

#include <string>
#include <vector>

#include "treadle/device.hpp"

namespace treadle {
inline namespace calls {

/// c[m, n] = alpha * a[m, k] * b[k, n] + beta * c, to the accuracy of fp32.
inline error_t sgemm(Handle handle, int64_t m, int64_t n, int64_t k, float alpha, const float* a, int64_t lda,
                     const float* b, int64_t ldb, float beta, float* c, int64_t ldc, const char* algorithm = nullptr) {
  return detail::call(&detail::Library::sgemm, handle, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

/// The same, but a and b may be rounded to TF32.
inline error_t tf32_gemm(Handle handle, int64_t m, int64_t n, int64_t k, float alpha, const float* a, int64_t lda,
                         const float* b, int64_t ldb, float beta, float* c, int64_t ldc,
                         const char* algorithm = nullptr) {
  return detail::call(&detail::Library::tf32_gemm, handle, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

/// The same, with a and b in fp16.
inline error_t hgemm(Handle handle, int64_t m, int64_t n, int64_t k, float alpha, const void* a, int64_t lda,
                     const void* b, int64_t ldb, float beta, float* c, int64_t ldc, const char* algorithm = nullptr) {
  return detail::call(&detail::Library::hgemm, handle, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, algorithm);
}

/// y[m] = alpha * a[m, n] * x[n] + beta * y.
inline error_t gemv(Handle handle, int64_t m, int64_t n, float alpha, const float* a, int64_t lda, const float* x,
                    float beta, float* y, const char* algorithm = nullptr) {
  return detail::call(&detail::Library::gemv, handle, m, n, alpha, a, lda, x, beta, y, algorithm);
}

/// `sum` is on the device, as x is.
inline error_t reduce_sum(Handle handle, int64_t n, const float* x, float* sum, const char* algorithm = nullptr) {
  return detail::call(&detail::Library::reduce_sum, handle, n, x, sum, algorithm);
}

/// Those that one of the calls above, such as "sgemm", has on the handle's device, from the simplest up.
inline error_t algorithms(Handle handle, const char* call, std::vector<std::string>& names) {
  const char* const* found = nullptr;
  size_t count = 0;
  TREADLE_RETURN_IF_BAD(detail::call(&detail::Library::algorithms, handle.device, call, &found, &count));
  names.assign(found, found + count);
  return {};
}

using DeviceInfo = treadle_device_info;

/// Every GPU. Finding none is no failure.
inline error_t query_devices(std::vector<DeviceInfo>& devices) {
  const DeviceInfo* found = nullptr;
  size_t count = 0;
  TREADLE_RETURN_IF_BAD(detail::call(&detail::Library::query_devices, &found, &count));
  devices.assign(found, found + count);
  return {};
}

}  // namespace calls
}  // namespace treadle
