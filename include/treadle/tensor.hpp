// What the user says about a tensor. It may change until the graph is built, also after an operation has taken it.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "treadle/scalar.hpp"
#include "treadle/treadle.h"

namespace treadle::detail {

class Description;

/// When a record last changed. Copying or assigning it counts as a change.
struct Revision {
  uint64_t time = now();

  Revision() = default;
  Revision(const Revision& /*other*/) {}
  Revision& operator=(const Revision& /*other*/) {  // NOLINT(bugprone-unhandled-self-assignment)
    time = now();
    return *this;
  }

  /// Later than every earlier answer in the process.
  static uint64_t now() {
    static std::atomic<uint64_t> clock{0};
    return clock.fetch_add(1, std::memory_order_relaxed) + 1;
  }
};

inline treadle_integers view_of(const std::vector<int64_t>& values) { return {values.data(), values.size()}; }

}  // namespace treadle::detail

namespace treadle::graph {

using treadle::ScalarType;

class Tensor_attributes {
 public:
  using uid_t = int64_t;
  using pass_by_values_t = std::variant<int64_t, int32_t, float, double>;  ///< The 16-bit types read back as float.

  Tensor_attributes() = default;
  /// A scalar that carries its value: a float, double, half, nv_bfloat16, int32_t or int64_t.
  template <class T, class = detail::IfScalar<T>>
  Tensor_attributes(const T& value, ScalarType kind = ScalarType::RUNTIME_PARAM)  // NOLINT(google-explicit-constructor)
      : dim_{1}, stride_{1}, data_type_(detail::kScalarType<T>), is_pass_by_value_(true), value_(value), kind_(kind) {}

  const std::string& get_name() const { return name_; }
  Tensor_attributes& set_name(const std::string& name) { return set(name_, name); }
  DataType_t get_data_type() const { return data_type_; }
  Tensor_attributes& set_data_type(DataType_t type) { return set(data_type_, type); }

  std::vector<int64_t> get_dim() const { return dim_; }
  Tensor_attributes& set_dim(const std::vector<int64_t>& dim) { return set(dim_, dim); }
  /// In elements.
  std::vector<int64_t> get_stride() const { return stride_; }
  Tensor_attributes& set_stride(const std::vector<int64_t>& stride) { return set(stride_, stride); }
  int64_t get_volume() const {
    int64_t volume = 1;
    for (const int64_t extent : dim_) volume *= extent;
    return volume;
  }

  /// A virtual tensor has no buffer. The results of operations start as virtual.
  bool get_is_virtual() const { return is_virtual_; }
  Tensor_attributes& set_is_virtual(bool is_virtual) { return set(is_virtual_, is_virtual); }
  Tensor_attributes& set_output(bool is_output) { return set_is_virtual(!is_output); }

  /// 0 until it is set or the operation graph is built.
  uid_t get_uid() const { return uid_; }
  bool has_uid() const { return has_uid_; }
  Tensor_attributes& set_uid(uid_t uid) { return set(uid_, uid).set(has_uid_, true); }
  Tensor_attributes& clear_uid() { return set(uid_, uid_t{0}).set(has_uid_, false); }

  /// A pass-by-value tensor is one element of host memory, read during each call.
  bool get_is_pass_by_value() const { return is_pass_by_value_; }
  Tensor_attributes& set_is_pass_by_value(bool is_by_value) { return set(is_pass_by_value_, is_by_value); }
  template <class Value = pass_by_values_t>
  std::optional<Value> get_pass_by_value() const {
    return value_if<Value>(ScalarType::RUNTIME_PARAM);
  }
  bool get_has_compile_time_constant() const { return value_.is_set() && kind_ == ScalarType::COMPILE_TIME_CONST; }
  template <class Value = pass_by_values_t>
  std::optional<Value> get_compile_time_constant() const {
    return value_if<Value>(ScalarType::COMPILE_TIME_CONST);
  }
  Tensor_attributes& set_compile_time_constant(detail::Scalar value) {
    return set(value_, value).set(kind_, ScalarType::COMPILE_TIME_CONST).set_is_pass_by_value(true);
  }
  Tensor_attributes& set_as_runtime_parameter() {
    if (get_has_compile_time_constant()) value_ = {};
    return set(kind_, ScalarType::RUNTIME_PARAM).set_is_pass_by_value(true);
  }

  /// Where each batch entry starts, in elements divided by the multiplier.
  const std::shared_ptr<Tensor_attributes>& get_ragged_offset() const { return ragged_offset_; }
  Tensor_attributes& set_ragged_offset(const std::shared_ptr<Tensor_attributes>& offsets) {
    return set(ragged_offset_, offsets);
  }
  int64_t get_ragged_offset_multiplier() const { return ragged_multiplier_; }
  Tensor_attributes& set_ragged_offset_multiplier(int64_t multiplier) { return set(ragged_multiplier_, multiplier); }

  TensorReordering_t get_reordering_type() const { return reordering_; }
  Tensor_attributes& set_reordering_type(TensorReordering_t reordering) { return set(reordering_, reordering); }
  /// Of the buffer's address, in bytes.
  int64_t get_alignment() const { return alignment_; }
  Tensor_attributes& set_alignment(int64_t bytes) { return set(alignment_, bytes); }
  int64_t get_vector_count() const { return vector_count_; }
  int64_t get_vector_dimension() const { return vector_axis_; }
  Tensor_attributes& set_vector_count_and_dimension(int64_t count, int64_t axis) {
    return set(vector_count_, count).set(vector_axis_, axis);
  }
  /// Says that a BOOLEAN tensor has a byte for each element, also where masks are otherwise packed into bits.
  Tensor_attributes& set_is_bool_array(bool is_bool_array) { return set(is_bool_array_, is_bool_array); }

 private:
  friend class detail::Description;

  template <class T>
  Tensor_attributes& set(T& field, const T& value) {
    field = value;
    revision_ = {};
    return *this;
  }
  template <class Value>
  std::optional<Value> value_if(ScalarType kind) const {
    if (!value_.is_set() || kind_ != kind) return std::nullopt;
    return value_.as<Value>();
  }

  std::string name_;
  std::vector<int64_t> dim_;
  std::vector<int64_t> stride_;
  DataType_t data_type_ = DataType_t::NOT_SET;
  bool is_virtual_ = false;
  bool is_pass_by_value_ = false;
  bool is_bool_array_ = false;
  bool has_uid_ = false;
  uid_t uid_ = 0;
  detail::Scalar value_;
  ScalarType kind_ = ScalarType::RUNTIME_PARAM;
  std::shared_ptr<Tensor_attributes> ragged_offset_;
  int64_t ragged_multiplier_ = 1;
  TensorReordering_t reordering_ = TensorReordering_t::NONE;
  int64_t alignment_ = 16;
  int64_t vector_count_ = 1;
  int64_t vector_axis_ = -1;
  detail::Revision revision_;
};

using TensorPtr = std::shared_ptr<Tensor_attributes>;

}  // namespace treadle::graph

namespace treadle::detail {

[[gnu::noinline]] inline graph::TensorPtr new_tensor(const graph::Tensor_attributes& attributes) {
  return std::make_shared<graph::Tensor_attributes>(attributes);
}

}  // namespace treadle::detail
