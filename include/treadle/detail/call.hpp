// The arguments of one execution, put in the library's order. Up to kInlineSlots buffers, nothing is allocated.
#pragma once

#include "treadle/detail/library.hpp"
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
};

class Call {
 public:
  static constexpr int64_t kUnknownSize = -1;

  Call(Slots slots, treadle_context context, int64_t plan) : slots_(slots) {
    if (slots.count > kInlineSlots) {
      buffers_ = (more_buffers_ = std::make_unique<void*[]>(slots.count)).get();
      bytes_ = (more_bytes_ = std::make_unique<int64_t[]>(slots.count + 1)).get();
    }
    for (size_t index = 0; index < slots.count; ++index) bytes_[index] = kUnbound;
    call_ = {context, plan, buffers_, slots.count, nullptr, bytes_, nullptr, 0};
    set_workspace(nullptr);
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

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

  error_t set_overrides(const Overrides& given) {
    const size_t count = given.uids.size();
    if (given.dims.size() != count || given.strides.size() != count) {
      return {error_code_t::INVALID_VALUE, "override_uids, override_shapes and override_strides differ in length"};
    }
    overrides_ = std::make_unique<treadle_override[]>(count);
    for (size_t index = 0; index < count; ++index) {
      overrides_[index] = {given.uids[index], view_of(given.dims[index]), view_of(given.strides[index])};
    }
    call_.overrides = overrides_.get();
    call_.override_count = count;
    return {};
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
  void* inline_buffers_[kInlineSlots];
  int64_t inline_bytes_[kInlineSlots + 1];
  void** buffers_ = inline_buffers_;
  int64_t* bytes_ = inline_bytes_;
  std::unique_ptr<void*[]> more_buffers_;
  std::unique_ptr<int64_t[]> more_bytes_;
  std::unique_ptr<treadle_override[]> overrides_;
  treadle_call call_;
};

}  // namespace treadle::detail
