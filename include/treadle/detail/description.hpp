// The recorded nodes and their tensors: sent to the library as a treadle_description, and completed from its answer.
#pragma once

#include <unordered_map>

#include "treadle/detail/library.hpp"
#include "treadle/detail/scratch.hpp"
#include "treadle/node.hpp"

namespace treadle::detail {

/// Each tensor's index in the description.
using Numbering = std::unordered_map<TensorPtr, int32_t>;

/// Numbers the tensor, and its ragged offsets, if they are new.
[[gnu::noinline]] inline int32_t index_of(const TensorPtr& tensor, Numbering& numbering) {
  const size_t next = numbering.size();
  int32_t& index = numbering[tensor];
  if (numbering.size() == next) return index;
  index = static_cast<int32_t>(next);
  if (const TensorPtr& offsets = tensor->get_ragged_offset()) index_of(offsets, numbering);
  return index;
}

/// Nodes as the C interface takes them. It points into the records.
class FlatNodes {
 public:
  /// Without a numbering every tensor is 0, which serves where only the presence of a port matters.
  [[gnu::cold]] FlatNodes(const NodeRecord* records, size_t count, Numbering* numbering)
      : nodes_(count), ports_(field_count(records, count)), attributes_(field_count(records, count)) {
    treadle_port* port = ports_.data();
    treadle_attribute* attribute = attributes_.data();
    for (size_t index = 0; index < count; ++index) {
      const NodeRecord& record = records[index];
      treadle_node& node = nodes_[index];
      node.op = record.op;
      node.name = record.name.c_str();
      node.compute_data_type = static_cast<treadle_data_type>(record.compute_data_type);
      node.inputs = port;
      node.input_count = write_ports(record, Field::kInput, numbering, port);
      node.outputs = port;
      node.output_count = write_ports(record, Field::kOutput, numbering, port);
      node.attributes = attribute;
      for (const Field& field : record.fields) {
        if (field.kind == Field::kAttribute)
          *attribute++ = {field.name, field.integer, field.real, view_of(field.integers)};
      }
      node.attribute_count = static_cast<size_t>(attribute - node.attributes);
    }
  }

  const treadle_node* data() const { return nodes_.data(); }

 private:
  static size_t field_count(const NodeRecord* records, size_t count) {
    size_t fields = 0;
    for (size_t index = 0; index < count; ++index) fields += records[index].fields.size();
    return fields;
  }
  static size_t write_ports(const NodeRecord& record, Field::Kind kind, Numbering* numbering, treadle_port*& next) {
    const treadle_port* first = next;
    for (const Field& field : record.fields) {
      if (field.kind != kind || field.tensor == nullptr) continue;
      *next++ = {field.name, numbering != nullptr ? index_of(field.tensor, *numbering) : 0};
    }
    return static_cast<size_t>(next - first);
  }

  Scratch<treadle_node> nodes_;
  Scratch<treadle_port> ports_;
  Scratch<treadle_attribute> attributes_;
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
    sent_at_ = 0;
    return settings_;
  }
  bool has_nodes() const { return !nodes_.empty(); }

  /// Adds the node and makes those of its results that exist. If it is refused, it has them all, so that a caller who
  /// cannot report the failure may go on until validation reports it again.
  [[gnu::noinline]] error_t add(NodeRecord&& node, const Result* results, TensorPtr* tensors, size_t count) {
    uint64_t existing = 0;
    const FlatNodes flat(&node, 1, nullptr);
    error_t error = call(&Library::node_outputs, flat.data(), &existing);
    for (const Field& field : node.fields) {
      if (field.tensor != nullptr && field.tensor->name_.empty()) name_after(node, field.name, field.tensor->name_);
    }
    for (size_t index = 0; index < count; ++index) {
      if (error.is_good() && (existing >> results[index].position & 1) == 0) continue;
      tensors[index] = add_result(node, results[index].port);
    }
    nodes_.push_back(std::move(node));
    sent_at_ = 0;
    return error;
  }
  void remove_last_node() { nodes_.pop_back(); }

