// The module, its errors, and the calls that concern the whole library.
#include "common.h"

namespace treadle::python {
namespace {

class NotSupported : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

thread_local std::string last_error;

std::string report(treadle_report_kind kind) {
  const char* json = nullptr;
  check(detail::call(&Library::report, kind, &json));
  return json;
}

}  // namespace

void raise_error(error_code_t code, const std::string& message) {
  last_error = message;
  switch (code) {
    using enum error_code_t;
    case GRAPH_NOT_SUPPORTED:
    case GRAPH_EXECUTION_PLAN_CREATION_FAILED:
    case HEURISTIC_QUERY_FAILED:
    case UNSUPPORTED_GRAPH_FORMAT: throw NotSupported(message);
    case ATTRIBUTE_NOT_SET:
    case SHAPE_DEDUCTION_FAILED:
    case INVALID_TENSOR_NAME:
    case INVALID_VARIANT_PACK: throw std::invalid_argument(message);
    default: throw std::runtime_error(message);
  }
}

NB_MODULE(_compiled_module, module) {
  // A graph whose callback refers to it is a cycle that the collector cannot see, until validation breaks it.
  nb::set_leak_warnings(false);

  const nb::exception<NotSupported> not_supported(module, "cudnnGraphNotSupportedError");
  module.def("get_last_error_string", [] { return last_error; }, "The message of this thread's latest error.");

  module.attr("VERSION") = TREADLE_VERSION;
  module.attr("API_LEVEL") = TREADLE_API_LEVEL;
  module.attr("BACKEND_LEVEL") = TREADLE_BACKEND_LEVEL;
  module.def("environment_report", [] { return report(TREADLE_REPORT_ENVIRONMENT); });
  module.def("cache_report", [] { return report(TREADLE_REPORT_CACHE); });
  module.def("clear_cache", [] { check(detail::call(&Library::clear_cache)); }, "Empties the kernel cache on disk.");

  bind_enums(module);
  bind_devices(module);
  bind_direct_calls(module);
  bind_tensor(module);
  bind_node(module);
  bind_graph(module);
  bind_torch_calls(module);
}

}  // namespace treadle::python
