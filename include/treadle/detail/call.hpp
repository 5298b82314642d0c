// The arguments of one execution, put in the library's order. Up to kInlineSlots buffers, nothing is allocated.
#pragma once

#include "treadle/detail/library.hpp"
#include "treadle/detail/scratch.hpp"
#include "treadle/tensor.hpp"

namespace treadle::detail {

/// The buffers that a graph needs, in ascending order of uid.
struct Slots {
  const treadle_slot* data = nullptr;
  size_t count = 0;

  const treadle_slot* begin() const { return data; }
  const treadle_slot* end() const { return data + count; }

  /// Null if the graph needs no such buffer.
  const treadle_slot* find(int64_t uid) const {
    const treadle_slot* first = data;
    for (size_t left = count; left > 0; left /= 2) {
      if (first[left / 2].uid < uid) first += left - left / 2;
    }
    return first != end() && first->uid == uid ? first : nullptr;
  }
  /// A tensor that no operation uses has no uid, and must not pass for the one whose uid is 0.
  const treadle_slot* find(const graph::Tensor_attributes* tensor) const {
    return tensor != nullptr && tensor->has_uid() ? find(tensor->get_uid()) : nullptr;
  }
  const treadle_slot* find(const graph::TensorPtr& tensor) const { return find(tensor.get()); }
};

/// Other shapes for some tensors, as three parallel lists. It points into them.
struct Overrides {
  const std::vector<int64_t>& uids;
  const std::vector<std::vector<int64_t>>& dims;
  const std::vector<std::vector<int64_t>>& strides;

  error_t check() const {
    if (dims.size() == uids.size() && strides.size() == uids.size()) return {};
    return {error_code_t::INVALID_VALUE, "override_uids, override_shapes and override_strides differ in length"};
  }
};

class Call {
 public:
  static constexpr int64_t kUnknownSize = -1;

  /// `overrides` may be null. If it is not, check it first.
  [[gnu::noinline]] Call(Slots slots, treadle_context context, int64_t plan, const Overrides* overrides)
      : slots_(slots),
        buffers_(slots.count),
        bytes_(slots.count + 1),
        overrides_(overrides != nullptr ? overrides->uids.size() : 0),
        call_{context, plan, buffers_.data(), slots.count, nullptr, bytes_.data(), overrides_.data(), 0} {
    for (size_t index = 0; index < slots.count; ++index) bytes_[index] = kUnbound;
    set_workspace(nullptr);
    for (size_t& index = call_.override_count; overrides != nullptr && index < overrides->uids.size(); ++index) {
      overrides_[index] = {overrides->uids[index], view_of(overrides->dims[index]), view_of(overrides->strides[index])};
    }
  }

  void bind(const treadle_slot& slot, void* address, int64_t bytes = kUnknownSize) {
    buffers_[&slot - slots_.data] = address;
    bytes_[&slot - slots_.data] = bytes;
  }
  /// A map from uids or tensors to addresses. Entries that the graph does not need are ignored.
  template <class Pack>
  error_t bind_all(const Pack& pack) {
    for (const auto& [key, address] : pack) {
      if (const treadle_slot* slot = slots_.find(key)) bind(*slot, address);
    }
    return check_all_bound();
  }
  error_t bind_all(std::pair<void* const*, int> sorted) {
    const auto [addresses, count] = sorted;
    TREADLE_RETURN_IF_BAD(check_count(static_cast<size_t>(count)));
    for (const treadle_slot& slot : slots_) bind(slot, addresses[&slot - slots_.data]);
    return {};
  }
  error_t check_count(size_t count) const {
    if (count == slots_.count) return {};
    return {error_code_t::INVALID_VARIANT_PACK,
            "the graph needs " + std::to_string(slots_.count) + " buffers, but got " + std::to_string(count)};
  }
  error_t check_all_bound() const {
    for (const treadle_slot& slot : slots_) {
      if (bytes_[&slot - slots_.data] == kUnbound) return missing(slot);
    }
    return {};
  }

  void set_workspace(void* address, int64_t bytes = kUnknownSize) {
    call_.workspace = address;
    bytes_[slots_.count] = bytes;
  }

  const treadle_call* get() const { return &call_; }

 private:
  static constexpr size_t kInlineSlots = 64;
  static constexpr int64_t kUnbound = -2;

  [[gnu::cold, gnu::noinline]] static error_t missing(const treadle_slot& slot) {
    error_t error(error_code_t::INVALID_VARIANT_PACK, "tensor '");
    error.err_msg.append(slot.name).append("' (uid ").append(std::to_string(slot.uid));
    error.err_msg.append(") has no buffer; every tensor that is not virtual needs one");
    return error;
  }

  Slots slots_;
  Scratch<void*, kInlineSlots> buffers_;
  Scratch<int64_t, kInlineSlots + 1> bytes_;
  Scratch<treadle_override> overrides_;
  treadle_call call_;
};

}  // namespace treadle::detail
