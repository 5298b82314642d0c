// The native base of treadle.pygraph: BasicGraph, with a handle and with Python's buffers.
#pragma once

#include "common.h"

namespace treadle::python {

using OptionalHandle = std::optional<int64_t>;

/// Python's three lists, each of which may be None.
struct PyOverrides {
  std::optional<std::vector<int64_t>> uids;
  std::optional<std::vector<std::vector<int64_t>>> dims;
  std::optional<std::vector<std::vector<int64_t>>> strides;

  std::optional<detail::Overrides> checked() const;
};

class PyGraph : public graph::BasicGraph<PyGraph> {
 public:
  /// The graph is planned for this handle's device, and runs on it unless a call names another.
  void use_handle(OptionalHandle handle);
  Handle context(OptionalHandle handle) const;

  TensorPtr tensor_like_array(nb::handle array);
  std::vector<TensorPtr> add(detail::NodeRecord& node, const std::vector<std::pair<std::string, int>>& results);

  /// `pack` is a dict from tensors or uids to buffers, or a list of buffers in ascending order of uid.
  template <class Function, class... Arguments>
  void run(Function Library::* function, OptionalHandle handle, nb::handle pack, nb::handle workspace, int64_t plan,
           const PyOverrides& overrides, Arguments... arguments) const {
    const auto lists = overrides.checked();
    detail::Call call(state_.slots(), context(handle), plan, lists ? &*lists : nullptr);
    bind(call, pack, workspace, overrides);
    const nb::gil_scoped_release unlocked;
    check(state_.ask(function, call.get(), arguments...));
  }
  int64_t workspace_bytes(int64_t plan, const PyOverrides& overrides) const;

  void require_valid() const { check(refresh()); }
  std::string text(treadle_text_kind kind) const;

 private:
  void bind(detail::Call& call, nb::handle pack, nb::handle workspace, const PyOverrides& overrides) const;

  OptionalHandle handle_;
};

}  // namespace treadle::python
