// The graph of each direct call.
#include "api/direct/direct.h"
#include "graph/ports.h"

namespace treadle::direct {
namespace {

constexpr const char* kTensorNames[] = {"a", "b", "alpha", "beta", "old c", "c"};

class Writer {
 public:
  explicit Writer(std::string_view name)
      : graph_{std::string(name), DataType::FLOAT, DataType::FLOAT, DataType::FLOAT} {}

  /// With a batch axis, as the vendors' libraries want it.
  TensorId matrix(Uid uid, const Layout& layout, DataType type = DataType::FLOAT) {
    const int64_t stride = std::max<int64_t>(layout.stride, 1);
    return add({.name = kTensorNames[uid],
                .dims = {1, layout.rows, layout.columns},
                .strides = {std::max<int64_t>(layout.rows, 1) * stride, stride, 1},
                .data_type = type,
                .uid = uid,
                .alignment = layout.alignment});
  }

  TensorId scalar(Uid uid) {
    return add({.name = kTensorNames[uid], .dims = {1, 1, 1}, .strides = {1, 1, 1}, .is_by_value = true, .uid = uid});
  }

  TensorId intermediate(Dims dims = {}) { return add({.dims = std::move(dims), .is_virtual = true}); }

  TensorId pointwise(PointwiseMode_t mode, TensorId left, TensorId right, TensorId result) {
    return node("pointwise", {{"IN_0", left}, {"IN_1", right}}, {"OUT_0", result}, static_cast<int64_t>(mode));
  }

  TensorId sum(TensorId values, TensorId result) {
    return node("reduction", {{"X", values}}, {"Y", result}, static_cast<int64_t>(ReductionMode_t::ADD));
  }

  TensorId product(TensorId a, TensorId b, TensorId result) {
    return node("matmul", {{"A", a}, {"B", b}}, {"C", result});
  }

  Graph graph() && { return std::move(graph_); }

 private:
  using Port = std::pair<std::string_view, TensorId>;

  TensorId add(Tensor tensor) {
    graph_.tensors.push_back(std::move(tensor));
    return static_cast<TensorId>(graph_.tensors.size()) - 1;
  }

  TensorId node(std::string_view op, std::initializer_list<Port> inputs, Port output,
                std::optional<int64_t> mode = std::nullopt) {
    Node& node = graph_.nodes.emplace_back(make_node(op, op));
    for (const auto& [port, tensor] : inputs) add_input(node, port, tensor);
    set_output(node, output.first, output.second);
    if (mode) set_attribute(node, attribute_definition(node, "mode"), *mode);
    return output.second;
  }

  Graph graph_;
};

}  // namespace

Graph graph_of(const Problem& problem) {
  using enum PointwiseMode_t;
  Writer writer(name_of(problem.routine));
  const DataType type = problem.routine == Routine::kHgemm ? DataType::HALF : DataType::FLOAT;
  const TensorId a = writer.matrix(kA, problem.a, type);
  const TensorId c = writer.matrix(kC, problem.c);
  const auto result = [&](bool is_last) {
    return is_last ? c : writer.intermediate({1, problem.c.rows, problem.c.columns});
  };

  TensorId value = result(!problem.has_alpha && !problem.has_beta);
  if (problem.routine == Routine::kReduceSum) {
    writer.sum(a, value);
  } else if (problem.routine == Routine::kGemv) {  // It is bound by memory, and the tensor cores would need a copy.
    writer.sum(writer.pointwise(MUL, a, writer.matrix(kB, problem.b), writer.intermediate()), value);
  } else {
    writer.product(a, writer.matrix(kB, problem.b, type), value);
  }
  if (problem.has_alpha) value = writer.pointwise(MUL, value, writer.scalar(kAlpha), result(!problem.has_beta));
  if (problem.has_beta) {
    const TensorId old = writer.matrix(kOldC, problem.c);
    writer.pointwise(ADD, value, writer.pointwise(MUL, old, writer.scalar(kBeta), result(false)), c);
  }
  return std::move(writer).graph();
}

}  // namespace treadle::direct
