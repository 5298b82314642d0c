#include "pygraph.h"

#include "buffer.h"

namespace treadle::python {
namespace {

using detail::Call;

std::string describe(const treadle_slot* slot) {
  if (slot == nullptr) return "the workspace";
  return std::string("tensor '") + slot->name + "' (uid " + std::to_string(slot->uid) + ")";
}

[[noreturn]] void refuse(const treadle_slot* slot, const std::string& reason) {
  raise_error(error_code_t::INVALID_VARIANT_PACK, describe(slot) + reason);
}

Buffer require_buffer(const treadle_slot* slot, nb::handle object) {
  if (const std::optional<Buffer> buffer = buffer_of(object)) return *buffer;
  refuse(slot, std::string(" was given a ") + nb::inst_name(object).c_str() +
                   ", but needs an address or an array with __dlpack__");
}

[[noreturn]] void refuse_device(const treadle_slot* slot, const Buffer& buffer, const std::string& rule) {
  refuse(slot, " has its buffer on " + device_name(buffer.device) + ", but " + rule);
}

void bind_slot(Call& call, const treadle_slot& slot, nb::handle object) {
  const Buffer buffer = require_buffer(&slot, object);
  const int32_t device = call.get()->context.device;
  if ((slot.flags & TREADLE_TENSOR_BY_VALUE) != 0) {
    if (!buffer.is_on(TREADLE_DEVICE_CPU)) refuse_device(&slot, buffer, "a pass-by-value tensor is in host memory");
  } else if (!buffer.is_on(device)) {
    refuse_device(&slot, buffer, "the handle is for " + device_name(device));
  }
  const bool may_be_short = buffer.bytes < slot.bytes || call.get()->override_count > 0;
  call.bind(slot, buffer.address, may_be_short ? bytes_to_end_of_storage(object, buffer) : buffer.bytes);
}

const treadle_slot* find_slot(detail::Slots slots, nb::handle key) {
  const Tensor_attributes* tensor = nullptr;  // None leaves it so.
  if (!PyLong_CheckExact(key.ptr()) && nb::try_cast(key, tensor, false)) return slots.find(tensor);
  int64_t uid = 0;
  if (nb::try_cast(key, uid)) return slots.find(uid);
  nb::raise_type_error("a key of the variant pack is a %s, but must be a tensor or a uid", nb::inst_name(key).c_str());
}

}  // namespace

std::optional<detail::Overrides> PyOverrides::checked() const {
  if (!uids && !dims && !strides) return std::nullopt;
  if (!uids || !dims || !strides) {
    raise_error(error_code_t::INVALID_VALUE, "override_uids, override_shapes and override_strides go together");
  }
  const detail::Overrides lists{*uids, *dims, *strides};
  check(lists.check());
  return lists;
}

void PyGraph::use_handle(OptionalHandle handle) {
  handle_ = handle;
  if (handle) {
    state_.device = context_of(*handle).device;
  } else if (state_.properties == nullptr) {
    state_.device = default_context().device;
  }
}

Handle PyGraph::context(OptionalHandle handle) const {
  if (handle || handle_) return context_of(handle ? *handle : *handle_);
  return state_.device != TREADLE_DEVICE_CURRENT ? Handle(state_.device, nullptr) : default_context();
}

TensorPtr PyGraph::tensor_like_array(nb::handle array) {
  TensorPtr made = tensor(describe_array(array));
  if (state_.device == TREADLE_DEVICE_CPU && made->get_volume() != 1) made->set_is_pass_by_value(false);
  return made;
}

std::vector<TensorPtr> PyGraph::add(detail::NodeRecord& node, const std::vector<std::pair<std::string, int>>& results) {
  std::vector<detail::Result> ports;
  ports.reserve(results.size());
  for (const auto& [port, position] : results) ports.push_back({interned(port.c_str()), position});
  std::vector<TensorPtr> tensors(ports.size());
  const error_t error = state_.description.add(std::move(node), ports.data(), tensors.data(), ports.size());
  if (error.is_bad()) state_.description.remove_last_node();
  check(error);
  return tensors;
}

void PyGraph::bind(Call& call, nb::handle pack, nb::handle workspace, const PyOverrides& overrides) const {
  const detail::Slots slots = state_.slots();
  if (nb::isinstance<nb::dict>(pack)) {
    for (const auto [key, object] : nb::borrow<nb::dict>(pack)) {
      const treadle_slot* slot = find_slot(slots, key);
      if (slot != nullptr && !object.is_none()) bind_slot(call, *slot, object);
    }
    check(call.check_all_bound());
  } else {
    check(call.check_count(nb::len(pack)));
    for (const treadle_slot& slot : slots) bind_slot(call, slot, pack[&slot - slots.data]);
  }

  if (workspace.is_none()) return call.set_workspace(nullptr, 0);
  const Buffer buffer = require_buffer(nullptr, workspace);
  const int32_t device = call.get()->context.device;
  if (!buffer.is_on(device) && workspace_bytes(call.get()->plan, overrides) > 0) {
    refuse_device(nullptr, buffer, "the handle is for " + device_name(device));
  }
  call.set_workspace(buffer.address, buffer.bytes);
}

int64_t PyGraph::workspace_bytes(int64_t plan, const PyOverrides& overrides) const {
  const auto given = overrides.checked();
  int64_t bytes = 0;
  check(state_.workspace_bytes(plan, given ? &*given : nullptr, bytes));
  return bytes;
}

std::string PyGraph::text(treadle_text_kind kind) const {
  std::string result;
  check(get_text(kind, result));
  return result;
}

}  // namespace treadle::python
