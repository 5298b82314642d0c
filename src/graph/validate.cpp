#include "graph/validate.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <unordered_map>

#include "graph/inference.h"
#include "graph/ports.h"
#include "graph/scale_tiles.h"

namespace treadle {
namespace {

constexpr int kNoProducer = -1;

template <class Enum>
void check_enum(Enum value, std::string_view owner) {
  if (static_cast<int>(value) >= 0 && static_cast<int>(value) < enum_count<Enum>()) return;
  fail(Status::INVALID_VALUE, "'{}': {} is no value of {}", owner, static_cast<int>(value), EnumNames<Enum>::kName);
}

void check_id(const Graph& graph, TensorId id, std::string_view user) {
  if (id >= 0 && id < std::ssize(graph.tensors)) return;
  fail(Status::INVALID_VALUE, "'{}' refers to tensor {}, but the graph has {} tensors", user, id, graph.tensors.size());
}

void check_fields(const Graph& graph) {
  for (const DataType type : {graph.io_type, graph.intermediate_type, graph.compute_type}) check_enum(type, graph.name);
  for (const Tensor& tensor : graph.tensors) {
    check_enum(tensor.data_type, tensor.name);
    check_enum(tensor.reordering, tensor.name);
    check_extents(tensor);
    if (tensor.ragged_offset) check_id(graph, *tensor.ragged_offset, tensor.name);
  }
  for (const Node& node : graph.nodes) {
    check_enum(node.compute_type, node.name);
    for_each_port(node, [&](std::string_view, TensorId id) { check_id(graph, id, node.name); });
  }
}

/// Messages need something to call them by.
void name_the_unnamed(Graph& graph) {
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    if (graph.nodes[index].name.empty()) graph.nodes[index].name = format("#{}", index);
  }
}

void assign_uids(Graph& graph) {
  std::unordered_map<int64_t, const Tensor*> owners;
  for (const Tensor& tensor : graph.tensors) {
    if (!tensor.uid) continue;
    if (const auto [owner, is_new] = owners.emplace(*tensor.uid, &tensor); !is_new) {
      fail(Status::INVALID_VALUE, "tensors '{}' and '{}' both have uid {}, but a uid must be unique",
           owner->second->name, tensor.name, *tensor.uid);
    }
  }
  int64_t next = 1;
  for (Tensor& tensor : graph.tensors) {
    if (tensor.uid) continue;
    while (owners.contains(next)) ++next;
    tensor.uid = next++;
  }
}

std::vector<int> find_producers(const Graph& graph) {
  std::vector<int> producers(graph.tensors.size(), kNoProducer);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    for_each_output(graph.nodes[index], [&](std::string_view, TensorId id) {
      if (producers[id] != kNoProducer) {
        fail(Status::INVALID_VALUE, "tensor '{}' is an output of both '{}' and '{}', but can have only one producer",
             graph.tensors[id].name, graph.nodes[producers[id]].name, graph.nodes[index].name);
      }
      producers[id] = index;
    });
  }
  return producers;
}

/// Keeps the user's order wherever that is valid.
void sort_nodes(Graph& graph, const std::vector<int>& producers) {
  const int count = static_cast<int>(graph.nodes.size());
  std::vector<std::vector<int>> consumers(count);
  std::vector<int> waits(count);
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int index = 0; index < count; ++index) {
    const auto wait_for = [&](std::string_view, TensorId id) {
      if (producers[id] == kNoProducer) return;
      consumers[producers[id]].push_back(index);
      ++waits[index];
    };
    for_each_input(graph.nodes[index], wait_for);
    for_each_port(graph.nodes[index], [&](std::string_view port, TensorId id) {
      if (const auto& offsets = graph.tensors[id].ragged_offset) wait_for(port, *offsets);
    });
    if (waits[index] == 0) ready.push(index);
  }
  std::vector<Node> sorted;
  sorted.reserve(count);
  while (!ready.empty()) {
    const int index = ready.top();
    ready.pop();
    sorted.push_back(std::move(graph.nodes[index]));
    for (const int consumer : consumers[index]) {
      if (--waits[consumer] == 0) ready.push(consumer);
    }
  }
  for (int index = 0; index < count; ++index) {
    if (waits[index] != 0) fail(Status::INVALID_VALUE, "node '{}' is on or behind a cycle", graph.nodes[index].name);
  }
  graph.nodes = std::move(sorted);
}

class TensorCompleter {
 public:
  explicit TensorCompleter(Graph& graph)
      : graph_(graph),
        packs_masks_(std::ranges::any_of(graph.nodes, [](const Node& node) { return node.op->packs_masks; })) {}

