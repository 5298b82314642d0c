// A whole mixture-of-experts layer with SwiGLU experts. A token's weight is applied before the down-projection, so
// neither pass needs the experts' outputs again, and every sum has a fixed order.
#include "graph/anchors/matmul.h"
#include "graph/anchors/routing.h"
#include "graph/inference.h"
#include "graph/lowering.h"

namespace treadle {
namespace {

struct Sizes {
  int64_t tokens, top, experts, model_width, expert_width;

  explicit Sizes(const NodeReader& op)
      : tokens(op.dims("X")[0]),
        top(op.dims("EXPERT_IDS")[1]),
        experts(op.dims("W_DOWN")[0]),
        model_width(op.dims("X")[1]),
        expert_width(op.dims("W_DOWN")[2]) {}

  int64_t rows() const { return tokens * top; }
  Dims saved_dims() const { return {rows(), 3 * expert_width}; }
};

Sizes check_layer(Inference& op) {
  op.require_rank("X", 2, 2);
  op.require_rank("W_DOWN", 3, 3);
  op.require_rank("EXPERT_IDS", 2, 2);
  const Sizes sizes(op);
  op.require_dims("W_UP", {sizes.experts, 2 * sizes.expert_width, sizes.model_width});
  op.require_dims("W_DOWN", {sizes.experts, sizes.model_width, sizes.expert_width});
  op.require_dims("EXPERT_IDS", {sizes.tokens, sizes.top});
  op.require_dims("EXPERT_WEIGHTS", {sizes.tokens, sizes.top});
  op.require_type("EXPERT_IDS", {DataType::INT32, DataType::INT64});
  for (const char* port : {"X", "EXPERT_WEIGHTS"})
    op.require_type(port, {DataType::HALF, DataType::BFLOAT16, DataType::FLOAT});
  constexpr int64_t kMostRows = int64_t{1} << 30;
  if (sizes.experts == 0 || sizes.rows() > kMostRows) {
    op.fail(kMismatch, "{} has {} experts and {} has {} choices; there must be an expert, and at most 2^30 choices",
            op.describe("W_DOWN"), sizes.experts, op.describe("EXPERT_IDS"), sizes.rows());
  }
  return sizes;
}

/// What both passes are made of. Matrices with a row for each choice are [1, rows, width], sorted by expert.
class Layer : public Sizes {
 public:
  explicit Layer(Lowering& op) : Sizes(op), op_(op), builder_(op.builder()), dtype_(op.tensor("X").dtype) {
    routing_->choices = builder_.stored(reshape(op.raw("EXPERT_IDS"), {rows()}));
    routing_->weights = builder_.stored(reshape(op.raw("EXPERT_WEIGHTS"), {rows()}));
    routing_->experts = experts;
    routing_->top = top;
    routing_->offsets = builder_.allocate(Dtype::kInt32, {experts + 1}, {1});
    for (View* view : {&routing_->slots, &routing_->tokens, &routing_->rows})
      *view = builder_.allocate(Dtype::kInt32, {rows()}, {1});
    routing_->row_weights = builder_.allocate(Dtype::kFloat32, {rows()}, {1});
    builder_.run(routing_);
  }

  View allocate(int64_t width) { return builder_.allocate(dtype_, {1, rows(), width}, {0, width, 1}); }
  /// The part-th run of expert_width columns.
  View part(const View& view, int part) const { return view.slice(2, part * expert_width, expert_width); }
  Value row_weights() { return reshape(builder_.load(routing_->row_weights), {1, rows(), 1}); }

  Factor weights(std::string_view port) { return factor_of(op_.raw(port), Dtype::kFloat32); }
  /// The rows of a [tokens, width] input for each choice.
  Factor routed(std::string_view port) {
    return select_rows(factor_of(reshape(op_.raw(port), {1, tokens, model_width}), Dtype::kFloat32), routing_->tokens);
  }

  Value times_experts(Factor rows, Factor matrices) {
    return grouped_matmul(builder_, product(std::move(rows), std::move(matrices), Groups::Axis::kRows));
  }

  /// For each expert, left transposed times right over its rows.
  Value outer_products(const Factor& left, Factor right) {
    return grouped_matmul(builder_, product(left.transposed(), std::move(right), Groups::Axis::kDepth));
  }

  /// times_experts, summed over each token's choices, for the output at `port`.
  void sum_for_tokens(std::string_view port, Factor rows, Factor matrices) {
    Matmul to_slots = product(std::move(rows), std::move(matrices), Groups::Axis::kRows);
    to_slots.result_rows = routing_->slots;
    const Value slots =
        read_back(cast(grouped_matmul(builder_, std::move(to_slots)), dtype_), {tokens, top, model_width});
    const Value sums = sum(select(reshape(is_routed(), {tokens, top, 1}), slots, 0), axis_bit(1));
    op_.out(port, reshape(cast(sums, op_.tensor(port).dtype), {tokens, model_width}));
  }

  /// From [1, rows, 1] to [tokens, top].
  Value unsorted(Value of_rows) {
    const Value row = reshape(builder_.load(routing_->rows), {tokens, top});
    return select(is_routed(), gather(reshape(of_rows, {rows()}), {row}), 0);
  }

 private:
  Value is_routed() {
    const Value ids = op_.raw("EXPERT_IDS");
    return ids >= 0 && ids < builder_.integer_parameter(experts, ids.dtype());
  }

  Matmul product(Factor a, Factor b, Groups::Axis axis) const {
    Matmul result;
    result.a = std::move(a);
    result.b = std::move(b);
    result.groups = {axis, routing_->offsets, experts};
    return result;
  }

