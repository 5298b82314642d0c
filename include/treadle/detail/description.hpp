// The recorded nodes and their tensors: sent to the library as a treadle_description, and completed from its answer.
#pragma once

#include <unordered_map>

#include "treadle/detail/library.hpp"
#include "treadle/node.hpp"

namespace treadle::detail {

/// Nodes as the C interface takes them. It points into the records.
class FlatNodes {
 public:
  template <class IndexOf>
  FlatNodes(const NodeRecord* records, size_t count, IndexOf index_of) : nodes_(count) {
    size_t port_count = 0;
    size_t attribute_count = 0;
    for (size_t index = 0; index < count; ++index) {
      port_count += records[index].inputs.size() + records[index].outputs.size();
      attribute_count += records[index].attributes.size();
    }
    ports_ = std::make_unique<treadle_port[]>(port_count);
    attributes_ = std::make_unique<treadle_attribute[]>(attribute_count);
    treadle_port* port = ports_.get();
    treadle_attribute* attribute = attributes_.get();
    for (treadle_node& node : nodes_) {
      const NodeRecord& record = *records++;
      node = {record.op,
              record.name.c_str(),
              static_cast<treadle_data_type>(record.compute_data_type),
              port,
              record.inputs.size(),
              port + record.inputs.size(),
              record.outputs.size(),
              attribute,
              record.attributes.size()};
      for (const auto* side : {&record.inputs, &record.outputs}) {
        for (const auto& [name, tensor] : *side) *port++ = {name, index_of(tensor)};
      }
      for (const auto& [name, integer, real, integers] : record.attributes) {
        *attribute++ = {name, integer, real, view_of(integers)};
      }
    }
  }

  const treadle_node* data() const { return nodes_.data(); }

 private:
  std::vector<treadle_node> nodes_;
  std::unique_ptr<treadle_port[]> ports_;
  std::unique_ptr<treadle_attribute[]> attributes_;
};

class Description {
 public:
  struct Settings {
    std::string name;
    DataType_t io_data_type = DataType_t::NOT_SET;
    DataType_t intermediate_data_type = DataType_t::NOT_SET;
    DataType_t compute_data_type = DataType_t::NOT_SET;
  };

  Settings& change_settings() {
    is_sent_ = false;
    return settings_;
  }
  bool has_nodes() const { return !nodes_.empty(); }

  /// Adds the node and makes those of its results that exist. If it is refused, it has them all, so that a caller who
  /// cannot report the failure may go on until validation reports it again.
  error_t add(NodeRecord&& node, const Result* results, TensorPtr* tensors, size_t count) {
    uint64_t existing = 0;
    const FlatNodes flat(&node, 1, IndexOf{nullptr});
    error_t error = call(&Library::node_outputs, flat.data(), &existing);
    for (const auto& [port, tensor] : node.inputs) {
      if (tensor->name_.empty()) tensor->set_name(node.name + "::" + port);
    }
    for (size_t index = 0; index < count; ++index) {
      if (error.is_good() && (existing >> results[index].position & 1) == 0) continue;
      tensors[index] = add_result(node, results[index].port);
    }
    nodes_.push_back(std::move(node));
    is_sent_ = false;
    return error;
  }
  void remove_last_node() { nodes_.pop_back(); }

  /// Runs each callback once, on `graph`. They add nodes, so no reference into nodes_ is held across a call.
  void trace_callbacks(void* graph) {
    for (size_t index = 0; index < nodes_.size(); ++index) {
      while (!nodes_[index].callbacks.empty()) {
        const NodeRecord::Callback callback = nodes_[index].callbacks.front();
        const TensorPtr argument = add_argument(nodes_[index], callback.ports);
        const TensorPtr result = callback.function(graph, argument);
        nodes_[index].set_input(callback.ports.argument_port, argument);
        nodes_[index].set_input(callback.ports.port, result);
        nodes_[index].callbacks.erase(nodes_[index].callbacks.begin());
      }
    }
  }

  bool changed_since_sent() const {
    for (const auto& [tensor, revision] : sent_) {
      if (tensor->revision_ != revision) return true;
    }
    return !is_sent_;
  }

  /// Sends the tensors that the nodes use, and no others.
  error_t send(treadle_graph** graph) {
    is_sent_ = false;
    Numbering numbering;
    const FlatNodes nodes(nodes_.data(), nodes_.size(), IndexOf{&numbering});
    std::vector<treadle_tensor> tensors;
    while (tensors.size() < numbering.tensors.size()) {  // A ragged tensor brings in its offsets.
      tensors.push_back(flatten(*numbering.tensors[tensors.size()].tensor, numbering));
    }
    const treadle_description description{settings_.name.c_str(),
                                          static_cast<treadle_data_type>(settings_.io_data_type),
                                          static_cast<treadle_data_type>(settings_.intermediate_data_type),
                                          static_cast<treadle_data_type>(settings_.compute_data_type),
                                          tensors.data(),
                                          tensors.size(),
                                          nodes.data(),
                                          nodes_.size()};
    TREADLE_RETURN_IF_BAD(call(&Library::graph_create, &description, graph));
    sent_ = std::move(numbering.tensors);
    is_sent_ = true;
    return {};
  }

  /// Fills in what the library inferred, which does not count as a change.
  error_t read_back(const treadle_graph* graph, bool with_uids) {
    for (size_t index = 0; index < sent_.size(); ++index) {
      treadle_tensor inferred{};
      TREADLE_RETURN_IF_BAD(call(&Library::graph_tensor, graph, index, &inferred));
      fill_in(*sent_[index].tensor, inferred, with_uids);
    }
    return {};
  }

