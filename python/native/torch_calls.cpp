// A call of a PyTorch function, from its arguments to the launch. PyTorch is reached only through DLPack and through
// the callables that treadle/torch/graph_op.py hands over, so one binary serves all of its versions.
#include "buffer.h"
#include "pygraph.h"

namespace treadle::python {
namespace {

bool is_true(nb::handle object) { return PyObject_IsTrue(object.ptr()) == 1; }

/// A built graph, and how to provide for it.
struct Launch {
  nb::object graph;
  std::vector<nb::object> allocators;  ///< One for each result, then one for the workspace if there is any.
  std::vector<bool> is_wanted;         ///< For each result. The others are empty tensors that the graph never sees.
  bool returns_tuple;
  /// For each slot, the number of its tensor among the arguments and results, and its distance in bytes from that.
  std::vector<std::pair<size_t, int64_t>> slots;
  int32_t device;
  nb::object current_stream;

  /// Only the dispatcher needs the results that are not wanted. Other callers get None.
  nb::object operator()(std::vector<void*>& addresses, bool is_for_dispatcher) const {
    nb::list results;
    nb::object workspace;
    for (const nb::object& allocate : allocators) {
      const bool is_result = results.size() < is_wanted.size();
      const bool is_omitted = is_result && !is_for_dispatcher && !is_wanted[results.size()];
      nb::object tensor = is_omitted ? nb::none() : allocate();
      addresses.push_back(is_omitted ? nullptr : buffer_of(tensor).value_or(Buffer{}).address);
      if (is_result) {
        results.append(tensor);
      } else {
        workspace = std::move(tensor);
      }
    }
    std::vector<void*> buffers;
    buffers.reserve(slots.size());
    for (const auto& [tensor, offset] : slots) buffers.push_back(static_cast<char*>(addresses.at(tensor)) + offset);
    const Handle handle(device,
                        device == TREADLE_DEVICE_CPU ? nullptr : pointer(nb::cast<uintptr_t>(current_stream())));
    const auto& built = nb::cast<const PyGraph&>(graph);
    void* const scratch = workspace.is_valid() ? addresses.back() : nullptr;
    {
      const nb::gil_scoped_release unlocked;
      check(built.execute(handle, buffers.data(), static_cast<int>(buffers.size()), scratch));
    }
    if (returns_tuple) return nb::tuple(results);
    return is_wanted.empty() ? nb::none() : nb::object(results[0]);
  }
};

struct Torch {
  nb::object tensor_type;
  nb::object parameter_type;
  nb::object dtype_type;
  std::vector<nb::object> observers;  ///< Each tells whether something wants to see the ops that are called.
  nb::object is_grad_enabled;
  nb::object is_deterministic;
  nb::object current_gpu;
  nb::object is_negated;
  nb::str requires_grad{"requires_grad"};
};

/// One pass over the arguments gives the key of their graph and the addresses of their tensors.
class Arguments {
 public:
  /// What has passed the dispatcher is plain already.
  Arguments(const Torch& torch, const nb::tuple& values, bool is_dispatched)
      : torch_(torch), is_dispatched_(is_dispatched), records_(!is_dispatched && is_true(torch.is_grad_enabled())) {
    key_.reserve(kUsualKeySize);
    addresses.reserve(kUsualTensorCount);
    is_plain = read_all(values);
  }

  nb::bytes key() {
    append('s', is_true(torch_.is_deterministic()));
    if (is_on_gpu_) append('g', nb::cast<int32_t>(torch_.current_gpu()));
    return nb::bytes(key_.data(), key_.size());
  }

  std::vector<void*> addresses;
  bool is_plain = false;  ///< If not, only the dispatcher knows what they mean.
  bool needs_gradient = false;

 private:
  static constexpr size_t kUsualKeySize = 1000;
  static constexpr size_t kUsualTensorCount = 32;

  template <class T>
  bool append(char kind, T value) {
    key_.push_back(kind);
    key_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return true;
  }

  bool read_all(nb::handle values) {
    append('[', nb::len(values));
    for (const nb::handle value : values) {
      if (!read(value)) return false;
    }
    return true;
  }

  bool read(nb::handle value) {
    PyObject* const object = value.ptr();
    const nb::handle type = value.type();
    if (type.is(torch_.tensor_type) || type.is(torch_.parameter_type)) return read_tensor(value);
    if (value.is_none() || PyBool_Check(object) || type.is(torch_.dtype_type))
      return append('o', reinterpret_cast<uintptr_t>(object));
    if (PyFloat_CheckExact(object)) return append('f', PyFloat_AsDouble(object));
    if (int64_t integer = 0; PyLong_CheckExact(object)) return nb::try_cast(value, integer) && append('i', integer);
    if (PyList_CheckExact(object) || PyTuple_Check(object)) return read_all(value);  // A torch.Size too.
    if (PyUnicode_CheckExact(object)) {
      const auto text = nb::cast<std::string>(value);
      append('u', text.size());
      key_ += text;
      return true;
    }
    return is_dispatched_ && nb::isinstance(value, torch_.tensor_type) && read_tensor(value);
  }