  Lowering& op_;
  Builder& builder_;
  Dtype dtype_;
  std::shared_ptr<Routing> routing_ = std::make_shared<Routing>();
};

enum SavedPart { kGate, kValue, kWeightedActivation };

bool is_training(const NodeReader& op) { return op.flag("is_training"); }

void infer_forward(Inference& op) {
  const Sizes sizes = check_layer(op);
  op.shape_like("Y", "X");
  if (!op.has("SAVED")) return;
  op.require_dims("SAVED", sizes.saved_dims());
  op.default_type("SAVED", op.tensor("X").data_type);
}

void decompose_forward(Lowering& op) {
  Layer layer(op);
  Builder& builder = op.builder();
  const Factor x = layer.routed("X");
  const Factor up = layer.weights("W_UP").transposed();
  const Value gate = layer.times_experts(x, {layer.part(up.view, kGate)});
  const Value value = layer.times_experts(x, {layer.part(up.view, kValue)});

  View activation;
  if (op.has("SAVED")) {
    const View saved = op.destination("SAVED").broadcast_to(padded_to_rank(layer.saved_dims(), 3));
    builder.store(gate, layer.part(saved, kGate));
    builder.store(value, layer.part(saved, kValue));
    activation = layer.part(saved, kWeightedActivation);
  } else {
    activation = layer.allocate(layer.expert_width);
  }
  builder.store(gate * sigmoid(gate) * value * layer.row_weights(), activation);
  layer.sum_for_tokens("Y", factor_of(builder.load(activation), Dtype::kFloat32), layer.weights("W_DOWN").transposed());
}

void infer_backward(Inference& op) {
  const Sizes sizes = check_layer(op);
  op.require_dims("DY", op.dims("X"));
  op.require_dims("SAVED", sizes.saved_dims());
  op.shape_like("DX", "X");
  op.shape_like("DW_UP", "W_UP");
  op.shape_like("DW_DOWN", "W_DOWN");
  op.shape_like("DEXPERT_WEIGHTS", "EXPERT_WEIGHTS");
}

void decompose_backward(Lowering& op) {
  Layer layer(op);
  Builder& builder = op.builder();
  const View saved = op.view("SAVED").broadcast_to(padded_to_rank(layer.saved_dims(), 3));
  const Factor dy = layer.routed("DY");

  const Value unweighted = layer.times_experts(dy, layer.weights("W_DOWN"));
  const Value gate = builder.load(layer.part(saved, kGate));
  const Value value = builder.load(layer.part(saved, kValue));
  const Value opening = sigmoid(gate);
  const Value swish = gate * opening;
  const Value of_activation = unweighted * layer.row_weights();
  const View of_projection = layer.allocate(2 * layer.expert_width);
  builder.store(of_activation * value * (opening + swish * (1 - opening)), layer.part(of_projection, kGate));
  builder.store(of_activation * swish, layer.part(of_projection, kValue));
  op.out("DEXPERT_WEIGHTS", layer.unsorted(sum(unweighted * swish * value, axis_bit(2))));

  const Factor activation = factor_of(builder.load(layer.part(saved, kWeightedActivation)), Dtype::kFloat32);
  op.out("DW_DOWN", layer.outer_products(dy, activation));
  op.out("DW_UP", layer.outer_products({of_projection}, layer.routed("X")));
  layer.sum_for_tokens("DX", {of_projection}, layer.weights("W_UP"));
}

}  // namespace

extern const OpDef kMoeMlp{
    .name = "moe_mlp",
    .summary =
        "A mixture-of-experts layer. For each of its choices e = EXPERT_IDS[t, k], token X[t] goes through W_UP[e] "
        "[2N, D], whose first N rows are the gate, SwiGLU, and W_DOWN[e] [D, N]; Y[t] is the sum of those, weighted by "
        "EXPERT_WEIGHTS[t, k]. A choice that names no expert adds nothing. SAVED is for moe_mlp_backward.",
    .inputs = {"X", "W_UP", "W_DOWN", "EXPERT_IDS", "EXPERT_WEIGHTS"},
    .attributes = {attribute<bool>("is_training")},
    .outputs = {"Y", output("SAVED").when(is_training)},
    .spellings = {.python = {"moe_mlp(x, w_up, w_down, expert_ids, expert_weights, is_training=False, "
                             "compute_data_type=FLOAT, name)"},
                  .cpp_class = "Moe_mlp_attributes",
                  .cpp_calls = {"moe_mlp(X, W_UP, W_DOWN, EXPERT_IDS, EXPERT_WEIGHTS)"},
                  .cpp_setters = {"set_is_training(is_training)"}},
    .infer = infer_forward,
    .decompose = decompose_forward,
};

extern const OpDef kMoeMlpBackward{
    .name = "moe_mlp_backward",
    .summary = "The gradients of moe_mlp. Those that are left virtual and unused are not computed.",
    .inputs = {"DY", "X", "W_UP", "W_DOWN", "EXPERT_IDS", "EXPERT_WEIGHTS", "SAVED"},
    .outputs = {"DX", "DW_UP", "DW_DOWN", "DEXPERT_WEIGHTS"},
    .spellings = {.python = {"moe_mlp_backward(dy, x, w_up, w_down, expert_ids, expert_weights, saved, "
                             "compute_data_type=FLOAT, name)"},
                  .cpp_class = "Moe_mlp_backward_attributes",
                  .cpp_calls = {"moe_mlp_backward(DY, X, W_UP, W_DOWN, EXPERT_IDS, EXPERT_WEIGHTS, SAVED)"}},
    .infer = infer_backward,
    .decompose = decompose_backward,
};

}  // namespace treadle