  /// Runs each callback once, on `graph`. They add nodes, so no reference into nodes_ is held across a call.
  [[gnu::cold]] void trace_callbacks(void* graph) {
    for (size_t index = 0; index < nodes_.size(); ++index) {
      while (const Callback* callback = next_callback(nodes_[index])) {
        const TensorPtr argument = add_argument(nodes_[index], *callback);
        const TensorPtr result = callback->function(graph, argument);
        nodes_[index].set_input(callback->argument_port, argument);
        nodes_[index].set_input(callback->port, result);
        nodes_[index].field(Field::kCallback, callback->port).callback.reset();
      }
    }
  }

  bool changed_since_sent() const {
    for (const auto& [tensor, index] : sent_) {
      if (tensor->revision_.time > sent_at_) return true;
    }
    return sent_at_ == 0;
  }

  /// Sends the tensors that the nodes use, and no others.
  [[gnu::cold]] error_t send(treadle_graph** graph) {
    sent_at_ = 0;
    sent_.clear();
    const FlatNodes nodes(nodes_.data(), nodes_.size(), &sent_);
    const Scratch<treadle_tensor> tensors(sent_.size());
    for (const auto& [tensor, index] : sent_) tensors[index] = flatten(*tensor);
    const treadle_description description{settings_.name.c_str(),
                                          static_cast<treadle_data_type>(settings_.io_data_type),
                                          static_cast<treadle_data_type>(settings_.intermediate_data_type),
                                          static_cast<treadle_data_type>(settings_.compute_data_type),
                                          tensors.data(),
                                          sent_.size(),
                                          nodes.data(),
                                          nodes_.size()};
    TREADLE_RETURN_IF_BAD(call(&Library::graph_create, &description, graph));
    sent_at_ = Revision::now();
    return {};
  }

  /// Fills in what the library inferred, which does not count as a change.
  [[gnu::noinline]] error_t read_back(const treadle_graph* graph, bool with_uids) {
    for (const auto& [tensor, index] : sent_) {
      treadle_tensor inferred{};
      TREADLE_RETURN_IF_BAD(call(&Library::graph_tensor, graph, static_cast<size_t>(index), &inferred));
      fill_in(*tensor, inferred, with_uids);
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
    tensor.ragged_offset_ = new_tensor({});
    return read_tensor(graph, static_cast<size_t>(flat.ragged_offset), *tensor.ragged_offset_);
  }

 private:
  [[gnu::noinline]] static void name_after(const NodeRecord& node, const char* port, std::string& name) {
    name.assign(node.name).append("::").append(port);
  }

  [[gnu::noinline]] static TensorPtr add_result(NodeRecord& node, const char* port) {
    TensorPtr tensor = new_tensor({});
    name_after(node, port, tensor->name_);
    tensor->is_virtual_ = true;
    node.set_output(port, tensor);
    return tensor;
  }

  /// In the order of their names, so that SCORE_MOD_BPROP may use tensors that SCORE_MOD made.
  static const Callback* next_callback(const NodeRecord& node) {
    const Callback* first = nullptr;
    for (const Field& field : node.fields) {
      if (field.callback == nullptr) continue;
      if (first == nullptr || std::strcmp(field.name, first->port) < 0) first = field.callback.get();
    }
    return first;
  }

  TensorPtr add_argument(const NodeRecord& owner, const Callback& callback) {
    NodeRecord source;
    source.op = callback.op;
    name_after(owner, callback.port, source.name);
    source.compute_data_type = owner.compute_data_type;
    for (const Field& field : owner.fields) {
      for (const char* name : callback.shared) {
        if (field.kind != Field::kCallback && field.is_named(name)) source.append(field.kind, name) = field;
      }
    }
    TensorPtr argument = add_result(source, callback.op_output);
    nodes_.push_back(std::move(source));
    return argument;
  }

  treadle_tensor flatten(const graph::Tensor_attributes& tensor) {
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
            is_ragged ? index_of(tensor.ragged_offset_, sent_) : 0,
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
  Numbering sent_;
  uint64_t sent_at_ = 0;  ///< 0 if the nodes or settings have changed since.
};

}  // namespace treadle::detail