  std::optional<Buffer> describe(nb::handle tensor) {
    try {
      return buffer_and_layout_of(tensor, key_);
    } catch (const nb::python_error&) {  // It has no memory of its own: a meta, sparse or batched tensor.
      if (is_dispatched_) throw;
      return std::nullopt;
    }
  }

  bool read_tensor(nb::handle tensor) {
    key_.push_back('t');
    const std::optional<Buffer> buffer = describe(tensor);
    if (!buffer || (buffer->address == nullptr && buffer->bytes > 0)) return false;
    addresses.push_back(buffer->address);
    is_on_gpu_ |= buffer->device >= 0;
    if (records_ && !needs_gradient) needs_gradient = is_true(tensor.attr(torch_.requires_grad));
    return is_dispatched_ || !is_true(torch_.is_negated(tensor));
  }

  const Torch& torch_;
  bool is_dispatched_;
  bool records_;
  bool is_on_gpu_ = false;
  std::string key_;
};

struct Caller {
  Torch torch;
  nb::dict launches;
  nb::object build;     ///< (key, arguments) -> a Launch, which it enters in `launches`.
  nb::object dispatch;  ///< The registered op.
  nb::object record;    ///< (*arguments, (results,)) -> the results in autograd's graph. None leaves that to the op.

  nb::object launch(Arguments& arguments, const nb::tuple& values, bool is_for_dispatcher = false) const {
    const nb::bytes key = arguments.key();
    // It is held here, since another thread may drop it from the table while it runs.
    nb::object found = nb::borrow(PyDict_GetItem(launches.ptr(), key.ptr()));
    if (!found.is_valid()) found = build(key, values);
    return nb::cast<const Launch&>(found)(arguments.addresses, is_for_dispatcher);
  }

  nb::object call(const nb::tuple& values) const {
    for (const nb::object& is_watching : torch.observers) {
      if (is_true(is_watching())) return dispatch(*values);
    }
    Arguments arguments(torch, values, false);
    if (!arguments.is_plain) return dispatch(*values);
    if (arguments.needs_gradient && record.is_none()) return dispatch(*values);
    const nb::object results = launch(arguments, values);
    // In a tuple, or autograd would take a lone result for an input.
    return arguments.needs_gradient ? record(*values, nb::make_tuple(results)) : results;
  }

  nb::object kernel(const nb::args& values) const {
    Arguments arguments(torch, values, true);
    if (!arguments.is_plain) {
      throw nb::type_error("an op takes dense tensors, numbers, text, dtypes, None and lists of these");
    }
    return launch(arguments, values, true);
  }
};

}  // namespace

void bind_torch_calls(nb::module_& module) {
  using Object = nb::object;
  using Objects = std::vector<Object>;
  nb::class_<Torch>(module, "Torch")
      .def(nb::init<Object, Object, Object, Objects, Object, Object, Object, Object>(), "tensor_type"_a,
           "parameter_type"_a, "dtype_type"_a, "observers"_a, "is_grad_enabled"_a, "is_deterministic"_a,
           "current_gpu"_a, "is_negated"_a);
  nb::class_<Launch>(module, "Launch")
      .def(nb::init<Object, Objects, std::vector<bool>, bool, std::vector<std::pair<size_t, int64_t>>, int32_t,
                    Object>(),
           "graph"_a, "allocators"_a, "is_wanted"_a, "returns_tuple"_a, "slots"_a, "device"_a, "current_stream"_a)
      .def_ro("graph", &Launch::graph);
  nb::class_<Caller>(module, "Caller")
      .def(nb::init<Torch, nb::typed<nb::dict, nb::bytes, Launch>, Object, Object, Object>(), "torch"_a, "launches"_a,
           "build"_a, "dispatch"_a, "record"_a)
      .def_rw("record", &Caller::record, nb::arg().none())
      .def("call", &Caller::call, nb::sig("def call(self, arguments: tuple[object, ...], /) -> object"),
           "Takes the shortest way that means the same as the registered op.")
      .def("kernel", &Caller::kernel, nb::sig("def kernel(self, *arguments: object) -> object"),
           "What the dispatcher calls.");
}

}  // namespace treadle::python
