// What an op's `infer` works with.
#pragma once

#include "graph/node_reader.h"

namespace treadle {

/// The original's status for sizes that do not fit together, which it leaves to cuDNN to find.
inline constexpr Status kMismatch = Status::CUDNN_BACKEND_API_FAILED;

/// Inputs arrive with dims, strides and type. Outputs have what the user set. What `infer` leaves unset takes row-major
/// strides and the graph's default type. The calls that name an output do nothing if the node lacks it.
class Inference : public NodeReader {
 public:
  Inference(Graph& graph, const Node& node) : NodeReader(graph, node), tensors_(graph.tensors) {}

  void require_rank(std::string_view port, int lowest, int highest) const;
  /// For an input, checks. For an output, checks or sets.
  void require_dims(std::string_view port, const Dims& dims);
  void require_broadcasts_to(std::string_view port, const Dims& dims) const;
  void require_type(std::string_view port, std::initializer_list<DataType> types) const;
  /// For outputs whose dims only the program can know.
  void require_dims_given(std::string_view port) const;

  void default_dims(std::string_view port, const Dims& dims);
  void default_strides(std::string_view port, const Dims& strides);
  /// For an input whose declared strides do not describe its memory.
  void replace_strides(std::string_view port, const Dims& strides) { tensors_[id(port)].strides = strides; }
  void default_layout(std::string_view port, const AxisList& order);
  void default_type(std::string_view port, DataType type);
  /// The original copies strides, gaps included, and programs allocate by what they read back. Where the dims differ
  /// or the elements would overlap, only the axis order is kept.
  void default_strides_like(std::string_view port, const Dims& model_dims, const Dims& model_strides);
  /// Requires `dims`, and defaults to strides like those of `model`.
  void shape_like(std::string_view port, std::string_view model, const Dims& dims);
  void shape_like(std::string_view port, std::string_view model) { shape_like(port, model, dims(model)); }

 private:
  std::vector<Tensor>& tensors_;
};

}  // namespace treadle
