// Layer, RMS, adaptive layer and instance norm.
#include "graph/ops/normalization.h"

namespace treadle {
namespace {

using normalization::Form;

constexpr AxisSet kBatchAxis = axis_bit(0), kChannelAxis = axis_bit(1);

/// The axes that the scale spans. Without one the bias or the statistics tell, and last of all it is all but the first.
AxisSet layer_axes(const NodeReader& op) {
  const int rank = op.tensor("X").rank();
  for (const char* port : {"SCALE", "BIAS"}) {
    if (op.has(port)) return spanned_axes(padded_to_rank(op.dims(port), rank));
  }
  if (op.has("INV_VARIANCE") && op.tensor("INV_VARIANCE").rank() == rank) return ~spanned_axes(op.dims("INV_VARIANCE"));
  return rank == 1 ? kBatchAxis : ~kBatchAxis;
}

Form layer(const NodeReader& op) { return {layer_axes(op)}; }
Form rms(const NodeReader& op) { return {.axes = layer_axes(op), .is_centered = false}; }
Form adaptive(const NodeReader& op) { return {layer_axes(op) & ~kBatchAxis}; }
Form instance(const NodeReader& /*op*/) { return {~(kBatchAxis | kChannelAxis)}; }

bool is_training(const NodeReader& op) {
  return op.get_or("forward_phase", NormFwdPhase_t::NOT_SET) == NormFwdPhase_t::TRAINING;
}

template <Form (*kForm)(const NodeReader&)>
Dims input_dims(const NodeReader& op, std::string_view port) {
  if (kForm == instance) return normalization::default_input_dims(op, port, kChannelAxis, kBatchAxis | kChannelAxis);
  return normalization::default_input_dims(op, port, ~kBatchAxis, kBatchAxis);
}

template <Form (*kForm)(const NodeReader&)>
OpDef forward(std::string_view name, std::string_view summary, Spellings spellings) {
  spellings.cpp_setters.insert(spellings.cpp_setters.end(),
                               {"set_forward_phase(forward_phase)", "set_epsilon(EPSILON)"});
  std::vector<OutputDef> outputs{"Y", output("MEAN").when(is_training), output("INV_VARIANCE").when(is_training)};
  if (kForm == rms) outputs.erase(outputs.begin() + 1);
  return {.name = name,
          .summary = summary,
          .inputs = {"X", input("SCALE").optional(), input("BIAS").optional(), input("EPSILON").or_number()},
          .attributes = {required<NormFwdPhase_t>("forward_phase")},
          .outputs = outputs,
          .spellings = spellings,
          .infer = [](Inference& op) { normalization::infer_forward(op, kForm(op)); },
          .decompose = [](Lowering& op) { normalization::decompose_forward(op, kForm(op)); },
          .default_input_dims = input_dims<kForm>,
          .packs_masks = true};
}

template <Form (*kForm)(const NodeReader&)>
OpDef backward(std::string_view name, std::string_view summary, Spellings spellings) {
  spellings.cpp_setters = {"set_saved_mean_and_inv_variance(MEAN, INV_VARIANCE)", "set_epsilon(EPSILON)"};
  return {.name = name,
          .summary = summary,
          .inputs = {"DY", "X", "SCALE", input("MEAN").optional(), input("INV_VARIANCE").optional(),
                     input("EPSILON").optional().or_number()},
          .outputs = {"DX", "DSCALE", "DBIAS"},
          .spellings = spellings,
          .infer = [](Inference& op) { normalization::infer_backward(op, kForm(op)); },
          .decompose = [](Lowering& op) { normalization::decompose_backward(op, kForm(op)); },
          .default_input_dims = input_dims<kForm>,
          .packs_masks = true};
}

constexpr normalization::GradientPorts kRmsGradientPorts{"Dscale", "Dbias"};

}  // namespace

extern const OpDef kLayerNorm =
    forward<layer>("layernorm",
                   "Y = (X - mean) / sqrt(variance + epsilon) * SCALE + BIAS, over the axes on which SCALE is not 1. "
                   "INV_VARIANCE is 1 / sqrt(variance + epsilon).",
                   {{"layernorm(norm_forward_phase: forward_phase, input: X, scale, bias, epsilon, ...)"},
                    "Layernorm_attributes",
                    {"layernorm(X, SCALE, BIAS)"}});

extern const OpDef kRmsNorm = forward<rms>(
    "rmsnorm", "Y = X / sqrt(mean(X * X) + epsilon) * SCALE + BIAS, over the axes on which SCALE is not 1.",
    {{"rmsnorm(norm_forward_phase: forward_phase, input: X, scale, bias=None, epsilon, ...)"},
     "Rmsnorm_attributes",
     {"rmsnorm(X, SCALE)"},
     {"set_bias(BIAS)"}});

extern const OpDef kAdaptiveLayerNorm = forward<adaptive>(
    "adalayernorm", "Layer norm whose SCALE and BIAS may also vary along the first axis, which is not normalised.",
    {{"adalayernorm(norm_forward_phase: forward_phase, input: X, scale, bias=None, epsilon, ...)"},
     "AdaLayernorm_attributes",
     {"adalayernorm(X, SCALE, BIAS)"}});

extern const OpDef kInstanceNorm =
    forward<instance>("instancenorm", "Normalises each channel of each sample over the spatial axes, those from 2 on.",
                      {{"instancenorm(norm_forward_phase: forward_phase, input: X, scale, bias, epsilon, ...)"},
                       "Instancenorm_attributes",
                       {"instancenorm(X, SCALE, BIAS)"}});

extern const OpDef kLayerNormBackward = backward<layer>(
    "layernorm_backward", "The gradients of layer norm, from the saved statistics or else from EPSILON.",
    {{"layernorm_backward(grad: DY, input: X, scale, mean, inv_variance, ..., epsilon=None)"},
     "Layernorm_backward_attributes",
     {"layernorm_backward(DY, X, SCALE)"}});

extern const OpDef kAdaptiveLayerNormBackward = backward<adaptive>(
    "adalayernorm_backward", "The gradients of adaptive layer norm, from the saved statistics or else from EPSILON.",
    {{"adalayernorm_backward(grad: DY, input: X, scale, mean, inv_variance, ..., epsilon=None)"},
     "AdaLayernorm_backward_attributes",
     {"adalayernorm_backward(DY, X, SCALE)"}});

extern const OpDef kInstanceNormBackward = backward<instance>(
    "instancenorm_backward", "The gradients of instance norm, from the saved statistics or else from EPSILON.",
    {{"instancenorm_backward(grad: DY, input: X, scale, mean=None, inv_variance=None, ..., epsilon=None)"},
     "Instancenorm_backward_attributes",
     {"instancenorm_backward(DY, X, SCALE)"}});

extern const OpDef kRmsNormBackward{
    .name = "rmsnorm_backward",
    .summary = "The gradients of RMS norm.",
    .inputs = {"DY", "X", "SCALE", "INV_VARIANCE"},
    .attributes = {required<bool>("has_dbias")},
    .outputs = {"DX", kRmsGradientPorts.scale,
                output(kRmsGradientPorts.bias).when([](const NodeReader& op) { return op.flag("has_dbias"); })},
    .spellings = {{"rmsnorm_backward(grad: DY, input: X, scale, inv_variance, has_dbias, ...)"},
                  "Rmsnorm_backward_attributes",
                  {"rmsnorm_backward(DY, X, SCALE, INV_VARIANCE)"},
                  {"has_dbias(has_dbias)"}},
    .infer = [](Inference& op) { normalization::infer_backward(op, rms(op), kRmsGradientPorts); },
    .decompose = [](Lowering& op) { normalization::decompose_backward(op, rms(op), kRmsGradientPorts); },
    .default_input_dims = input_dims<rms>,
    .packs_masks = true,
};

}  // namespace treadle
