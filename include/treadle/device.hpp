// Where a graph is planned and run.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "treadle/detail/library.hpp"

namespace treadle {
// The inline namespace keeps these apart from like-named classes inside a statically linked libtreadle.
inline namespace records {

/// Specialise it, with `static treadle_context context(Foreign*)`, to pass another library's handle as a Handle.
template <class Foreign>
struct HandleTraits;

/// A device and a stream. It owns nothing. The default is the current GPU, or the CPU where there is none.
struct Handle : treadle_context {
  Handle(std::nullptr_t = nullptr) : Handle(TREADLE_DEVICE_CURRENT, nullptr) {}  // NOLINT(google-explicit-constructor)
  Handle(treadle_context context) : treadle_context(context) {}                  // NOLINT(google-explicit-constructor)
  Handle(int32_t ordinal, void* cuda_stream) : treadle_context{ordinal, cuda_stream} {}
  template <class Foreign, class = decltype(&HandleTraits<Foreign>::context)>
  Handle(Foreign* foreign)  // NOLINT(google-explicit-constructor)
      : Handle(foreign != nullptr ? HandleTraits<Foreign>::context(foreign) : Handle()) {}

  static Handle cpu() { return {TREADLE_DEVICE_CPU, nullptr}; }
};

/// A GPU's description, with which a graph is built where that GPU is not.
class DeviceProperties {
 public:
  DeviceProperties& set_device_id(int32_t ordinal) {
    device_ = ordinal;
    return *this;
  }
  /// Asks the device.
  error_t build() {
    const char* json = nullptr;
    TREADLE_RETURN_IF_BAD(detail::call(&detail::Library::device_properties, device_, &json));
    json_ = json;
    return {};
  }
  error_t status() const {
    if (!json_.empty()) return {};
    return {error_code_t::ATTRIBUTE_NOT_SET, "the device properties are empty; call build() or deserialize() first"};
  }
  error_t serialize(std::vector<uint8_t>& bytes) const {
    bytes.assign(json_.begin(), json_.end());
    return status();
  }
  error_t deserialize(const std::vector<uint8_t>& bytes) {
    json_.assign(bytes.begin(), bytes.end());
    return status();
  }
  const std::string& json() const { return json_; }

 private:
  int32_t device_ = 0;
  std::string json_;
};

/// Holds nothing: kernels serve every shape, and all graphs share them in memory and on disk.
class KernelCache {
 public:
  bool is_finalized() const { return is_restored_; }
  error_t status() const { return {}; }
  error_t to_json(std::string& json) const {
    json = "{}";
    return {};
  }
  error_t from_json(const std::string& /*json*/) {
    if (!std::exchange(is_restored_, true)) return {};
    return {error_code_t::INVALID_VALUE, "this kernel cache has been restored already; make a new one"};
  }

 private:
  bool is_restored_ = false;
};

/// A setting of an engine, with its range. Both ends are included.
struct Knob {
  KnobType_t type = KnobType_t::NOT_SET;
  int64_t maxValue = 0;
  int64_t minValue = 0;
  int64_t stride = 0;

  Knob(KnobType_t kind, int64_t highest, int64_t lowest, int64_t step)
      : type(kind), maxValue(highest), minValue(lowest), stride(step) {}
};

}  // namespace records
}  // namespace treadle
