// The user's graph: tensors and nodes as the front ends recorded them.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "support/dims.h"
#include "support/dtype.h"
#include "treadle/enums.hpp"

namespace treadle {

struct OpDef;

using TensorId = int;
using DataType = DataType_t;

struct Tensor {
  /// The value of a scalar that carries its own.
  using Embedded = std::variant<double, int64_t>;

  std::string name;
  Dims dims;
  Dims strides;
  DataType data_type = DataType::NOT_SET;
  bool is_virtual = false;
  bool is_by_value = false;
  bool is_bool_array = false;
  std::optional<int64_t> uid;
  int64_t alignment = 16;
  TensorReordering_t reordering = TensorReordering_t::NONE;
  std::optional<TensorId> ragged_offset;
  int64_t ragged_multiplier = 1;
  int64_t vector_count = 1;
  int64_t vector_axis = -1;
  std::optional<Embedded> embedded;

  /// Set by validation, from `data_type` and, for BOOLEAN, from the kind of graph.
  Dtype dtype = Dtype::kFloat32;
  /// When a built graph runs on other shapes, the dims that a virtual tensor was built with.
  Dims built_dims;

  int rank() const { return rank_of(dims); }
};

/// Flags and enumerations are integers.
using Attribute = std::variant<std::monostate, int64_t, double, Dims>;

struct Node {
  const OpDef* op = nullptr;
  std::string name;
  DataType compute_type = DataType::NOT_SET;
  /// Each of these three has an entry for every input, output or attribute of the op, in its order.
  std::vector<std::vector<TensorId>> inputs;
  std::vector<std::optional<TensorId>> outputs;
  std::vector<Attribute> attributes;
};

struct Graph {
  std::string name;
  DataType io_type = DataType::NOT_SET;
  DataType intermediate_type = DataType::NOT_SET;
  DataType compute_type = DataType::NOT_SET;
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
};

Dtype dtype_of(DataType type);

}  // namespace treadle