  /// A copy of a tensor that only the library may know, as after deserialization.
  static error_t read_tensor(const treadle_graph* graph, size_t index, graph::Tensor_attributes& tensor) {
    treadle_tensor flat{};
    TREADLE_RETURN_IF_BAD(call(&Library::graph_tensor, graph, index, &flat));
    tensor = {};
    fill_in(tensor, flat, true);
    tensor.set_name(flat.name)
        .set_is_virtual((flat.flags & TREADLE_TENSOR_VIRTUAL) != 0)
        .set_is_pass_by_value((flat.flags & (TREADLE_TENSOR_BY_VALUE | TREADLE_TENSOR_EMBEDDED)) != 0)
        .set_is_bool_array((flat.flags & TREADLE_TENSOR_BOOL_ARRAY) != 0)
        .set_reordering_type(static_cast<TensorReordering_t>(flat.reordering))
        .set_alignment(flat.alignment)
        .set_ragged_offset_multiplier(flat.ragged_multiplier)
        .set_vector_count_and_dimension(flat.vector_count, flat.vector_axis);
    if ((flat.flags & TREADLE_TENSOR_RAGGED) == 0) return {};
    tensor.ragged_offset_ = std::make_shared<graph::Tensor_attributes>();
    return read_tensor(graph, static_cast<size_t>(flat.ragged_offset), *tensor.ragged_offset_);
  }

 private:
  struct Sent {
    TensorPtr tensor;
    uint64_t revision;
  };
  struct Numbering {
    std::vector<Sent> tensors;
    std::unordered_map<const void*, int32_t> indices;
  };
  /// Without a numbering every tensor is 0, which serves where only the presence of a port matters.
  struct IndexOf {
    Numbering* numbering;
    [[gnu::noinline]] int32_t operator()(const TensorPtr& tensor) const {
      if (numbering == nullptr) return 0;
      const auto next = static_cast<int32_t>(numbering->tensors.size());
      const auto [entry, is_new] = numbering->indices.try_emplace(tensor.get(), next);
      if (is_new) numbering->tensors.push_back({tensor, tensor->revision_});
      return entry->second;
    }
  };

  static TensorPtr add_result(NodeRecord& node, const char* port) {
    auto tensor = std::make_shared<graph::Tensor_attributes>();
    tensor->set_name(node.name + "::" + port).set_is_virtual(true);
    node.set_output(port, tensor);
    return tensor;
  }

  TensorPtr add_argument(const NodeRecord& owner, const NodeRecord::CallbackPorts& ports) {
    NodeRecord source;
    source.op = ports.op;
    source.name = owner.name + "::" + ports.port;
    source.compute_data_type = owner.compute_data_type;
    for (const char* name : ports.shared) {
      for (const auto& input : owner.inputs) {
        if (NodeRecord::same(input.name, name)) source.inputs.push_back(input);
      }
      for (const auto& attribute : owner.attributes) {
        if (NodeRecord::same(attribute.name, name)) source.attributes.push_back(attribute);
      }
    }
    TensorPtr argument = add_result(source, ports.op_output);
    nodes_.push_back(std::move(source));
    return argument;
  }

  static treadle_tensor flatten(const graph::Tensor_attributes& tensor, Numbering& numbering) {
    const auto flag = [](bool is_set, uint32_t bit) { return is_set ? bit : 0; };
    const bool is_embedded = tensor.value_.is_set();
    const bool is_ragged = tensor.ragged_offset_ != nullptr;
    return {tensor.name_.c_str(),
            view_of(tensor.dim_),
            view_of(tensor.stride_),
            static_cast<treadle_data_type>(tensor.data_type_),
            flag(tensor.is_virtual_, TREADLE_TENSOR_VIRTUAL) | flag(is_embedded, TREADLE_TENSOR_EMBEDDED) |
                flag(tensor.is_pass_by_value_ && !is_embedded, TREADLE_TENSOR_BY_VALUE) |
                flag(tensor.has_uid_, TREADLE_TENSOR_HAS_UID) | flag(is_ragged, TREADLE_TENSOR_RAGGED) |
                flag(tensor.is_bool_array_, TREADLE_TENSOR_BOOL_ARRAY),
            tensor.uid_,
            tensor.alignment_,
            static_cast<treadle_tensor_reordering>(tensor.reordering_),
            is_ragged ? IndexOf{&numbering}(tensor.ragged_offset_) : 0,
            tensor.ragged_multiplier_,
            tensor.vector_count_,
            tensor.vector_axis_,
            tensor.value_.real,
            tensor.value_.integer};
  }

  static void fill_in(graph::Tensor_attributes& tensor, const treadle_tensor& inferred, bool with_uid) {
    tensor.dim_.assign(inferred.dims.data, inferred.dims.data + inferred.dims.count);
    tensor.stride_.assign(inferred.strides.data, inferred.strides.data + inferred.strides.count);
    tensor.data_type_ = static_cast<DataType_t>(inferred.data_type);
    if (!with_uid) return;
    tensor.uid_ = inferred.uid;
    tensor.has_uid_ = true;
  }

  Settings settings_;
  std::vector<NodeRecord> nodes_;
  std::vector<Sent> sent_;  ///< In the library's order.
  bool is_sent_ = false;
};

}  // namespace treadle::detail
