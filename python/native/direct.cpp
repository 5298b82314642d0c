// The direct calls, on addresses. treadle/direct.py turns arrays into those.
#include "treadle/direct.hpp"

#include "common.h"

namespace treadle::python {
namespace {

void check_arguments(const error_t& error) {
  if (error.code == error_code_t::INVALID_VALUE) throw std::invalid_argument(error.err_msg);
  check(error);
}

template <class Call>
void call_on(int64_t handle, Call call) {
  const Handle context = context_of(handle);
  const nb::gil_scoped_release unlocked;
  check_arguments(call(context));
}

float* floats(uintptr_t address) { return static_cast<float*>(pointer(address)); }

template <auto kGemm>
void gemm(int64_t handle, int64_t m, int64_t n, int64_t k, float alpha, uintptr_t a, int64_t lda, uintptr_t b,
          int64_t ldb, float beta, uintptr_t c, int64_t ldc, const std::string& algorithm) {
  call_on(handle, [&](Handle context) {
    return kGemm(context, m, n, k, alpha, floats(a), lda, floats(b), ldb, beta, floats(c), ldc, algorithm.c_str());
  });
}

}  // namespace

void bind_direct_calls(nb::module_& module) {
  module.def("sgemm", gemm<sgemm>).def("tf32_gemm", gemm<tf32_gemm>).def("hgemm", gemm<hgemm>);
  module.def("gemv", [](int64_t handle, int64_t m, int64_t n, float alpha, uintptr_t a, int64_t lda, uintptr_t x,
                        float beta, uintptr_t y, const std::string& algorithm) {
    call_on(handle, [&](Handle context) {
      return gemv(context, m, n, alpha, floats(a), lda, floats(x), beta, floats(y), algorithm.c_str());
    });
  });
  module.def("reduce_sum", [](int64_t handle, int64_t n, uintptr_t x, uintptr_t sum, const std::string& algorithm) {
    call_on(handle, [&](Handle context) { return reduce_sum(context, n, floats(x), floats(sum), algorithm.c_str()); });
  });
  module.def("algorithms", [](int64_t handle, const std::string& call) {
    std::vector<std::string> names;
    call_on(handle, [&](Handle context) { return algorithms(context, call.c_str(), names); });
    return names;
  });

  nb::class_<DeviceInfo>(module, "DeviceInfo", "A GPU. Its architecture is the compute capability times ten.")
      .def_ro("device", &DeviceInfo::device)
      .def_prop_ro("name", [](const DeviceInfo& info) { return std::string(info.name); })
      .def_ro("architecture", &DeviceInfo::architecture)
      .def_ro("sm_count", &DeviceInfo::sm_count)
      .def_ro("shared_bytes_per_block", &DeviceInfo::shared_bytes_per_block)
      .def_ro("l2_bytes", &DeviceInfo::l2_bytes)
      .def_ro("memory_bytes", &DeviceInfo::memory_bytes)
      .def("__repr__", [](const DeviceInfo& info) {
        return nb::str("<cuda:{} {}: sm_{}, {} SMs, {} GiB>")
            .format(info.device, std::string(info.name), info.architecture, info.sm_count, info.memory_bytes >> 30);
      });
  module.def(
      "query_devices",
      [] {
        std::vector<DeviceInfo> devices;
        check(query_devices(devices));
        return devices;
      },
      "Every GPU; none where there is no driver.");
}

}  // namespace treadle::python
