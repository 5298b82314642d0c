// The engine of kernels/linear_attention/generic.
#include <algorithm>
#include <bit>

#include "engines/fusion.h"
#include "engines/linear_attention/binding.h"

namespace treadle::linear {
namespace {

using device::GenericShape;

GenericShape shape_of(const LinearAttention& anchor) {
  return {
      std::max(GenericShape::kLeastWidth, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(anchor.columns()))))};
}

bool decays_columns(const LinearAttention& anchor) {
  if (anchor.gates) return anchor.gates->dims[2] > 1;
  return anchor.log_decay && !anchor.has_one_decay() && !anchor.decays_rows;
}

int64_t blocks_of(const LinearAttention& anchor) {
  return anchor.sequences.count * anchor.heads * ceil_div(anchor.rows, shape_of(anchor).rows());
}

int shared_bytes(const LinearAttention& anchor) {
  const auto count = [](std::initializer_list<bool> tensors) { return std::ranges::count(tensors, true); };
  const GenericShape shape = shape_of(anchor);
  const int64_t for_columns =
      1 + count({anchor.q.has_value(), anchor.probe.has_value(), anchor.extra_k.has_value(), decays_columns(anchor)});
  constexpr int kMostForRows = 5;
  return static_cast<int>(
      bytes_of(anchor.real, shape.tokens() * (for_columns * shape.width + kMostForRows * shape.rows())));
}

KernelCall call_of(const LinearAttention& anchor) {
  constexpr int kVector = GenericShape::kVector;
  const bool is_aligned = has_aligned_runs(anchor.initial_state, kVector) &&
                          has_aligned_runs(anchor.final_state, kVector) &&
                          has_aligned_runs(anchor.checkpoints, kVector);
  device::ForwardProblem params{};
  Binder binder(params);
  fill(binder, params, anchor);
  fill(binder, params.initial_state, anchor.initial_state, is_aligned ? kVector : 1);
  fill(binder, params.final_state, anchor.final_state, is_aligned ? kVector : 1);
  fill(binder, params.checkpoints, anchor.checkpoints, is_aligned ? kVector : 1);
  params.checkpoint_interval = kernels::Divisor::of(anchor.checkpoint_interval);
  fill(binder, params.q, anchor.q, anchor.heads);
  fill(binder, params.k, anchor.k, anchor.heads);
  fill(binder, params.v, anchor.v, anchor.heads);
  fill(binder, params.o, anchor.o, anchor.heads);
  fill(binder, params.extra_k, anchor.extra_k, anchor.heads);
  fill(binder, params.extra_v, anchor.extra_v, anchor.heads);
  fill(binder, params.probe, anchor.probe, anchor.heads);
  fill(binder, params.recalled, anchor.recalled, anchor.heads);
  const auto repeat_for_rows = [&](device::Tokens& tensor) {
    tensor.features = params.rows;
    tensor.feature_stride = 0;
  };
  repeat_for_rows(params.strength);
  repeat_for_rows(params.skip);
  if (anchor.has_one_decay()) repeat_for_rows(params.log_decay);

  Arguments arguments = binder.arguments();
  append_operands(arguments, anchor.gates.value_or(Expression{}));

  const auto gate_type = [&](const std::optional<View>& gate) {
    return anchor.gates ? kernel_type(anchor.real) : element_of(gate);
  };
  StructWriter config("Config");
  config.type("Gates", anchor.gates ? "GateFunction" : "linear::NoGates").type("Skip", element_of(anchor.skip));
  config.type("Real", anchor.real).type("Q", element_of(anchor.q)).type("K", anchor.k.dtype);
  config.type("V", element_of(anchor.v)).type("Strength", gate_type(anchor.strength)).type("O", element_of(anchor.o));
  config.type(decays_columns(anchor) ? "ColumnDecay" : "RowDecay", gate_type(anchor.log_decay));
  config.type(decays_columns(anchor) ? "RowDecay" : "ColumnDecay", element_of(std::nullopt));
  config.type("InitialState", element_of(anchor.initial_state)).type("FinalState", element_of(anchor.final_state));
  config.type("ExtraK", element_of(anchor.extra_k)).type("ExtraV", element_of(anchor.extra_v));
  config.type("Probe", element_of(anchor.probe)).type("Recalled", element_of(anchor.recalled));
  config.constant("kWidth", shape_of(anchor).width).constant("kStatesAreAligned", is_aligned);
  config.constant("kErases", anchor.erases).constant("kNormalizes", anchor.normalizes);
  config.constant("kIsReversed", anchor.is_reversed).constant("kReadsFirst", anchor.reads_first);
  config.constant("kHasCheckpoints", anchor.checkpoints.has_value());
  const std::string gates = anchor.gates ? fusion_source("GateFunction", *anchor.gates) : "";
  return {kernel_source("generic_linear_attention", "linear_attention/generic/kernel.cuh", gates + config.str(),
                        "linear::Generic<Config>"),
          {.blocks = std::max<int64_t>(blocks_of(anchor), 1),  // With no sequences, there may be tokens to clear.
           .threads = GenericShape::kThreads,
           .shared_bytes = shared_bytes(anchor),
           .starts_early = true,
           .arguments = std::move(arguments)}};
}

double microseconds(const LinearAttention& anchor, const Target& target) {
  constexpr double kLaunchMicroseconds = 3, kTokenMicroseconds = 0.15, kBytesPerSmMicrosecond = 2.2e4;
  const auto blocks_per_sm = static_cast<double>(ceil_div(blocks_of(anchor), target.sm_count));
  const double length =
      static_cast<double>(anchor.sequences.tokens) / static_cast<double>(std::max<int64_t>(anchor.sequences.count, 1));
  const double bytes = bytes_in({anchor.q, anchor.k, anchor.v, anchor.o, anchor.initial_state, anchor.final_state});
  return kLaunchMicroseconds +
         std::max(blocks_per_sm * length * kTokenMicroseconds, bytes / kBytesPerSmMicrosecond / target.sm_count);
}

Offer offer(const Step& step, const Target& target) {
  const auto* anchor = step.anchor<LinearAttention>();
  if (anchor == nullptr) return {};
  return {{{.name = "recurrent",
            .microseconds = microseconds(*anchor, target),
            .shared_bytes = shared_bytes(*anchor),
            .emit = [anchor] { return std::vector<Action>{call_of(*anchor)}; }}}};
}

}  // namespace
}  // namespace treadle::linear

namespace treadle {

extern const Engine kGenericLinearAttention{"generic_linear_attention", Engine::Family::kGeneric, linear::offer};

}  // namespace treadle
