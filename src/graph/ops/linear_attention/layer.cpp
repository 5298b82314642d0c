#include "graph/ops/linear_attention/layer.h"

#include "graph/scale_tiles.h"

namespace treadle::linear {

Value softplus(Value x) { return maximum(x, 0) + apply(Function::kLog1p, {exp(-abs(x))}); }

bool is_decode_step(const NodeReader& op, Roles roles) {
  constexpr int kMostTokens = 4;
  const Sizes sizes(op, roles);
  // With work before them too, the gates could be more than one expression holds.
  bool has_only_inputs = true;
  for (const char* port : {"G", "BETA", "DT", "A", "A_LOG", "DT_BIAS"})
    has_only_inputs = has_only_inputs && !(op.has(port) && (op.tensor(port).is_virtual || is_tiled(op.tensor(port))));
  return has_only_inputs && !op.flag("batch_invariant") && volume(sizes.token_dims) <= kMostTokens * sizes.sequences;
}

Layer::Layer(Lowering& op, Roles roles)
    : Sizes(op, roles),
      op_(op),
      builder_(op.builder()),
      real_(op.compute_dtype()),
      sequences_{sequences, volume(token_dims)} {
  if (op.has("CU_SEQLENS")) sequences_.offsets = op.view("CU_SEQLENS");
}

Value Layer::tokens(std::string_view port) {
  Dims dims(op_.dims(port).begin() + rank_of(token_dims) - 1, op_.dims(port).end());
  dims[0] = sequences_.tokens;
  dims.resize(3, 1);
  return reshape(op_.raw(port), dims);
}

Value Layer::parameter(std::string_view port) {
  return reshape(op_.in(port), {1, heads, volume(op_.dims(port)) / heads});
}

void Layer::out_tokens(std::string_view port, Value value) {
  op_.out(port, reshape(cast(value, op_.tensor(port).dtype), op_.dims(port)));
}

void Layer::out_parameter(std::string_view port, Value shares) {
  if (!op_.has(port)) return;
  const AxisSet axes = axis_bit(0) | (op_.tensor(port).rank() == 1 ? axis_bit(2) : 0);
  out_tokens(port, sum(masked(shares), axes));
}

Value Layer::masked(Value value) {
  if (!sequences_.offsets) return value;
  const auto offset = [&](int64_t index) { return builder_.load(sequences_.offsets->slice(0, index, 1)); };
  const Value token = builder_.coordinate(value.dims(), 0);
  return select(token >= offset(0) && token < offset(sequences), value, 0);
}

std::optional<View> Layer::state(std::string_view port) {
  if (!op_.has(port)) return std::nullopt;
  return builder_.stored(reshape(op_.raw(port), {op_.dims(port)[0], heads, value_size, key_size}));
}

Recurrence Layer::recurrence(const Operands& x) {
  const auto stored = [&](Value value) { return value ? std::optional(builder_.stored(value)) : std::nullopt; };
  return {.sequences = sequences_,
          .heads = heads,
          .rows = value_size,
          .real = real_,
          .k = builder_.stored(x.k),
          .q = builder_.stored(x.q),
          .v = builder_.stored(x.v),
          .log_decay = stored(x.log_decay),
          .strength = stored(x.strength),
          .skip = stored(x.skip),
          .initial_state = state("INITIAL_STATE"),
          .scale = x.scale,
          .erases = x.erases,
          .normalizes = x.normalizes,
          .is_batch_invariant = op_.flag("batch_invariant")};
}

Value Layer::attend(Operands x, Dtype dtype, Method method) {
  const auto anchor = std::make_shared<LinearAttention>();
  if (method == Method::kFused) {
    anchor->gates = builder_.function(x.log_decay.dims(), {}, {x.log_decay, x.strength});
    x.log_decay = x.strength = {};
  }
  static_cast<Recurrence&>(*anchor) = recurrence(x);
  anchor->o = allocate_tokens(dtype, value_size);
  if (op_.has("FINAL_STATE")) anchor->final_state = op_.destination("FINAL_STATE");
  if (op_.has("STATE_INDICES")) anchor->state_indices = op_.view("STATE_INDICES");
  builder_.run(anchor);
  return builder_.load(*anchor->o);
}

}  // namespace treadle::linear