  void complete_input(const NodeReader& op, std::string_view port, TensorId id) {
    Tensor& tensor = graph_.tensors[id];
    if (tensor.embedded) {
      if (tensor.dims.empty()) tensor.dims = {1};
      if (tensor.data_type == DataType::NOT_SET) {
        tensor.data_type = std::holds_alternative<double>(*tensor.embedded) ? DataType::FLOAT : DataType::INT64;
      }
    } else if (tensor.is_virtual) {
      op.fail(Status::ATTRIBUTE_NOT_SET, "{} ('{}') is virtual, but no node produces it", port, tensor.name);
    }
    if (tensor.dims.empty() && op.node().op->default_input_dims != nullptr)
      tensor.dims = op.node().op->default_input_dims(op, port);
    if (tensor.dims.empty() && tensor.is_by_value) tensor.dims = {1};
    // Programs leave these untyped in 16-bit graphs, and pass a float.
    const bool is_float =
        tensor.is_by_value && (port == "EPSILON" || port == "MOMENTUM") && graph_.io_type != DataType::DOUBLE;
    if (tensor.data_type == DataType::NOT_SET) tensor.data_type = is_float ? DataType::FLOAT : graph_.io_type;
    complete(op, port, tensor);
    if ((tensor.embedded || tensor.is_by_value) && volume(tensor.dims) != 1) {
      op.fail(Status::INVALID_VALUE,
              "{} ('{}') is passed by value, so it must have one element, but has dims {}; is it a host "
              "tensor in a GPU graph?",
              port, tensor.name, tensor.dims);
    }
    if (first_floating_input_ == DataType::NOT_SET && is_floating(tensor.dtype) && !tensor.embedded &&
        !tensor.is_by_value) {
      first_floating_input_ = tensor.data_type;
    }
  }

  void complete_output(const NodeReader& op, std::string_view port, TensorId id) {
    Tensor& tensor = graph_.tensors[id];
    const DataType graph_default = tensor.is_virtual ? graph_.intermediate_type : graph_.io_type;
    for (const DataType type :
         {graph_default, tensor.is_virtual ? DataType::NOT_SET : first_floating_input_, op.node().compute_type}) {
      if (tensor.data_type == DataType::NOT_SET) tensor.data_type = type;
    }
    complete(op, port, tensor);
    if (tensor.embedded || tensor.is_by_value) {
      op.fail(Status::INVALID_VALUE, "{} ('{}') is an output, so it cannot be passed by value", port, tensor.name);
    }
    if (!tensor.is_virtual && !tensor.ragged_offset && !is_tiled(tensor) &&
        surely_overlaps(tensor.dims, tensor.strides)) {
      op.fail(Status::INVALID_VALUE, "output {} ('{}') has dims {} and strides {}, so its elements overlap", port,
              tensor.name, tensor.dims, tensor.strides);
    }
  }

 private:
  void complete(const NodeReader& op, std::string_view port, Tensor& tensor) const {
    if (tensor.dims.empty()) op.fail(Status::ATTRIBUTE_NOT_SET, "{} ('{}') has no dims", port, tensor.name);
    if (tensor.data_type == DataType::NOT_SET) {
      op.fail(Status::ATTRIBUTE_NOT_SET, "{} ('{}') has no data type, and the graph has no io type to give it", port,
              tensor.name);
    }
    if (tensor.strides.empty() || tensor.embedded) tensor.strides = row_major_strides(tensor.dims);
    check_extents(tensor);
    const bool is_vectorised = tensor.vector_count != 1 || tensor.reordering == TensorReordering_t::INT8x32 ||
                               tensor.data_type == DataType::INT8x4 || tensor.data_type == DataType::UINT8x4 ||
                               tensor.data_type == DataType::INT8x32;
    if (is_vectorised || (tensor.reordering == TensorReordering_t::F16x16 && !tensor.is_virtual)) {
      op.fail(Status::GRAPH_NOT_SUPPORTED,
              "{} ('{}') has a vectorised or filter layout (type {}, reordering {}, vector count {}); "
              "describe it with plain strides",
              port, tensor.name, tensor.data_type, tensor.reordering, tensor.vector_count);
    }
    if (tensor.reordering == TensorReordering_t::F8_128x4 && tensor.rank() < 2) {
      op.fail(Status::INVALID_VALUE, "{} ('{}') is reordered as F8_128x4, which needs two axes, but has one", port,
              tensor.name);
    }
    tensor.dtype = dtype_of(tensor.data_type);
    const bool is_in_memory = !tensor.is_virtual && !tensor.is_by_value && !tensor.embedded;
    if (tensor.dtype == Dtype::kBool && packs_masks_ && is_in_memory && !tensor.is_bool_array)
      tensor.dtype = Dtype::kBit;
  }

