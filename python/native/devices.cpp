// Handles, device memory, and the small records that go with planning.
#include <charconv>

#include "buffer.h"

namespace treadle::python {
namespace {

/// A handle is a key here and not an address, so that a stale or foreign one is an error. The GIL guards the table.
std::unordered_map<int64_t, Handle> handles;
int64_t latest_handle = 0;

Handle& entry(int64_t handle) {
  const auto found = handles.find(handle);
  if (found == handles.end()) {
    raise_error(error_code_t::HANDLE_ERROR,
                "handle " + std::to_string(handle) + " did not come from treadle.create_handle(), or was destroyed");
  }
  return found->second;
}

Handle resolve(int32_t device) {
  check(detail::call(&Library::device_resolve, device, &device));
  return {device, nullptr};
}

Handle resolve(nb::handle device) {
  if (device.is_none()) return default_context();
  const std::string name = nb::str(device).c_str();
  if (name == "cpu") return Handle::cpu();
  if (name == "cuda") {
    const Handle current = default_context();
    return current.device != TREADLE_DEVICE_CPU ? current : resolve(0);  // Which says why there is no GPU.
  }
  int32_t ordinal = -1;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + (name.starts_with("cuda:") ? 5 : 0), end, ordinal).ptr != end || ordinal < 0) {
    throw std::invalid_argument("the device is '" + name + "', but must be 'cpu', 'cuda', 'cuda:N' or an ordinal");
  }
  return resolve(ordinal);
}

void bind_handles(nb::module_& module) {
  module.def(
      "create_handle",
      [](nb::handle device) {
        handles.emplace(latest_handle + 1, resolve(device));
        return ++latest_handle;
      },
      "device"_a = nb::none(),
      "A device and a stream. The device is 'cpu', 'cuda', 'cuda:N' or an ordinal; by default it is the current GPU, "
      "or the CPU where there is none.");
  module.def(
      "destroy_handle",
      [](int64_t handle) {
        entry(handle);
        handles.erase(handle);
      },
      "handle"_a);
  module.def(
      "set_stream", [](int64_t handle, uintptr_t stream) { entry(handle).stream = pointer(stream); }, "handle"_a,
      "stream"_a, "The stream is an address, such as torch.cuda.Stream.cuda_stream. 0 is the default stream.");
  module.def(
      "get_stream", [](int64_t handle) { return reinterpret_cast<uintptr_t>(entry(handle).stream); }, "handle"_a);
  module.def(
      "get_device", [](int64_t handle) { return device_name(entry(handle).device); }, "handle"_a, "'cpu' or 'cuda:N'.");
}

template <class Function, class... Arguments>
void call_on(int64_t handle, Function Library::* function, Arguments... arguments) {
  const treadle_context context = entry(handle);
  const nb::gil_scoped_release unlocked;
  check(detail::call(function, context, arguments...));
}

void bind_memory(nb::module_& module) {
  module.def(
      "allocate",
      [](int64_t handle, size_t bytes) {
        void* address = nullptr;
        call_on(handle, &Library::allocate, bytes, &address);
        return reinterpret_cast<uintptr_t>(address);
      },
      "handle"_a, "size"_a, "The address of new memory on the handle's device.");
  module.def(
      "free", [](int64_t handle, uintptr_t address) { call_on(handle, &Library::free, pointer(address)); }, "handle"_a,
      "address"_a);
  module.def(
      "copy",
      [](int64_t handle, uintptr_t to, uintptr_t from, size_t bytes) {
        call_on(handle, &Library::copy, pointer(to), pointer(from), bytes);
      },
      "handle"_a, "to"_a, "source"_a, "size"_a, "Copies bytes between addresses, and waits for the handle's stream.");
  module.def("synchronize", [](int64_t handle) { call_on(handle, &Library::synchronize); }, "handle"_a);
}

void bind_records(nb::module_& module) {
  nb::class_<KernelCache>(module, "kernel_cache", "Holds nothing: all graphs share their kernels.")
      .def("serialize",
           [](const KernelCache& cache) {
             std::string json;
             check(cache.to_json(json));
             return json;
           })
      .def("deserialize", [](KernelCache& cache, const std::string& json) { check(cache.from_json(json)); });
  module.def("create_kernel_cache", [] { return KernelCache(); });

  nb::class_<DeviceProperties>(module, "device_properties", "A GPU's description, for building where it is not.")
      .def("serialize", &DeviceProperties::json);
  module.def(
      "create_device_properties",
      [](int32_t device) {
        DeviceProperties properties;
        check(properties.set_device_id(device).build());
        return properties;
      },
      "device_id"_a = 0);
  module.def(
      "create_device_properties",
      [](const std::string& json) {
        DeviceProperties properties;
        check(properties.deserialize({json.begin(), json.end()}));
        return properties;
      },
      "json_str"_a);

  nb::class_<Knob>(module, "knob")
      .def(nb::init<KnobType_t, int64_t, int64_t, int64_t>(), "knob_type"_a, "max_value"_a, "min_value"_a, "stride"_a)
      .def_ro("type", &Knob::type)
      .def_ro("max_value", &Knob::maxValue)
      .def_ro("min_value", &Knob::minValue)
      .def_ro("stride", &Knob::stride)
      .def("__repr__", [](const Knob& knob) {
        return nb::str("knob({}, max_value={}, min_value={}, stride={})")
            .format(knob.type, knob.maxValue, knob.minValue, knob.stride);
      });
}

}  // namespace

Handle context_of(int64_t handle) { return entry(handle); }

Handle default_context() { return resolve(TREADLE_DEVICE_CURRENT); }

void bind_devices(nb::module_& module) {
  bind_handles(module);
  bind_memory(module);
  bind_records(module);
}

}  // namespace treadle::python
