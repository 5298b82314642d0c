// The gradients of linear attention. Where no engine finds them all at once, they are recurrences of the same kind over
// the state S and its gradient D, so that few states are kept.
#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/ops/linear_attention/layer.h"
#include "kernels/linear_attention/params.h"

namespace treadle::linear {
namespace {

constexpr AxisSet kFeatures = axis_bit(2);
/// With larger heads it grows, so that checkpoints take about as much memory as the other intermediates.
constexpr int64_t kLeastCheckpointInterval = 8;

Value inverse_length(Value x) { return rsqrt(sum(x * x, kFeatures) + kernels::linear::kLengthEpsilon); }

/// From the gradient of x / |x| to that of x.
Value through_normalization(Value gradient, Value x) {
  const Value inverse = inverse_length(x);
  return (gradient - x * (inverse * inverse * sum(gradient * x, kFeatures))) * inverse;
}

/// The fewest equal parts of a state's rows, of whole 16-byte vectors, that are small enough; 1 if a few will not do.
int64_t parts_of(int64_t rows) {
  constexpr int kVector = 8, kMostParts = 8;
  for (int parts = 1; parts <= kMostParts; ++parts) {
    if (rows <= parts * LinearAttentionBackward::kMostRows && (parts == 1 || rows % (kVector * parts) == 0))
      return parts;
  }
  return 1;
}

/// The same recurrence on the transposed state, with nothing to write or read yet.
LinearAttention transposed(const LinearAttention& scan) {
  LinearAttention result;
  result.sequences = scan.sequences;
  result.heads = scan.heads;
  result.rows = scan.columns();
  result.real = scan.real;
  result.log_decay = scan.log_decay;
  result.decays_rows = !scan.has_one_decay();
  result.is_reversed = scan.is_reversed;
  result.reads_first = true;
  result.extra_k = scan.extra_v;
  result.extra_v = scan.extra_k;
  if (scan.initial_state) result.initial_state = scan.initial_state->permute({0, 1, 3, 2});
  return result;
}

}  // namespace

Gradients Layer::gradients(const Operands& x, Value d_o, Method method) {
  Gradients d = method == Method::kFused ? fused_gradients(x, d_o) : gradients_by_recurrences(x, d_o);
  d.v = sum_of_sharers(d.v, x.v);
  op_.out("D_INITIAL_STATE", d.initial_state);
  return d;
}

/// The rows of a state do not depend on each other, so each part of them can be a head that shares all but its values.
Gradients Layer::fused_gradients_in_parts(const Operands& x, Value d_o, int64_t parts) {
  Layer finer = *this;
  finer.heads *= parts;
  finer.value_size /= parts;
  const Dims dims{sequences_.tokens, finer.heads, finer.value_size};
  Operands operands = x;
  operands.v = reshape(for_every_head(x.v), dims);
  for (Value* gate : {&operands.log_decay, &operands.strength, &operands.skip}) {
    if (*gate) *gate = finer.for_every_head(*gate);
  }
  Gradients d = finer.fused_gradients(operands, reshape(d_o, dims));
  d.v = reshape(d.v, d_o.dims());
  d.log_decay = sum_of_sharers(d.log_decay, x.log_decay);
  d.strength = sum_of_sharers(d.strength, x.strength);
  if (d.initial_state) d.initial_state = reshape(d.initial_state, state_dims());
  return d;
}

Gradients Layer::fused_gradients(const Operands& x, Value d_o) {
  if (const int64_t parts = parts_of(value_size); parts > 1) return fused_gradients_in_parts(x, d_o, parts);
  const auto anchor = std::make_shared<LinearAttentionBackward>();
  static_cast<Recurrence&>(*anchor) = recurrence(x);
  anchor->d_o = builder_.stored(d_o);
  anchor->d_final_state = state("D_FINAL_STATE");
  const Dims key_dims = x.q.dims() == x.k.dims() ? x.q.dims() : Dims{sequences_.tokens, heads, key_size};
  anchor->d_q = allocate(x.q.dtype(), key_dims);
  anchor->d_k = allocate(x.k.dtype(), key_dims);
  anchor->d_v = allocate_tokens(x.v.dtype(), value_size);
  anchor->d_log_decay = allocate(real_, x.log_decay.dims());
  anchor->d_strength = allocate_tokens(real_, 1);
  if (anchor->initial_state) anchor->d_initial_state = allocate(real_, state_dims());
  builder_.run(anchor);
  return {.q = sum_of_sharers(builder_.load(anchor->d_q), x.q),
          .k = sum_of_sharers(builder_.load(anchor->d_k), x.k),
          .v = builder_.load(anchor->d_v),
          .log_decay = builder_.load(anchor->d_log_decay),
          .strength = builder_.load(anchor->d_strength),
          .initial_state = anchor->d_initial_state ? builder_.load(*anchor->d_initial_state) : Value{}};
}

Gradients Layer::gradients_by_recurrences(const Operands& x, Value d_o) {
  const auto prepared = [&](Value raw) {
    return x.normalizes ? raw * inverse_length(cast(raw, real_)) : cast(raw, real_);
  };
  const Value scale = op_.number(x.scale);
  const Value q = prepared(x.q) * scale, k = prepared(x.k);
  Gradients d;

  // S again, for what each token has written.
  LinearAttention forward;
  static_cast<Recurrence&>(forward) = recurrence({q, k, x.v, x.log_decay, x.strength, 1, x.erases});
  const View queries = *std::exchange(forward.q, std::nullopt);
  Value residual = cast(for_every_head(x.v), real_);
  if (x.erases) residual = residual - recall(forward);
  const View written = builder_.stored(residual * x.strength);

  // D += d_o q^T;  d_written = D k;  D -= strength d_written k^T.
  LinearAttention backward = forward;
  backward.is_reversed = true;
  backward.v.reset();
  backward.extra_k = queries;
  backward.extra_v = builder_.stored(d_o);
  backward.initial_state = state("D_FINAL_STATE");
  if (forward.initial_state) backward.final_state = allocate(real_, state_dims());
  const Value d_written = recall(backward);
  if (forward.initial_state) d.initial_state = builder_.load(*backward.final_state);
  const Value of_residual = d_written * x.strength;
  d.v = masked(x.skip ? of_residual + x.skip * d_o : of_residual);
  d.strength = masked(sum(d_written * residual, kFeatures));

  // q and k need products with the transposes of S and D. Both can now be rebuilt without recalling anything.
  LinearAttention of_state = transposed(forward), of_gradient = transposed(backward);
  const int64_t interval = std::max<int64_t>(std::min(key_size, value_size) / 4, kLeastCheckpointInterval);
  for (LinearAttention* scan : {&of_state, &of_gradient}) {
    scan->k = written;
    scan->checkpoints = allocate(real_, {ceil_div(sequences_.tokens, interval), heads, key_size, value_size});
    scan->checkpoint_interval = interval;
  }
  of_state.v = forward.k;
  of_state.q = backward.extra_v;
  of_state.o = allocate_tokens(real_, key_size);
  of_gradient.probe = written;
  Value as_reader = builder_.constant(0, real_);
  if (x.erases) {
    of_gradient.v = forward.k;
    of_state.probe = of_gradient.k = builder_.stored(-d.v);
    as_reader = recall(of_state);
  } else {
    builder_.run(std::make_shared<LinearAttention>(of_state));
  }
  // These leave out what a token reads of its own write. That does not decay, and would drown what does.
  const Value as_writer = recall(of_gradient), of_query = builder_.load(*of_state.o);
  const Value own = sum(builder_.load(written) * d_o, kFeatures);

  const auto per_decay = [&](Value value, int axis) {
    return forward.has_one_decay() ? sum(value, axis_bit(axis)) : value;
  };
  const Value changes = per_decay(for_every_head(k) * (as_writer - as_reader) - for_every_head(q) * of_query, 2);
  const Value products = builder_.load(*of_state.checkpoints) * builder_.load(*of_gradient.checkpoints);
  const Value first =
      d.initial_state ? per_decay(sum(d.initial_state * op_.in("INITIAL_STATE"), axis_bit(2)), 3) : Value{};
  d.log_decay = decay_gradient(changes, first, per_decay(sum(products, axis_bit(3)), 2), interval);

  const auto finished = [&](Value gradient, Value raw) {
    gradient = sum_of_sharers(gradient, raw);
    return masked(x.normalizes ? through_normalization(gradient, cast(raw, real_)) : gradient);
  };
  d.q = finished((of_query + own * for_every_head(k)) * scale, x.q);
  d.k = finished(as_writer + own * for_every_head(q) + as_reader, x.k);
  return d;
}

/// The gradient of a token's log decay is the inner product of S and D as the token finds them. So it is a running sum
/// of what the tokens before it have changed in that, which a state with one column keeps. Rounding errors would add up
/// along a sequence, so the sum starts again from the product itself wherever there are checkpoints.
Value Layer::decay_gradient(Value changes, Value first, Value at_checkpoints, int64_t interval) {
  LinearAttention sums;
  sums.sequences = sequences_;
  sums.heads = heads;
  sums.rows = changes.dims()[2];
  sums.real = real_;
  sums.k = builder_.stored(broadcast(builder_.constant(1, real_), {1})).broadcast_to({sequences_.tokens, 1, 1});
  sums.v = builder_.stored(changes);
  const auto along = [&](int axis) { return builder_.coordinate(changes.dims(), axis); };
  const Value step = builder_.integer_parameter(interval, Dtype::kInt32);
  const Value restarts = equal(along(0) % step, 0);
  const Value exact = gather(at_checkpoints, {along(0) / step, along(1), along(2)});
  sums.log_decay = builder_.stored(select(restarts, op_.number(-INFINITY), 0));
  sums.extra_k = sums.k;
  sums.extra_v = builder_.stored(select(restarts, exact, 0));
  if (first) sums.initial_state = builder_.stored(first).permute({0, 1, 3, 2});
  return recall(sums);
}

Value Layer::recall(LinearAttention anchor) {
  const View recalled = allocate_tokens(real_, anchor.rows);
  anchor.recalled = recalled;
  builder_.run(std::make_shared<LinearAttention>(std::move(anchor)));
  return builder_.load(recalled);
}

Value Layer::for_every_head(Value value) {
  const int64_t sharers = heads / value.dims()[1];
  if (sharers == 1) return value;
  const Dims dims{value.dims()[0], heads, value.dims()[2]};
  const Value head = builder_.coordinate(dims, 1) / builder_.integer_parameter(sharers, Dtype::kInt32);
  return gather(value, {builder_.coordinate(dims, 0), head, builder_.coordinate(dims, 2)});
}

Value Layer::sum_of_sharers(Value gradient, Value operand) {
  const Dims dims = operand.dims();
  if (gradient.dims() == dims) return gradient;
  return reshape(sum(reshape(gradient, {dims[0], dims[1], gradient.dims()[1] / dims[1], dims[2]}), axis_bit(2)), dims);
}

}  // namespace treadle::linear