  Graph& graph_;
  bool packs_masks_;
  DataType first_floating_input_ = DataType::NOT_SET;
};

/// With no compute type anywhere, the widest that the inputs call for, and at least fp32.
DataType default_compute_type(const Graph& graph, const Node& node) {
  if (graph.compute_type != DataType::NOT_SET) return graph.compute_type;
  bool is_double = false, has_complex = false;
  for_each_input(node, [&](std::string_view, TensorId id) {
    const Dtype dtype = graph.tensors[id].dtype;
    is_double |= dtype == Dtype::kFloat64 || dtype == Dtype::kComplex128;
    has_complex |= is_complex(dtype);
  });
  if (has_complex) return is_double ? DataType::COMPLEX_FP64 : DataType::COMPLEX_FP32;
  return is_double ? DataType::DOUBLE : DataType::FLOAT;
}

void check_ports(const NodeReader& op) {
  const OpDef& definition = *op.node().op;
  for (const InputDef& input : definition.inputs) {
    if (!input.is_optional) op.id(input.name);
  }
  for (const AttributeDef& attribute : definition.attributes) {
    if (attribute.is_required && !op.has(attribute.name)) {
      op.fail(Status::ATTRIBUTE_NOT_SET, "attribute {} is required, but not set", attribute.name);
    }
  }
  check_attributes(op.graph(), op.node());
  for (const OutputDef& output : definition.outputs) {
    const bool exists = output.exists == nullptr || output.exists(op);
    if (exists && !output.is_given) op.id(output.name);
    if (!exists && op.has(output.name)) {
      op.fail(Status::INVALID_VALUE, "output {} is set, but with these attributes the op has none", output.name);
    }
  }
}

}  // namespace

void check_extents(const Tensor& tensor) {
  const auto refuse = [&](std::string_view rule, Status status = Status::INVALID_VALUE) {
    fail(status, "tensor '{}' has dims {:.200} and strides {:.200}, but {}", tensor.name, bracketed(tensor.dims),
         bracketed(tensor.strides), rule);
  };
  if (tensor.rank() > kMaxTensorRank) refuse(format("the limit is {} axes", kMaxTensorRank));
  const bool has_both = !tensor.dims.empty() && !tensor.strides.empty() && !tensor.embedded;
  if (has_both && tensor.dims.size() != tensor.strides.size()) {
    refuse("it needs one stride for each axis", Status::ATTRIBUTE_NOT_SET);
  }
  double elements = 1, span = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const auto extent = static_cast<double>(tensor.dims[axis]);
    // A ragged tensor's first stride is never used, and programs put anything there.
    const bool steps = has_both && extent > 1 && (axis != 0 || !tensor.ragged_offset);
    const double stride = steps ? static_cast<double>(tensor.strides[axis]) : 0;
    if (extent < 0 || stride < 0) refuse("none may be negative");
    elements *= std::max(extent, 1.0);
    span += (extent - 1) * stride;
  }
  if (std::max(elements, span) > kMaxTensorElements) refuse("the limit is 2^48 elements");
  if (tensor.alignment < 1 || !std::has_single_bit(static_cast<uint64_t>(tensor.alignment))) {
    fail(Status::INVALID_VALUE, "tensor '{}' has alignment {}, but that must be a power of two", tensor.name,
         tensor.alignment);
  }
  if (tensor.ragged_multiplier < 1) {
    fail(Status::INVALID_VALUE, "tensor '{}' has ragged offset multiplier {}, but that must be positive", tensor.name,
         tensor.ragged_multiplier);
  }
}

void check_attributes(const Graph& graph, const Node& node) {
  if (node.op->check != nullptr) node.op->check(NodeReader(graph, node));
}

void validate(Graph& graph) {
  name_the_unnamed(graph);
  check_fields(graph);
  assign_uids(graph);
  const std::vector<int> producers = find_producers(graph);
  sort_nodes(graph, producers);
  TensorCompleter completer(graph);
  for (Node& node : graph.nodes) {
    Inference op(graph, node);
    check_ports(op);
    const auto complete_if_graph_input = [&](std::string_view port, TensorId id) {
      if (producers[id] == kNoProducer) completer.complete_input(op, port, id);
    };
    for_each_input(node, complete_if_graph_input);
    for_each_port(node, [&](std::string_view, TensorId id) {
      if (const auto& offsets = graph.tensors[id].ragged_offset) complete_if_graph_input("a ragged offset", *offsets);
    });
    if (node.compute_type == DataType::NOT_SET) node.compute_type = default_compute_type(graph, node);
    node.op->infer(op);
    for_each_output(node, [&](std::string_view port, TensorId id) { completer.complete_output(op, port, id); });
  }
}

}  // namespace treadle
