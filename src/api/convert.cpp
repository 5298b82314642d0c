#include "api/convert.h"

#include <utility>

#include "graph/ports.h"
#include "plan/stored_plan.h"
#include "support/error.h"
#include "support/system.h"

namespace treadle {
namespace {

static_assert(kCpuDevice == TREADLE_DEVICE_CPU && kCurrentDevice == TREADLE_DEVICE_CURRENT &&
              Planner::kSelected == TREADLE_SELECTED_PLAN);

std::string_view text_or_empty(const char* text) { return text != nullptr ? text : ""; }

Dims dims_from(treadle_integers integers) {
  const auto values = array_from(integers.data, integers.count, "data");
  return {values.begin(), values.end()};
}

Tensor tensor_from(const treadle_tensor& record) {
  const auto has = [&](uint32_t flag) { return (record.flags & flag) != 0; };
  Tensor tensor{.name = std::string(text_or_empty(record.name)),
                .dims = dims_from(record.dims),
                .strides = dims_from(record.strides),
                .data_type = static_cast<DataType>(record.data_type),
                .is_virtual = has(TREADLE_TENSOR_VIRTUAL),
                .is_by_value = has(TREADLE_TENSOR_BY_VALUE),
                .is_bool_array = has(TREADLE_TENSOR_BOOL_ARRAY),
                .reordering = static_cast<TensorReordering_t>(record.reordering)};
  if (has(TREADLE_TENSOR_HAS_UID)) tensor.uid = record.uid;
  if (has(TREADLE_TENSOR_RAGGED)) tensor.ragged_offset = record.ragged_offset;
  if (has(TREADLE_TENSOR_EMBEDDED)) {
    const Dtype dtype = dtype_of(tensor.data_type);
    tensor.embedded = is_integer(dtype) || dtype == Dtype::kBool ? Tensor::Embedded(record.integer) : record.real;
  }
  if (record.alignment != 0) tensor.alignment = record.alignment;
  if (record.ragged_multiplier != 0) tensor.ragged_multiplier = record.ragged_multiplier;
  if (record.vector_count > 1) {
    tensor.vector_count = record.vector_count;
    tensor.vector_axis = record.vector_axis;
  }
  return tensor;
}

Attribute attribute_from(const AttributeDef& definition, const treadle_attribute& record) {
  if (definition.kind == AttributeDef::Kind::kReal) return record.real;
  if (definition.kind == AttributeDef::Kind::kIntegers) return dims_from(record.integers);
  return record.integer;
}

/// The usual GPU of an architecture, for planning where there is none.
Target typical_target(int arch) {
  const int shared_kilobytes = arch == 90 || arch / 10 == 10 ? 227 : arch == 80 ? 163 : 99;
  return {format("sm_{}", arch), arch, arch >= 90 ? 132 : 108, shared_kilobytes << 10,
          int64_t{arch >= 90 ? 50 : 40} << 20};
}

/// A GPU, as it plays the architecture that TREADLE_ARCH names.
Target as_stand_in(Target gpu) {
  const int64_t arch = environment_number("TREADLE_ARCH", gpu.arch);
  if (arch == gpu.arch) return gpu;
  // Hopper's kernels use instructions that no other GPU has. Those for later GPUs use none that Hopper lacks.
  if (arch < 80 || arch == 90 || arch > (gpu.arch >= 90 ? 1000 : gpu.arch)) {
    fail(Status::INVALID_VALUE, "TREADLE_ARCH is {}, but an sm_{} GPU cannot run the kernels of such an architecture",
         arch, gpu.arch);
  }
  gpu.stand_in_arch = std::exchange(gpu.arch, static_cast<int>(arch));
  gpu.name += format(" as sm_{}", arch);
  gpu.shared_bytes_per_block = std::min(gpu.shared_bytes_per_block, typical_target(gpu.arch).shared_bytes_per_block);
  return gpu;
}

}  // namespace

Node node_from(const treadle_node& record) {
  Node node = make_node(text_or_empty(record.op), text_or_empty(record.name));
  node.compute_type = static_cast<DataType>(record.compute_data_type);
  for (const treadle_port& port : array_from(record.inputs, record.input_count, "inputs"))
    add_input(node, text_or_empty(port.name), port.tensor);
  for (const treadle_port& port : array_from(record.outputs, record.output_count, "outputs"))
    set_output(node, text_or_empty(port.name), port.tensor);
  for (const treadle_attribute& attribute : array_from(record.attributes, record.attribute_count, "attributes")) {
    const AttributeDef& definition = attribute_definition(node, text_or_empty(attribute.name));
    set_attribute(node, definition, attribute_from(definition, attribute));
  }
  return node;
}

Graph graph_from(const treadle_description& record) {
  Graph graph{std::string(text_or_empty(record.name)), static_cast<DataType>(record.io_data_type),
              static_cast<DataType>(record.intermediate_data_type), static_cast<DataType>(record.compute_data_type)};
  for (const treadle_tensor& tensor : array_from(record.tensors, record.tensor_count, "tensors"))
    graph.tensors.push_back(tensor_from(tensor));
  for (const treadle_node& node : array_from(record.nodes, record.node_count, "nodes"))
    graph.nodes.push_back(node_from(node));
  return graph;
}

Placement placement_from(const treadle_target& record) {
  Placement placement{.sm_limit = std::max(record.sm_count, 0)};
  if (record.properties != nullptr) {
    placement.target = target_from_json(record.properties);
  } else {
    placement.device = resolve_device(record.device);
    placement.target = target_of(placement.device);
    if (placement.target.is_gpu() && record.sm_version != placement.target.arch)
      placement.target = as_stand_in(placement.target);
  }
  if (record.sm_version > 0 && record.sm_version != placement.target.arch) {
    placement.target = typical_target(record.sm_version);
    placement.device = kCurrentDevice;
  }
  return placement;
}

Call call_from(const treadle_call& record) {
  Call call{{record.context.device, record.context.stream},
            record.plan,
            {array_from(record.buffers, record.buffer_count, "buffers"), record.workspace, record.buffer_bytes}};
  for (const treadle_override& shape : array_from(record.overrides, record.override_count, "overrides")) {
    call.overrides.push_back({shape.uid, dims_from(shape.dims), dims_from(shape.strides)});
  }
  return call;
}

std::string_view text_from(treadle_bytes bytes) {
  return {array_from(static_cast<const char*>(bytes.data), bytes.size, "data").data(), bytes.size};
}

treadle_integers record_of(const Dims& dims) { return {dims.data(), dims.size()}; }

treadle_tensor record_of(const Tensor& tensor) {
  const auto flag = [](bool is_set, uint32_t bit) { return is_set ? bit : 0; };
  treadle_tensor record{.name = tensor.name.c_str(),
                        .dims = record_of(tensor.dims),
                        .strides = record_of(tensor.strides),
                        .data_type = static_cast<treadle_data_type>(tensor.data_type),
                        .flags = flag(tensor.is_virtual, TREADLE_TENSOR_VIRTUAL) |
                                 flag(tensor.is_by_value, TREADLE_TENSOR_BY_VALUE) |
                                 flag(tensor.embedded.has_value(), TREADLE_TENSOR_EMBEDDED) |
                                 flag(tensor.uid.has_value(), TREADLE_TENSOR_HAS_UID) |
                                 flag(tensor.ragged_offset.has_value(), TREADLE_TENSOR_RAGGED) |
                                 flag(tensor.is_bool_array, TREADLE_TENSOR_BOOL_ARRAY),
                        .uid = tensor.uid.value_or(0),
                        .alignment = tensor.alignment,
                        .reordering = static_cast<treadle_tensor_reordering>(tensor.reordering),
                        .ragged_offset = tensor.ragged_offset.value_or(0),
                        .ragged_multiplier = tensor.ragged_multiplier,
                        .vector_count = tensor.vector_count,
                        .vector_axis = tensor.vector_axis};
  if (tensor.embedded) {
    if (const auto* real = std::get_if<double>(&*tensor.embedded)) record.real = *real;
    if (const auto* integer = std::get_if<int64_t>(&*tensor.embedded)) record.integer = *integer;
  }
  return record;
}

}  // namespace treadle
