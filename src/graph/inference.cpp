#include "graph/inference.h"

#include <algorithm>

#include "graph/validate.h"

namespace treadle {

void Inference::require_rank(std::string_view port, int lowest, int highest) const {
  if (!has(port) || (tensor(port).rank() >= lowest && tensor(port).rank() <= highest)) return;
  fail(kMismatch, "{} has {} axes, but must have {}", describe(port), tensor(port).rank(),
       lowest == highest ? std::to_string(lowest) : format("{} to {}", lowest, highest));
}

void Inference::require_dims(std::string_view port, const Dims& dims) {
  if (!has(port)) return;
  default_dims(port, dims);
  if (tensor(port).dims != dims) fail(kMismatch, "{} must have dims {}", describe(port), dims);
}

void Inference::require_broadcasts_to(std::string_view port, const Dims& dims) const {
  if (!has(port) || tensor(port).embedded || broadcasts_to(tensor(port).dims, dims)) return;
  fail(kMismatch, "{} must broadcast to dims {}: each of its extents is either that or 1", describe(port), dims);
}

void Inference::require_type(std::string_view port, std::initializer_list<DataType> types) const {
  if (!has(port) || std::ranges::find(types, tensor(port).data_type) != types.end()) return;
  std::vector<std::string> names;
  for (const DataType type : types) names.emplace_back(enum_name(type));
  fail(Status::GRAPH_NOT_SUPPORTED, "{} has type {}, but must be {}", describe(port), tensor(port).data_type,
       join(names, " or "));
}

void Inference::require_dims_given(std::string_view port) const {
  if (!has(port)) return;
  Tensor& output = tensors_[id(port)];
  if (output.dims.empty()) output.dims = output.built_dims;
  if (output.dims.empty()) {
    fail(Status::ATTRIBUTE_NOT_SET, "the dims of output {} ('{}') cannot be inferred; call set_dim on it", port,
         output.name);
  }
}

void Inference::default_dims(std::string_view port, const Dims& dims) {
  if (!has(port) || !tensor(port).dims.empty()) return;
  tensors_[id(port)].dims = dims;
  check_extents(tensor(port));
}

void Inference::default_strides(std::string_view port, const Dims& strides) {
  if (has(port) && tensor(port).strides.empty()) tensors_[id(port)].strides = strides;
}

void Inference::default_layout(std::string_view port, const AxisList& order) {
  if (has(port) && tensor(port).dims.size() == order.size()) default_strides(port, packed_strides(dims(port), order));
}

void Inference::default_type(std::string_view port, DataType type) {
  if (has(port) && tensor(port).data_type == DataType::NOT_SET) tensors_[id(port)].data_type = type;
}

void Inference::default_strides_like(std::string_view port, const Dims& model_dims, const Dims& model_strides) {
  if (has(port) && dims(port) == model_dims && !surely_overlaps(model_dims, model_strides))
    default_strides(port, model_strides);
  default_layout(port, layout_order(model_dims, model_strides));
}

void Inference::shape_like(std::string_view port, std::string_view model, const Dims& dims) {
  require_dims(port, dims);
  const Tensor& like = tensor(model);
  like.ragged_offset ? default_layout(port, layout_order(like.dims, like.strides))
                     : default_strides_like(port, like.dims, like.strides);
}

}  // namespace treadle
