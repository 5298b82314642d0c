// Batch norm, whole and in the parts that programs fuse with convolutions.
#include "graph/ops/normalization.h"

namespace treadle {
namespace {

constexpr AxisSet kChannelAxis = axis_bit(1);
constexpr normalization::Form kForm{~kChannelAxis};

Dims input_dims(const NodeReader& op, std::string_view port) {
  return normalization::default_input_dims(op, port, kChannelAxis, kChannelAxis);
}

bool has_running_statistics(const NodeReader& op) { return op.has("PREV_RUNNING_MEAN") && op.has("PREV_RUNNING_VAR"); }

/// Each of these ports has one element for each channel of `model`.
void per_channel(Inference& op, std::string_view model, std::initializer_list<const char*> ports) {
  op.require_rank(model, 2, Expression::kMaxRank);
  for (const char* port : ports) {
    op.require_dims(port, reduced(op.dims(model), kForm.axes));
    op.default_layout(port, channels_last_order(op.tensor(model).rank()));
  }
}

void infer_running_statistics(Inference& op, std::string_view model) {
  if (op.has("PREV_RUNNING_MEAN") || op.has("PREV_RUNNING_VAR")) {
    for (const char* port : {"PREV_RUNNING_MEAN", "PREV_RUNNING_VAR", "MOMENTUM"}) op.id(port);
  }
  op.require_broadcasts_to("MOMENTUM", Dims(op.dims(model).size(), 1));
  per_channel(op, model, {"PREV_RUNNING_MEAN", "PREV_RUNNING_VAR", "NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR"});
}

void update_running_statistics(Lowering& op, const normalization::Statistics& statistics, Value count) {
  if (!has_running_statistics(op)) return;
  const Value momentum = op.in("MOMENTUM");
  const Value unbiased = statistics.variance * (count / maximum(count - 1, 1));
  op.out("NEXT_RUNNING_MEAN", (1 - momentum) * op.in("PREV_RUNNING_MEAN") + momentum * statistics.mean);
  op.out("NEXT_RUNNING_VAR", (1 - momentum) * op.in("PREV_RUNNING_VAR") + momentum * unbiased);
}

void refuse_peers(const Lowering& op) {
  if (!normalization::has_peers(op)) return;
  op.fail(Status::GRAPH_NOT_SUPPORTED,
          "peer_stats lists {} GPUs, and exchanging statistics between GPUs needs the cuDNN engine; "
          "without it, use genstats, an all-reduce and bn_finalize",
          op.list_size("PEER_STATS"));
}

Value batch_size(Lowering& op) { return op.number(static_cast<double>(volume(op.dims("X"), kForm.axes))); }

const OutputDef kNextMean = output("NEXT_RUNNING_MEAN").when(has_running_statistics);
const OutputDef kNextVariance = output("NEXT_RUNNING_VAR").when(has_running_statistics);
constexpr std::string_view kSetRunningStatistics =
    "set_previous_running_stats(PREV_RUNNING_MEAN, PREV_RUNNING_VAR, MOMENTUM)";

}  // namespace

extern const OpDef kBatchNorm{
    .name = "batchnorm",
    .summary =
        "Training batch norm, over every axis but 1. A running value becomes (1 - momentum) * old + momentum * this "
        "batch's, with "
        "the unbiased variance; old and new may share a buffer.",
    .inputs = {"X", "SCALE", "BIAS", input("EPSILON").or_number(), input("PREV_RUNNING_MEAN").optional(),
               input("PREV_RUNNING_VAR").optional(), input("MOMENTUM").optional().or_number(),
               input("PEER_STATS").optional().list()},
    .outputs = {"Y", "MEAN", "INV_VARIANCE", kNextMean, kNextVariance},
    .spellings = {{"batchnorm(input: X, scale, bias, in_running_mean: PREV_RUNNING_MEAN, in_running_var: "
                   "PREV_RUNNING_VAR, epsilon, momentum, peer_stats=[], ...)"},
                  "Batchnorm_attributes",
                  {"batchnorm(X, SCALE, BIAS)"},
                  {"set_epsilon(EPSILON)", kSetRunningStatistics, "set_peer_stats(PEER_STATS)"}},
    .infer =
        [](Inference& op) {
          per_channel(op, "X", {"SCALE", "BIAS"});
          normalization::infer_forward(op, kForm);
          infer_running_statistics(op, "X");
        },
    .decompose =
        [](Lowering& op) {
          refuse_peers(op);
          update_running_statistics(op, normalization::decompose_forward(op, kForm), batch_size(op));
        },
    .default_input_dims = input_dims,
    .packs_masks = true,
};

extern const OpDef kBatchNormInference{
    .name = "batchnorm_inference",
    .summary = "Y = (X - MEAN) * INV_VARIANCE * SCALE + BIAS.",
    .inputs = {"X", "MEAN", "INV_VARIANCE", "SCALE", "BIAS"},
    .outputs = {"Y"},
    .spellings = {{"batchnorm_inference(input: X, mean, inv_variance, scale, bias, ...)"},
                  "Batchnorm_inference_attributes",
                  {"batchnorm_inference(X, MEAN, INV_VARIANCE, SCALE, BIAS)"}},
    .infer =
        [](Inference& op) {
          per_channel(op, "X", {"MEAN", "INV_VARIANCE", "SCALE", "BIAS"});
          op.shape_like("Y", "X");
        },
    .decompose =
        [](Lowering& op) {
          op.out("Y", normalization::normalize(op, op.in("X"),
                                               {.mean = op.in("MEAN"), .inverse_deviation = op.in("INV_VARIANCE")}));
        },
    .default_input_dims = input_dims,
    .packs_masks = true,
};

extern const OpDef kBatchNormBackward{
    .name = "batchnorm_backward",
    .summary = "The gradients of training batch norm.",
    .inputs = {"DY", "X", "SCALE", "MEAN", "INV_VARIANCE", input("PEER_STATS").optional().list()},
    .outputs = {"DX", "DSCALE", "DBIAS"},
    .spellings = {{"batchnorm_backward(grad: DY, input: X, scale, mean, inv_variance, peer_stats=[], ...)"},
                  "Batchnorm_backward_attributes",
                  {"batchnorm_backward(DY, X, SCALE)"},
                  {"set_saved_mean_and_inv_variance(MEAN, INV_VARIANCE)", "set_peer_stats(PEER_STATS)"}},
    .infer =
        [](Inference& op) {
          per_channel(op, "X", {"SCALE"});
          normalization::infer_backward(op, kForm);
        },
    .decompose =
        [](Lowering& op) {
          refuse_peers(op);
          normalization::decompose_backward(op, kForm);
        },
    .default_input_dims = input_dims,
    .packs_masks = true,
};

extern const OpDef kGenerateStatistics{
    .name = "genstats",
    .summary = "The sum and the sum of squares of each channel.",
    .inputs = {"X"},
    .outputs = {"SUM", "SQ_SUM"},
    .spellings = {{"genstats(input: X, ...)"}, "Genstats_attributes", {"genstats(X)"}},
    .infer = [](Inference& op) { per_channel(op, "X", {"SUM", "SQ_SUM"}); },
    .decompose =
        [](Lowering& op) {
          const Value x = op.in("X");
          op.out("SUM", sum(x, kForm.axes));
          op.out("SQ_SUM", sum(x * x, kForm.axes));
        },
    .packs_masks = true,
};

extern const OpDef kBatchNormFinalize{
    .name = "bn_finalize",
    .summary =
        "Turns the sums of genstats over ACCUM_COUNT elements into statistics, and into the EQ_SCALE and EQ_BIAS for "
        "which "
        "X * EQ_SCALE + EQ_BIAS is the batch norm.",
    .inputs = {"SUM", "SQ_SUM", "SCALE", "BIAS", input("EPSILON").or_number(), "ACCUM_COUNT",
               input("PREV_RUNNING_MEAN").optional(), input("PREV_RUNNING_VAR").optional(),
               input("MOMENTUM").optional().or_number()},
    .outputs = {"EQ_SCALE", "EQ_BIAS", "MEAN", "INV_VARIANCE", kNextMean, kNextVariance},
    .spellings =
        {{"bn_finalize(sum, sq_sum, scale, bias, epsilon, accum_count, in_running_mean: PREV_RUNNING_MEAN=None, "
          "in_running_var: PREV_RUNNING_VAR=None, momentum=None, ...)"},
         "BN_finalize_attributes",
         {"bn_finalize(SUM, SQ_SUM, SCALE, BIAS, EPSILON, ACCUM_COUNT)"},
         {kSetRunningStatistics}},
    .infer =
        [](Inference& op) {
          per_channel(op, "SUM", {"SUM", "SQ_SUM", "SCALE", "BIAS", "EQ_SCALE", "EQ_BIAS", "MEAN", "INV_VARIANCE"});
          for (const char* port : {"EPSILON", "ACCUM_COUNT"})
            op.require_broadcasts_to(port, Dims(op.dims("SUM").size(), 1));
          infer_running_statistics(op, "SUM");
        },
    .decompose =
        [](Lowering& op) {
          const Value count = op.in("ACCUM_COUNT"), average = op.in("SUM") / count;
          // Rounding can take the difference below zero.
          const Value variance = maximum(op.in("SQ_SUM") / count - average * average, 0);
          const Value inverse = rsqrt(variance + op.in("EPSILON")), scale = op.in("SCALE") * inverse;
          op.out("EQ_SCALE", scale);
          op.out("EQ_BIAS", op.in("BIAS") - average * scale);
          op.out("MEAN", average);
          op.out("INV_VARIANCE", inverse);
          update_running_statistics(op, {average, variance}, count);
        },
    .packs_masks = true,
};

extern const OpDef kBatchNormWeightGradient{
    .name = "dbn_weight",
    .summary =
        "The parameter gradients of batch norm, and the factors for which DX = DY * EQ_SCALE_DY + X * EQ_SCALE_X + "
        "EQ_BIAS.",
    .inputs = {"DY", "X", "MEAN", "INV_VARIANCE", "SCALE"},
    .outputs = {"DSCALE", "DBIAS", "EQ_SCALE_DY", "EQ_SCALE_X", "EQ_BIAS"},
    .spellings = {{"dbn_weight(grad: DY, input: X, mean, inv_variance, scale, ...)"},
                  "DBN_weight_attributes",
                  {"dbn_weight(DY, X, MEAN, INV_VARIANCE, SCALE)"}},
    .infer =
        [](Inference& op) {
          op.require_dims("DY", op.dims("X"));
          per_channel(op, "X",
                      {"MEAN", "INV_VARIANCE", "SCALE", "DSCALE", "DBIAS", "EQ_SCALE_DY", "EQ_SCALE_X", "EQ_BIAS"});
        },
    .decompose =
        [](Lowering& op) {
          const Value dy = op.in("DY"), average = op.in("MEAN"), inverse = op.in("INV_VARIANCE"),
                      count = batch_size(op);
          const Value dscale = sum(dy * (op.in("X") - average), kForm.axes) * inverse, dbias = sum(dy, kForm.axes);
          const Value dy_factor = op.in("SCALE") * inverse, x_factor = -dy_factor * inverse * dscale / count;
          op.out("DSCALE", dscale);
          op.out("DBIAS", dbias);
          op.out("EQ_SCALE_DY", dy_factor);
          op.out("EQ_SCALE_X", x_factor);
          op.out("EQ_BIAS", -dy_factor * dbias / count - x_factor * average);
        },
    .default_input_dims = input_dims,
    .packs_masks = true,
};

}  // namespace treadle
